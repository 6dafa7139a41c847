"""Finding the variables that say "this is done already".

Such a variable must not come back without the work that it stands for, or the next trial would skip
that work and lack its result. Any `bool` may be one. Another variable is one if an `if` tests it,
with no ``<``, ``>`` or arithmetic, and the code under that `if` mentions the work.
"""

import collections
import dis
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from memtune.serialize import own_code


class Guards:
    """What the conditions in the user's functions decide."""

    def __init__(self, code: Iterable[Any]) -> None:
        self._functions = [one for one in code if isinstance(one, types.FunctionType)]
        self._conditions: list[tuple[set[str], set[str], set[str]]] | None = None
        self._mentioned_by: dict[str, set[str]] = collections.defaultdict(set)
        for function in self._functions:
            own = own_code.names_in(function.__code__), function.__code__.co_freevars
            self._mentioned_by[function.__name__].update(*own)

    def is_mentioned(self, word: str) -> bool:
        """Tells whether any of the functions uses a name."""
        return any(word in words for words in self._mentioned_by.values())

    def decided_by(self, words: set[str]) -> set[str]:
        """Returns the names in the code that runs or not, depending on a variable so named."""
        if self._conditions is None:
            parts = (part for one in self._functions for part in own_code.parts_of(one.__code__))
            self._conditions = [found for part in parts for found in _conditions_in(part)]
        found: set[str] = set()
        for tested, body, rest in self._conditions:
            if tested & words:
                found |= body | rest
        called = list(found)
        for name in called:
            called += self._mentioned_by.get(name, set()) - found
            found.update(called)
        return found


def _conditions_in(code: types.CodeType) -> Iterator[tuple[set[str], set[str], set[str]]]:
    """Yields the names in each condition, in its block, and after a block that only returns."""
    steps = list(dis.get_instructions(code))
    for _, group in itertools.groupby(steps, lambda one: one.positions and one.positions.lineno):
        line = list(group)
        jumps = [one for one in line if one.opname.startswith("POP_JUMP")]
        test = [one for one in line if jumps and one.offset < jumps[-1].offset]
        if not jumps or any(map(_computes, test)):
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
        only_returns = bool(body) and body[-1].opname.startswith("RETURN")
        only_returns = only_returns and not any(one.opname.startswith("STORE") for one in body)
        yield _words(test), _words(body), _words(later) if only_returns else set()


def _computes(step: dis.Instruction) -> bool:
    is_order = step.opname == "COMPARE_OP" and bool({"<", ">"} & set(step.argrepr))
    return is_order or (step.opname == "BINARY_OP" and step.argrepr != "[]")


def _words(steps: Iterable[dis.Instruction]) -> set[str]:
    values = (one.argval if isinstance(one.argval, tuple) else [one.argval] for one in steps)
    return {word for word in itertools.chain.from_iterable(values) if isinstance(word, str)}
