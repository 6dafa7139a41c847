"""An unchanged script under a budget: the side that runs in its process.

A script may choose its backend and its GPUs in its first lines. So nothing is imported for it,
and the limits are set at the last moment, as a backend starts.
"""

import atexit
import contextlib
import functools
import importlib.util
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import TracebackType
from typing import Any, NoReturn

from memtune import backends
from memtune.backends.base import Backend, hide_gpus_from_tensorflow
from memtune.budget.request import BudgetRequest, enforced
from memtune.core import importing, spelling
from memtune.core.text import as_text
from memtune.executors.diagnosis import Report
from memtune.meters import heap
from memtune.meters.nesting import GpuPeaks
from memtune.process import channel, lifeline, measured
from memtune.process.plain import Failure


def main(requests: int, replies: int) -> None:
    """Runs the script that `script.run` names, as `python` would."""
    for descriptor in (requests, replies):
        os.set_inheritable(descriptor, False)
    channel.connect(requests, replies)
    lifeline.follow_parent()
    argv, is_module, sys.path[:], request, budget, flags = pickle.loads(channel.receive(replies))
    script = _Script(request, flags)
    for name in (*backends.NAMES, "keras"):
        importing.around_import(name, functools.partial(script.importing, name))
    if budget.ram_bytes:  # It steadies the peak, at some cost in time.
        heap.return_large_blocks()
    measured.begin()
    atexit.register(script.finish)
    try:
        with enforced(budget):
            _execute(argv, is_module)
    except (Exception, KeyboardInterrupt) as error:
        script.failure = Failure.of(error)
        sys.excepthook = functools.partial(_show_without_own_frames, sys.excepthook)
        raise


def _show_without_own_frames(
    show: Callable[..., Any], kind: type, error: BaseException, frames: TracebackType | None
) -> None:
    while frames and frames.tb_frame.f_code.co_filename in ("<string>", __file__):
        frames = frames.tb_next
    show(kind, error.with_traceback(frames), frames)


def _execute(argv: list[str], is_module: bool) -> None:
    names = vars(sys.modules["__main__"])
    for name in [name for name in names if not name.startswith("__")]:
        del names[name]
    if is_module:
        if argv[0].endswith(".py") and os.path.isfile(argv[0]):
            # Looking for "train.py" would import, and so run, "train".
            _refuse(argv[0])
        sys.argv[:] = ["-m", *argv[1:]]  # What its packages see, as they are imported.
        sys.path.insert(0, os.getcwd())
        spec = _find_module(argv[0].strip())
        loader: Any = spec.loader
        sys.argv[0] = path = str(spec.origin)
        names.update(__spec__=spec, __package__=spec.parent, __cached__=spec.cached)
        code = loader.get_code(spec.name)
    else:
        path = os.path.abspath(argv[0])
        sys.argv[:] = argv
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        names.update(__cached__=None)
        with open(path, "rb") as source:
            code = compile(source.read(), path, "exec")
    names.update(__file__=path, __loader__=loader)
    exec(code, names)


def _find_module(name: str) -> ModuleSpec:
    """Does as ``python -m``. `runpy` would take the module out of `sys.modules` before exit."""
    spec = None
    try:
        spec = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One of its packages lacks something.
            raise
    if spec and spec.submodule_search_locations is not None:
        return _find_module(f"{name}.__main__")
    if spec is None or not str(spec.origin).endswith((".py", ".pyc")):
        _refuse(name)
    return spec


def _refuse(name: str) -> NoReturn:
    hint = " To run a file, leave -m out." if os.path.isfile(name) else ""
    message = (
        "-m takes a Python module that is installed or in the current directory, such as "
        f"project.train; there is no {as_text(name)}.{hint}"
    )
    measured.tell("refuse", message)
    sys.exit(1)


@contextlib.contextmanager
def _as_the_command(flags: Mapping[str, str]) -> Iterator[None]:
    """For memtune's own work in the script's process, whose streams are the script's."""
    with spelling.using(flags), warnings.catch_warnings(record=True) as caught:
        yield
    for one in caught:
        print(f"memtune: warning: {one.message}", file=sys.stderr)


class _Script:
    def __init__(self, request: BudgetRequest, flags: Mapping[str, str]) -> None:
        self.failure: Failure | None = None
        self._request, self._flags = request, flags
        self._peaks: GpuPeaks | None = None

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        with measured.uncounted():
            yield
            if name in backends.NAMES:
                backend = backends.named(name)
                backend.around_start(functools.partial(self._starting, backend))

    @contextlib.contextmanager
    def _starting(self, backend: Backend) -> Iterator[None]:
        with measured.uncounted():
            if backend.name == "tensorflow" and backend.name != (backends.loaded() or backend).name:
                hide_gpus_from_tensorflow()
                yield
                return
            with _as_the_command(self._flags):
                budget = self._request.resolve(backend)
                measured.tell("set_budget", pickle.dumps(budget))
                backend.limit(budget)
            self._peaks = self._peaks or GpuPeaks(backend)
            yield

    def finish(self) -> None:
        measured.tell(
            "finish", Report(None, self.failure, self._peaks.at_least() if self._peaks else ())
        )
