"""One screen that follows a search. It reads saved records, so any process can show it."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from memtune.core.result import Status
from memtune.core.text import as_text
from memtune.core.units import MIB, format_duration
from memtune.errors import ProjectError
from memtune.reporting import progress, wording
from memtune.reporting.project import Project
from memtune.storage import epochs, lock, records, search_file
from memtune.storage.files import StrPath
from memtune.storage.records import SavedTrial

_SHORTEST_PAUSE = 1.0
# A large project is read less often, so that reading takes at most this share of one core.
_MOST_SHARE = 0.005


def watch(project_dir: StrPath) -> None:
    """Shows a project until its search has ended."""
    view = _View(Path(project_dir), skips_earlier=False)
    with view.opened():
        while view.refresh(lock.is_searching(project_dir)):
            time.sleep(view.pause)


@contextlib.contextmanager
def showing(project_dir: StrPath) -> Iterator[None]:
    """Shows the search that runs within the block. It takes a thread, as inline trials block."""
    view, is_over = _View(Path(project_dir), skips_earlier=True), threading.Event()

    def follow() -> None:
        while not is_over.wait(view.pause):
            view.refresh(is_searching=True)

    with view.opened():
        view.refresh(is_searching=True)
        thread = threading.Thread(target=follow, name="memtune live view", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            view.refresh(is_searching=False)


class _View:
    """Draws in a terminal or a notebook. Anywhere else it prints a line as each trial ends.

    Attributes:
        pause: The seconds to wait before the next refresh.
    """

    def __init__(self, path: Path, skips_earlier: bool) -> None:
        self._path, self._skips_next = path, skips_earlier
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._draw: Callable[[Table], object] | None = None
        self._ended: dict[Path, tuple[int, SavedTrial]] = {}
        self.pause = _SHORTEST_PAUSE

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        console = self._console
        with contextlib.ExitStack() as stack:
            if console.is_jupyter:  # Rich's own live display would need ipywidgets there.
                from IPython.display import display

                self._draw = display(Text(), display_id=True).update
            elif console.is_terminal and not console.is_dumb_terminal:
                live = Live(
                    console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()
                )
                stack.enter_context(live)
                self._draw = lambda screen: live.update(screen, refresh=True)
            yield

    def refresh(self, is_searching: bool) -> bool:
        """Shows what has changed, and returns `is_searching`."""
        began = time.thread_time()
        trials, newly_ended = self._read(Status.RUNNING if is_searching else Status.INTERRUPTED)
        project = Project(self._path, trials)
        if self._draw:
            self._draw(screen(project, is_searching))
        else:
            for trial in () if self._skips_next else newly_ended:
                print(wording.trial_line(trial.trial_id, trial.status, trial.score, trial.record))
            if not is_searching:
                print(wording.counts(trials), _best(project))
            sys.stdout.flush()
        self._skips_next = False
        if len(newly_ended) < len(trials) or not trials:  # Reading all of them happens only once.
            self.pause = max(_SHORTEST_PAUSE, (time.thread_time() - began) / _MOST_SHARE)
        return is_searching

    def _read(self, unfinished: Status) -> tuple[list[SavedTrial], list[SavedTrial]]:
        trials, newly_ended = [], []
        for path in records.trial_files(self._path):
            # The table and the report name a damaged file. This would do so every second.
            with contextlib.suppress(OSError, ProjectError):
                version = path.stat().st_mtime_ns
                known, trial = self._ended.get(path, (None, None))
                if trial is None or version != known:
                    trial = records.read_trial(path, unfinished, lambda problem: None)
                    if trial.status is not unfinished:
                        self._ended[path] = version, trial
                        newly_ended.append(trial)
                trials.append(trial)
        return trials, newly_ended


def screen(project: Project, is_searching: bool) -> Table:
    """Returns the counts and the time left, the best trial, and the trials that are running."""
    lines = Table.grid()
    lines.add_row(Text(_heading(project, is_searching), style="bold"))
    lines.add_row(Text(_best(project)))
    if running := [trial for trial in project.trials if trial.status is Status.RUNNING]:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column("running", no_wrap=True)
        objective = project.objective.name
        for name in ("epoch", as_text(objective), "peak MiB"):
            table.add_column(Text(name), justify="right", no_wrap=True)
        table.add_column("hyperparameters", overflow="fold")
        for trial in running:
            table.add_row(*map(Text, _row(project.path, trial, objective)))
        lines.add_row(table)
    return lines


def _heading(project: Project, is_searching: bool) -> str:
    parts = [f"{as_text(project.path.resolve().name)}:", wording.counts(project.trials)]
    search = search_file.read(project.path)
    if not is_searching:
        parts.append("No search is running.")
    elif search:
        done = sum(one.status is not Status.RUNNING and one.record.counts for one in project.trials)
        if search.max_trials:
            parts.append(f"{done} of {search.max_trials} trials are done.")
        if search.ends_at:
            parts.append(f"Time left: {format_duration(max(0, search.ends_at - time.time()))}.")
    return " ".join(parts)


def _best(project: Project) -> str:
    best_id = project.best_id
    for trial in project.trials:
        if trial.trial_id == best_id:
            return (
                f"The best is trial {as_text(best_id)}: {as_text(project.objective.name)} "
                f"{as_text(trial.score)}, with {wording.values(trial.values) or 'no values'}."
            )
    return "No trial has a score yet."


def _row(project_dir: Path, trial: SavedTrial, objective: str) -> list[str]:
    record = trial.record
    saved = list(epochs.read_trial(project_dir / f"trial_{trial.trial_id}", lambda problem: None))
    scores = (progress.score_of(epoch, objective) for epoch in reversed(saved))
    score = next((one for one in scores if one is not None), None)
    reading = saved[-1].reading if saved else None
    peak = reading and (reading.peak_gpu_bytes if record.on_gpu else reading.peak_ram_bytes)
    budget = record.gpu_budget_bytes if record.on_gpu else record.ram_budget_bytes
    return [
        as_text(trial.trial_id),
        str(len(saved)) if record.unfinished_runs else "waiting",
        "" if score is None else f"{score:.4g}",
        (f"{peak / MIB:.0f}" if peak else "?") + (f" of {budget / MIB:.0f}" if budget else ""),
        wording.values(trial.values),
    ]
