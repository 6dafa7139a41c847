"""Opening Optuna's storage, with errors that never hold the password of its URL."""

import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote, unquote

from optuna.storages import BaseStorage

from memtune.errors import ArgumentError, ProjectError

T = TypeVar("T")

_AFTER_USER = re.compile(r"://[^:]*:(.*)@", re.DOTALL)
_IN_QUERY = re.compile(r"(?:pass\w*|pwd|secret|token)=([^&;]+)", re.IGNORECASE)


def check(storage: object) -> None:
    """Refuses a value that is no storage. Text that is nearly a URL may hold a password too."""
    is_url = isinstance(storage, str) and "://" in storage
    if not is_url and not isinstance(storage, BaseStorage | None):
        got = 'text without "://"' if isinstance(storage, str) else f"a {type(storage).__name__}"
        raise ArgumentError(
            'storage takes a database URL, such as "sqlite:///study.db", or one of '
            f"optuna.storages; got {got}."
        )


def opening(storage: object, use: Callable[[], T]) -> T:
    """Returns what `use` does.

    Raises:
        ProjectError: If it raises. The original error is not chained, since it may quote the URL.
    """
    try:
        return use()
    except Exception as error:
        cause = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
    url = storage if isinstance(storage, str) else str(getattr(storage, "url", ""))
    for secret in sorted(_secrets(url), key=len, reverse=True):
        cause = cause.replace(secret, "***")
    raise ProjectError(
        f"Optuna cannot open its storage: {cause.rstrip('.')}. Correct storage=, or leave it out: "
        "the trials themselves are in the project's directory."
    )


def _secrets(url: str) -> set[str]:
    """Returns a URL's passwords, and the parts that a parser may take for a host or a port."""
    whole = [*_AFTER_USER.findall(url), *_IN_QUERY.findall(unquote(url)), *_IN_QUERY.findall(url)]
    parts = {part for one in whole for part in (one, *re.split("[@:/?#]", one)) if part}
    return {form for one in parts for form in (one, unquote(one), quote(one), repr(one)[1:-1])}
