"""What the user's own functions do, read from their code objects, since they may have no source."""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from memtune.descriptions import arrays

# Each version of Python compiles the same source differently, so only like is compared with like.
_INSTRUCTIONS = "code in Python {}.{}".format(*sys.version_info)
AFTER_FIT = f"{_INSTRUCTIONS}, after fit"
_LIBRARIES = ("memtune", "keras", "keras_tuner", "tensorflow", "torch", "builtins")
_NOT_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_CHANGING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}

# A class that `build` defines may hold its model, so it must not be kept alive here.
_parameters: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Code:
    """What a function's instructions say, without its comments, layout or local names.

    Attributes:
        checksums: One of its instructions, one of those that follow a call of `fit`, and one of
            what is the same in any version of Python.
        words: The attributes, variables and texts that it mentions.
        variables: The globals and enclosing functions' variables that it reads and never sets.
        set_attributes: The attributes that it sets, on any object.
        copied_parameters: Those that it sets to one of its parameters.
        changes_containers: Whether it may add to a list or a dict.
    """

    checksums: dict[str, str]
    words: frozenset[str]
    variables: frozenset[str]
    set_attributes: frozenset[str]
    copied_parameters: frozenset[str]
    changes_containers: bool


def is_own(function: object) -> bool:
    """Tells whether a value is a function of the user's, and not of an installed library."""
    if not isinstance(function, types.FunctionType):
        return False
    filename, module = function.__code__.co_filename, str(function.__globals__.get("__name__"))
    is_installed = "site-packages" in filename or "dist-packages" in filename
    return not (is_installed or filename.startswith(_NOT_OWN) or module.split(".")[0] in _LIBRARIES)


def own_methods(kind: type) -> dict[str, list[types.FunctionType]]:
    """Returns the user's methods of a class and its bases, by name."""
    methods: dict[str, list[types.FunctionType]] = {}
    bases = (one for one in kind.__mro__ if str(one.__module__).split(".")[0] not in _LIBRARIES)
    for name, member in (item for base in bases for item in vars(base).items()):
        if isinstance(member, staticmethod | classmethod | property):
            member = member.fget if isinstance(member, property) else member.__func__
        if hasattr(member, "__wrapped__") and not is_own(member):
            member = inspect.unwrap(member)
        if is_own(member):
            methods.setdefault(name, []).append(member)
    return methods


def parameters_of(kind: type) -> frozenset[str]:
    """Returns the names that the constructors of a class and its bases take."""
    for base in kind.__mro__:
        if base not in _parameters:
            _parameters[base] = frozenset()
            with contextlib.suppress(KeyError, TypeError, ValueError):
                _parameters[base] = frozenset(inspect.signature(vars(base)["__init__"]).parameters)
    names = frozenset(name for base in kind.__mro__ for name in _parameters[base])
    return names - {"self", "args", "kwargs"}


@functools.lru_cache(maxsize=256)
def read(code: types.CodeType) -> Code:
    """Reads a function's code, with that of the functions that it defines."""
    steps = list(_instructions(code))

    def arguments(*operations: str) -> frozenset[str]:
        return frozenset(one.argval for one in steps if one.opname in operations)

    names = {one.argval for one in steps if one.opcode in dis.hasname} | {*code.co_freevars}
    constants = [one.argval for one in steps if one.opname in ("LOAD_CONST", "RETURN_CONST")]
    lasting = {*names, *(repr(one) for one in constants if isinstance(one, float))}
    read_only = {*arguments("LOAD_GLOBAL"), *code.co_freevars}
    return Code(
        checksums={
            "code": arrays.digest(sorted(one for one in lasting if not one.startswith("__"))),
            _INSTRUCTIONS: arrays.digest(filter(None, map(_meaning, steps))),
            AFTER_FIT: arrays.digest(filter(None, map(_meaning, _after_fit(steps)))),
        },
        words=frozenset({*names, *(one for one in constants if isinstance(one, str))}),
        variables=frozenset(read_only - arguments("STORE_GLOBAL", "STORE_DEREF")),
        set_attributes=arguments("STORE_ATTR"),
        copied_parameters=frozenset(_copied_parameters(code, steps)),
        changes_containers=bool(names & _CHANGING_METHODS or arguments("STORE_SUBSCR")),
    )


def _after_fit(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Leaves out the local variables, whose numbers depend on the code before."""
    start = None
    for place, one in enumerate(steps):
        span = one.positions or dis.Positions()
        if start is None and one.opcode in dis.hasname and one.argval in ("fit", "run_trial"):
            start = span.end_lineno or 0, span.end_col_offset or 0
        is_call = start is not None and one.opname.startswith("CALL")
        if start and is_call and (span.lineno or 0, span.col_offset or 0) < start:
            return [later for later in steps[place + 1 :] if later.opcode not in dis.haslocal]
    return []


def _copied_parameters(code: types.CodeType, steps: list[dis.Instruction]) -> Iterator[str]:
    parameters = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
    for _, group in itertools.groupby(steps, lambda one: one.positions and one.positions.lineno):
        line = list(group)
        loaded = (one.argval for one in line if one.opcode in dis.haslocal)
        names = {name for one in loaded for name in (one if isinstance(one, tuple) else [one])}
        if names & parameters and not any(one.opname.startswith("CALL") for one in line):
            yield from (one.argval for one in line if one.opname == "STORE_ATTR")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for one in dis.get_instructions(code):
        if isinstance(one.argval, types.CodeType):
            yield from _instructions(one.argval)
        else:
            yield one


def _meaning(step: dis.Instruction) -> str | None:
    """Leaves out how things are called and loaded, which differs between a script and a cell."""
    if step.opcode in dis.hasname or step.opname.endswith("_DEREF"):
        return str(step.argval)
    if step.opcode in dis.hasconst or step.opname == "LOAD_SMALL_INT":
        if isinstance(step.argval, frozenset):
            return repr(sorted(map(repr, step.argval)))
        is_text = isinstance(step.argval, str)
        return repr(arrays.without_folder(step.argval) if is_text else step.argval)
    if step.opcode in dis.haslocal:
        return str(step.arg)
    if step.opname.startswith(("BINARY_", "UNARY_", "COMPARE_")):
        return f"{step.opname} {step.argrepr}"
    return None
