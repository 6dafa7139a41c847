"""Matching a tuner's arguments to the constructors that take them."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from memtune.errors import ArgumentError
from memtune.tuning.tuner_arguments import checked

Keywords = dict[str, Any]


def refuse_unknown(names: Iterable[str], *classes: type) -> None:
    """Refuses a keyword that none of the classes takes, suggesting the nearest that one does."""
    known = {name for kind in classes for name in inspect.signature(kind).parameters}
    for name in names:
        if name not in known:
            words = {*name.split("_")}
            nearest = sorted(one for one in known if words <= {*one.split("_")})
            nearest = nearest[:2] or difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
            raise ArgumentError(f"Unrecognized argument {name}.{hint}")


def bind(kind: type, args: tuple[Any, ...], kwargs: Keywords) -> tuple[Keywords, Keywords]:
    """Returns the arguments that a constructor names, and those for its `**kwargs`, checked."""
    named = dict(inspect.signature(kind).bind(*args, **kwargs).arguments)
    others = named.pop("kwargs", {})
    return checked(named), checked(others)


def split_arguments(
    kind: type, args: tuple[Any, ...], kwargs: Keywords
) -> tuple[Keywords, Keywords]:
    """Sorts the arguments of one of keras-tuner's algorithms into its oracle's and its tuner's."""
    for_oracle, for_tuner = bind(kind, args, kwargs)
    for_tuner["hypermodel"] = for_oracle.pop("hypermodel", None)
    return for_oracle, for_tuner
