"""Writes the sentences that describe a trial or a whole search."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from memtune.core.result import Reason, Status, TrialResult
from memtune.core.text import as_text
from memtune.core.units import MIB, format_size
from memtune.reporting import costs
from memtune.storage.records import SavedTrial

_MOST_REASONS = 3
# An estimate's error is worth a line from this share of the budget, or without one from this size.
_NOTABLE_SHARE, _NOTABLE_BYTES = 0.1, 256 * MIB
_NOISE_BYTES = 32 * MIB


def values(hyperparameters: Mapping[str, object]) -> str:
    """Writes a trial's hyperparameters on one line."""
    return " ".join(f"{as_text(name)}={as_text(value)}" for name, value in hyperparameters.items())


def ending(status: Status, reason: Reason | None) -> str:
    """Writes how a trial ended, such as "pruned (over budget)"."""
    return f"{status} ({reason.replace('_', ' ')})" if reason else str(status)


def epochs(count: int) -> str:
    """Writes a number of epochs."""
    return "one epoch" if count == 1 else f"{count} epochs"


def trial_line(trial_id: str, status: Status, score: float | None, record: TrialResult) -> str:
    """Writes how one trial ended, with its peaks and their budgets."""
    parts = [] if score is None else [f"score {score:.4g}"]
    if status is Status.STOPPED and record.epochs:
        parts.append(epochs(record.epochs))
    if record.on_gpu:
        parts.append(_peak("GPU", record.peak_gpu_bytes, record.gpu_budget_bytes, record))
    if not record.on_gpu or record.ram_budget_bytes:
        parts.append(_peak("RAM", record.peak_ram_bytes, record.ram_budget_bytes, record))
    parts += costs.in_words(record)
    if record.plan:
        parts.append(f"with {as_text(record.plan)}")
    if record.never_trained:
        parts = [record.message or ""]
    return f"Trial id {trial_id} {ending(status, record.reason)}: {', '.join(parts)}"


def _peak(kind: str, peak: int | None, budget: int | None, record: TrialResult) -> str:
    if peak is None:
        figure = "unknown"
    else:
        figure = ("at least " if record.peak_is_lower_bound else "") + format_size(peak)
    return f"peak {kind} {figure}" + (f" of {format_size(budget)}" if budget else "")


def counts(trials: Sequence[SavedTrial]) -> str:
    """Writes how many trials have each status."""
    found = collections.Counter(trial.status for trial in trials)
    return (", ".join(f"{found[one]} {one}" for one in Status if found[one]) or "No trials") + "."


def settings(trials: Sequence[SavedTrial]) -> list[str]:
    """Writes each device and budget that trials ran under, such as "on cpu, no budget"."""

    def setting(record: TrialResult) -> str:
        budgets = (("GPU", record.gpu_budget_bytes), ("RAM", record.ram_budget_bytes))
        named = [f"{kind} budget {format_size(size)}" for kind, size in budgets if size]
        return f"on {as_text(record.device)}, {', '.join(named) or 'no budget'}"

    return list(dict.fromkeys(setting(trial.record) for trial in trials if trial.record.device))


def prediction_error(trials: Sequence[SavedTrial]) -> str:
    """Names the estimate that was furthest off, if that could matter to a budget."""

    def error(trial: SavedTrial) -> float:
        """Returns it as a multiple of the least that is worth a line."""
        one = trial.record
        if one.peak_is_lower_bound or not (one.model_predicted_bytes and one.model_peak_bytes):
            return 0.0
        budget = one.gpu_budget_bytes if one.on_gpu else one.ram_budget_bytes
        notable = max(_NOTABLE_SHARE * budget, _NOISE_BYTES) if budget else _NOTABLE_BYTES
        return abs(one.model_predicted_bytes - one.model_peak_bytes) / notable

    worst = max(trials, key=error, default=None)
    if worst is None or error(worst) < 1:
        return ""
    record = worst.record
    estimate, peak = (
        format_size(one or 0) for one in (record.model_predicted_bytes, record.model_peak_bytes)
    )
    trial_id = as_text(worst.trial_id)
    return f"Trial {trial_id} took {peak} and was estimated at {estimate}, the largest error."


def missing_predictions(records: Iterable[TrialResult]) -> list[str]:
    """Says, once for each reason, why some trials have no predicted peak."""
    reasons = collections.Counter(one.no_prediction for one in records if one.no_prediction)
    return [
        f"No peak was predicted for {'one trial' if count == 1 else f'{count} trials'}, "
        f"because {as_text(reason)}."
        for reason, count in reasons.most_common(_MOST_REASONS)
    ]


def rescues(records: Sequence[TrialResult]) -> list[str]:
    """Says how many trials followed a plan, and how many pruned ones could have."""
    lines = []
    plans = [one.plan for one in records if one.plan and one.status.has_score]
    if plans:
        rough = sum("approximate" in one for one in plans)
        caveat = f" For {rough} of them, batch statistics were approximate." * bool(rough)
        lines.append(f"+ marks the {len(plans)} that trained in less memory, by a plan.{caveat}")
    return lines + advice_to_rescue(records)


def advice_to_rescue(records: Iterable[TrialResult]) -> list[str]:
    """Says how many pruned trials would probably fit by a plan, if any would."""
    count = sum(one.could_be_rescued for one in records)
    return [f"{count} of the pruned trials would probably fit with rescue=True."] * bool(count)


def smallest_need(pruned: Mapping[str, TrialResult]) -> str:
    """Says how much memory the smallest of some pruned trials needed."""
    trial_id = min(pruned, key=lambda one: pruned[one].need_bytes or float("inf"))
    record = pruned[trial_id]
    if record.need_bytes is None:
        return f"Trial {trial_id}: {record.message or 'It has no memory figures.'}"
    return (
        f"The smallest need seen was at least {format_size(record.need_bytes)}, in trial "
        f"{trial_id}. {record.message or 'It completed under an earlier budget.'}"
    )
