"""Trials in words: the line shown as each one ends, and why a search found nothing that fits."""

from collections.abc import Mapping

from memtune.budget import format_size
from memtune.records import Reason, Record, Status
from memtune.text import as_text


def values(hyperparameters: Mapping[str, object]) -> str:
    """Writes a trial's hyperparameters on one line."""
    return " ".join(f"{as_text(name)}={as_text(value)}" for name, value in hyperparameters.items())


def ending(status: Status, reason: Reason | None) -> str:
    """Writes how a trial ended, such as "pruned (over budget)"."""
    return f"{status} ({reason.replace('_', ' ')})" if reason else str(status)


def trial_line(trial_id: str, status: Status, score: float | None, record: Record) -> str:
    """Writes one trial's ending, and its peaks against their budgets."""
    parts = [] if score is None else [f"score {score:.4g}"]
    if record.on_gpu:
        parts.append(_peak("GPU", record.peak_gpu_bytes, record.gpu_budget_bytes, record))
    if not record.on_gpu or record.ram_budget_bytes:
        parts.append(_peak("RAM", record.peak_ram_bytes, record.ram_budget_bytes, record))
    if record.reason is Reason.PREDICTED:  # It never got to have a peak.
        parts = [record.message or ""]
    # keras-tuner's own lines count trials from one, and ids from zero.
    return f"Trial id {trial_id} {ending(status, record.reason)}: {', '.join(parts)}"


def _peak(kind: str, peak: int | None, budget: int | None, record: Record) -> str:
    if peak is None:
        figure = "unknown"
    else:
        figure = ("at least " if record.peak_is_lower_bound else "") + format_size(peak)
    return f"peak {kind} {figure}" + (f" of {format_size(budget)}" if budget else "")


def smallest_need(pruned: Mapping[str, Record]) -> str:
    """Says what the least demanding of some trials that did not fit needed."""
    trial_id = min(pruned, key=lambda one: pruned[one].need_bytes or float("inf"))
    record = pruned[trial_id]
    if record.need_bytes is None:
        return f"Trial {trial_id}: {record.message}"
    return (
        f"The smallest need seen was at least {format_size(record.need_bytes)}, in trial "
        f"{trial_id}. {record.message or 'It completed under an earlier budget.'}"
    )
