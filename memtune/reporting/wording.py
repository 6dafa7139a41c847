"""Writes the sentences that describe a trial or a whole search."""

import collections
import statistics
from collections.abc import Iterable, Mapping, Sequence

from memtune.budget.deployment import COSTS, Deployment, format_cost
from memtune.core.result import Reason, Status, TrialResult
from memtune.core.text import as_text
from memtune.core.units import format_size
from memtune.storage.records import SavedTrial

_MOST_REASONS = 3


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
    parts += [f"{name} {figure}" for name, figure in costs(record).items()]
    if record.plan:
        parts.append(f"with {as_text(record.plan)}")
    if record.never_trained:
        parts = [record.message or ""]
    return f"Trial id {trial_id} {ending(status, record.reason)}: {', '.join(parts)}"


def costs(record: TrialResult) -> dict[str, str]:
    """Writes a trial's deployment costs by their names, if its search asked for any."""
    known = {name: getattr(record, name) for name in COSTS if record.inference_batch_size}
    return {COSTS[name]: format_cost(name, one) for name, one in known.items() if one is not None}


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


def prediction_error(trials: Sequence[SavedTrial], subject: str = "Predictions") -> str:
    """Says how far off the predicted peaks were, if any trial has both kinds of peak."""
    errors = [
        abs(one.model_predicted_bytes / one.model_peak_bytes - 1)
        for one in (trial.record for trial in trials)
        if one.model_predicted_bytes and one.model_peak_bytes and not one.peak_is_lower_bound
    ]
    if not errors:
        return ""
    median, worst = statistics.median(errors), max(errors)
    return f"{subject} were off by {median:.0%} in the median, and by {worst:.0%} at most."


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


def least_costs(records: Mapping[str, TrialResult], deployment: Deployment) -> list[str]:
    """Says, for each deployment budget that some trials are over, how near they came."""
    lines = []
    for name in deployment.limits:
        over = {
            key: getattr(one, name)
            for key, one in records.items()
            if deployment.exceeded(one) == name
        }
        if over:
            trial_id = min(over, key=over.__getitem__)
            lines.append(
                f"Of the {len(over)} over max_{name}, the least {COSTS[name]} was "
                f"{format_cost(name, over[trial_id])}, in trial {trial_id}."
            )
    return lines
