"""Answering a question about a class once, for all of its objects."""

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def per_class(answer: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class. A type checker takes no class for `functools.cache` itself."""
    return functools.lru_cache(maxsize=8192)(answer)
