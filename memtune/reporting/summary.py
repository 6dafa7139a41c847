"""Prints the memory table, within 80 columns in a terminal and as HTML in a notebook."""

from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from memtune.budget.deployment import COSTS, Deployment
from memtune.core.result import Reason, Status, TrialResult
from memtune.core.text import as_text
from memtune.core.units import MIB, format_duration, format_number
from memtune.reporting import wording
from memtune.reporting.project import ranked_behind
from memtune.storage.records import SavedTrial

_HYPERBAND_KEYS = ("tuner/initial_epoch", "tuner/bracket", "tuner/round", "tuner/trial_id")
_STYLES = {Status.PRUNED: "yellow", Status.FAILED: "red"}


def print_summary(trials: Sequence[SavedTrial], objective: str, best_id: str | None) -> None:
    """Prints the budget, one row for each trial, and the totals."""
    console = Console(highlight=False)
    if not trials:
        console.print(Text("No trials yet."))
        return
    tables = _table(trials, best_id), *_costs(trials, best_id)
    console.print(Group(_heading(trials), *tables, _totals(trials, objective, best_id)))


def _heading(trials: Sequence[SavedTrial]) -> Text:
    return Text("; ".join(["Peak memory in MiB", *wording.settings(trials)]), style="bold")


def _table(trials: Sequence[SavedTrial], best_id: str | None) -> Table:
    figures: dict[str, Callable[[TrialResult], str]] = {
        "GPU": lambda record: _peak(record.peak_gpu_bytes, record),
        "RAM": lambda record: _peak(record.peak_ram_bytes, record),
        "pred.": lambda record: _mib(record.model_predicted_bytes),
        "epochs": lambda record: "" if record.epochs is None else str(record.epochs),
        "time": lambda record: "" if record.seconds is None else format_duration(record.seconds),
    }
    if not any(trial.record.on_gpu for trial in trials):
        del figures["GPU"]
    if not any(trial.record.model_predicted_bytes for trial in trials):
        del figures["pred."]
    if not any(trial.status is Status.STOPPED for trial in trials):
        del figures["epochs"]
    table = _plain_table()
    for name in ("trial", "status"):
        table.add_column(name, no_wrap=True)
    for name in ("score", *figures):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("hyperparameters", overflow="fold")
    for trial in trials:
        is_best, reason = trial.trial_id == best_id, trial.record.reason
        cells = (
            as_text(trial.trial_id)
            + "*" * is_best
            + "+" * (bool(trial.record.plan) and trial.record.status.has_score),
            f"{trial.status}: {reason.replace('_', ' ')}" if reason else trial.status,
            "" if trial.score is None else f"{trial.score:.4g}",
            *(read(trial.record) for read in figures.values()),
            wording.values({n: v for n, v in trial.values.items() if n not in _HYPERBAND_KEYS}),
        )
        table.add_row(*map(Text, cells), style="bold" if is_best else _STYLES.get(trial.status))
    return table


def _costs(trials: Sequence[SavedTrial], best_id: str | None) -> list[Text | Table]:
    """Returns a second table if the search asked for costs, since the first has no room left."""
    measured = [trial for trial in trials if wording.costs(trial.record)]
    if not measured:
        return []
    names = [name for name in COSTS if any(getattr(one.record, name) for one in measured)]
    table = _plain_table()
    table.add_column("trial", no_wrap=True)
    for name in names:
        table.add_column(name, justify="right", no_wrap=True)
    deployment = Deployment.of(measured[-1].record)
    for trial in measured:
        is_best, costs = (
            trial.trial_id == best_id,
            [deployment.cost(n, trial.record) for n in names],
        )
        cells = ["" if cost is None else format_number(cost) for cost in costs]
        style = "bold" if is_best else _STYLES.get(trial.status)
        table.add_row(Text(as_text(trial.trial_id) + "*" * is_best), *cells, style=style)
    title = f"Once deployed, at batch size {deployment.inference_batch_size}"
    budgets = map(deployment.describe, deployment.limits)
    return [Text("\n" + "; ".join([title, *budgets]), style="bold"), table]


def _plain_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def _peak(size: int | None, record: TrialResult) -> str:
    if size is None or record.reason is Reason.PREDICTED:
        return ""
    return ">=" * record.peak_is_lower_bound + _mib(size)


def _mib(size: int | None) -> str:
    return "" if size is None else f"{size / MIB:.0f}"


def _totals(trials: Sequence[SavedTrial], objective: str, best_id: str | None) -> Text:
    lines = [wording.counts(trials)]
    if any(trial.trial_id == best_id for trial in trials):
        lines[0] += f" * is the best by {as_text(objective)}."
    if behind := len(ranked_behind(trials)):
        lines.append(
            f"{behind} of the stopped trials ranked last: their scores cannot be compared with "
            "the others."
        )
    records = [trial.record for trial in trials]
    if any(one.peak_is_lower_bound and one.reason is not Reason.PREDICTED for one in records):
        lines.append(">= means at least: the trial was stopped there.")
    if not any(one.device for one in records):
        lines.append("There are no memory figures: those come from searching with memtune.")
    elif bare := sum(one.status is not Status.RUNNING and not one.record.device for one in trials):
        lines.append(f"The memory figures of {bare} of the {len(trials)} trials are missing.")
    if error := wording.prediction_error(trials, "Predicted peaks (pred.)"):
        lines.append(error)
    return Text(
        "\n".join(["", *lines, *wording.rescues(records), *wording.missing_predictions(records)])
    )
