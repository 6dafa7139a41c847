"""Finding the variables that say "this is done already".

Such a variable must not come back without the work that it stands for, or the next trial would skip
that work and lack its result. A variable is one if an `if` tests it, the code under that
`if` mentions the work, and no `if` computes with it, as one does with the best score so far.
"""

import collections
import dis
import functools
import itertools
import types
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

from memtune.serialize import own_code

_Condition = tuple[set[str], set[str] | None]
"""The names in a condition, and unless it computes, those in the code that depends on it."""

_ONLY_LOOKING = frozenset({"get", "getattr", "hasattr", "isinstance", "len", "globals", "vars"})

CHANGE_WEIGHTS = frozenset(
    {
        *("adapt", "fit", "fit_on_texts", "set_vocabulary", "train_on_batch", "build"),
        *("assign", "assign_add", "set_weights", "load_weights", "load_state_dict"),
        *("apply", "apply_gradients", "step"),
    }
)
CHANGE_SETTINGS = frozenset(
    {"keras", "set_global_policy", "set_dtype_policy", "set_floatx", "get_custom_objects"}
)


class Work(NamedTuple):
    """Something that a trial has done, and that stays in its process.

    Attributes:
        words: Code that does it mentions one of these. `None` if any code might do it.
    """

    name: str
    words: Set[str] | None

    def is_among(self, mentioned: Set[str]) -> bool:
        """Tells whether code that mentions some names may be what did it."""
        return self.words is None or bool(self.words & mentioned)


class Guards:
    """What the conditions in the user's functions decide."""

    def __init__(self, code: Iterable[Any]) -> None:
        self._functions = [one for one in code if isinstance(one, types.FunctionType)]

    @functools.cached_property
    def _mentioned_by(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = collections.defaultdict(set)
        for function in self._functions:
            code = function.__code__
            found[function.__name__].update(own_code.names_in(code), code.co_freevars)
        return found

    def _conditions_on(self, words: set[str]) -> Iterator[_Condition]:
        for part in (part for one in self._functions for part in own_code.parts_of(one.__code__)):
            names = (*part.co_names, *part.co_freevars, *part.co_varnames, *part.co_consts)
            if words.intersection(one for one in names if isinstance(one, str)):
                yield from (found for found in _conditions_in(part) if found[0] & words)

    def is_mentioned(self, word: str) -> bool:
        """Tells whether any of the functions uses a name."""
        return any(word in words for words in self._mentioned_by.values())

    def decided_by(self, words: set[str]) -> set[str]:
        """Returns the names in the code that runs or not, depending on a variable so named."""
        blocks = [block for _, block in self._conditions_on(words)]
        found = set() if None in blocks else {word for block in blocks for word in block or ()}
        called = list(found)
        for name in called:
            called += self._mentioned_by.get(name, set()) - found
            found.update(called)
        return found


@functools.cache
def _conditions_in(code: types.CodeType) -> list[_Condition]:
    found: list[_Condition] = []
    steps = list(dis.get_instructions(code))
    for _, group in itertools.groupby(steps, lambda one: one.positions and one.positions.lineno):
        line = list(group)
        jumps = [one for one in line if one.opname.startswith("POP_JUMP")]
        test = [one for one in line if jumps and one.offset < jumps[-1].offset]
        if not jumps:
            continue
        if _computes(test):
            found.append((_words(test), None))
            continue
        start = jumps[-1].offset
        later = [one for one in steps if one.offset > start]
        # In a loop, the jump may lead to the block and not past it.
        is_inverted = jumps[-1].argval < start or later[0].opname == "JUMP_BACKWARD"
        if is_inverted:
            later = later[1:]
            ends = (one.offset for one in later if one.opname == "JUMP_BACKWARD")
            end = next(ends, steps[-1].offset)
        else:
            end = jumps[-1].argval
        body = [one for one in later if one.offset < end]
        last, tested = body[-1].opname if body else "", _words(test)
        stored = _words(one for one in body if one.opname.startswith("STORE"))
        if last == "JUMP_FORWARD":  # It jumps over an `else`.
            body = [one for one in later if one.offset < body[-1].argval]
        elif last.startswith("RETURN") and not stored & tested:
            body = later
        found.append((tested, _words(body)))
    return found


def _computes(test: list[dis.Instruction]) -> bool:
    """Tells whether a condition does more than look whether a variable has a certain value."""
    calls = any(one.opname.startswith("CALL") for one in test) and not _words(test) & _ONLY_LOOKING
    for before, step in itertools.pairwise(test):
        is_of_constant = before.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if step.opname == "COMPARE_OP" and ({"<", ">"} & set(step.argrepr) or not is_of_constant):
            return True
        if step.opname == "BINARY_OP" and step.argrepr != "[]":
            return True
    return calls


def _words(steps: Iterable[dis.Instruction]) -> set[str]:
    values = (one.argval if isinstance(one.argval, tuple) else [one.argval] for one in steps)
    return {word for word in itertools.chain.from_iterable(values) if isinstance(word, str)}
