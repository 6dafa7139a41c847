"""The interpreter's state that a trial takes over, and the warnings and logs that it hands back."""

import contextlib
import dataclasses
import logging
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TextIO

import numpy as np

from memtune.core import spelling
from memtune.process import channel, library_settings, plain
from memtune.process.channel import Handle
from memtune.process.plain import Lineage


@dataclass(frozen=True)
class Environment:
    """What a script would find around it, had it gone on in the caller's process."""

    environment: dict[str, str]
    directory: str
    argv: list[str]
    path: list[str]
    recursion_limit: int
    warning_filters: list[tuple[Any, Any, Lineage, Any, int]]
    log_levels: dict[str, int]
    logging_disabled: int
    numpy_errors: Mapping[str, Any]
    of_libraries: dict[str, dict[str, bytes]]
    spellings: dict[str, str]

    @classmethod
    def capture(cls) -> Self:
        """Reads this process's settings."""
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        return cls(
            dict(os.environ),
            os.getcwd(),
            list(sys.argv),
            [os.fspath(entry) for entry in sys.path],
            sys.getrecursionlimit(),
            _warning_filters(),
            {
                one.name: one.level
                for one in loggers
                if isinstance(one, logging.Logger) and one.level
            },
            logging.root.manager.disable,
            {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")},
            library_settings.capture(),
            dict(spelling.in_use),
        )

    def moved_here(self, backend_name: str) -> Self:
        """On another machine: returns them with this one's variables, directory and path."""
        here = self.capture()
        here.environment["KERAS_BACKEND"] = backend_name
        return dataclasses.replace(
            self, environment=here.environment, directory=here.directory, path=here.path
        )

    def enter(self) -> None:
        """Takes over what must be in place before anything more is imported."""
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.directory)
        sys.argv[:] = self.argv
        sys.path[:] = self.path
        sys.setrecursionlimit(self.recursion_limit)
        spelling.in_use.update(self.spellings)

    def report_to(self, caller: Handle) -> None:
        """Takes over the filters and levels, and sends what passes them to the caller's `Inbox`."""
        warnings.resetwarnings()
        for action, text, lineage, module, line in self.warning_filters:
            kind = lineage.find()[0]
            if (kind.__module__, kind.__qualname__) == lineage.names[0]:
                warnings.filters.append((action, text, kind, module, line))  # type: ignore[attr-defined]
        show_here = warnings.showwarning

        def show(
            message: Warning | str,
            category: type[Warning],
            filename: str,
            lineno: int,
            file: TextIO | None = None,
            line: str | None = None,
        ) -> None:
            if channel.is_connected():
                caller.call("warn", str(message), Lineage.of(category), filename, lineno)
            else:
                show_here(message, category, filename, lineno, file, line)

        warnings.showwarning = show
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.logging_disabled)
        np.seterr(**self.numpy_errors)
        library_settings.take_over(self.of_libraries)
        logging.root.handlers[:] = [_Forwarder(caller)]
        for logger in logging.root.manager.loggerDict.values():
            # A library's own handler is in the caller too, and would print the record again.
            if isinstance(logger, logging.Logger) and logger.propagate:
                logger.handlers.clear()


def _warning_filters() -> list[tuple[Any, Any, Lineage, Any, int]]:
    return [
        (action, text, Lineage.of(kind), module, line)
        for action, text, kinds, module, line in warnings.filters
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    ]


class _Forwarder(logging.Handler):
    def __init__(self, caller: Handle) -> None:
        super().__init__()
        self._caller = caller

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
            if not channel.is_connected():
                print(text, file=sys.stderr)
                return
            fields = {name: value for name, value in vars(record).items() if plain.is_plain(value)}
            done = {
                "msg": text,
                "args": None,
                "exc_info": None,
                "exc_text": None,
                "stack_info": None,
            }
            self._caller.call("log", fields | done)
        except Exception:
            self.handleError(record)


class Inbox:
    """The caller's side: it repeats a trial's warnings and logs as if they had arisen here."""

    def __init__(self) -> None:
        self._shown: dict[str, dict[Any, Any]] = {}

    def warn(self, text: str, lineage: Lineage, filename: str, line: int) -> None:
        """Issues a warning. One that Python shows once is shown once a search, not once a trial."""
        registry = self._shown.setdefault(filename, {})
        for kind in lineage.find():
            with contextlib.suppress(TypeError):  # Its constructor wants more than a message.
                warnings.warn_explicit(kind(text), kind, filename, line, registry=registry)
                return

    def log(self, fields: dict[str, Any]) -> None:
        """Hands a record to this process's handlers."""
        logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))
