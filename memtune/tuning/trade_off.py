"""Choosing among finished trials, by score and by memory."""

import statistics

from keras_tuner.engine.trial import Trial, TrialStatus

from memtune import backends
from memtune.core.budget import Budget
from memtune.core.result import TrialResult
from memtune.core.units import format_size
from memtune.errors import BudgetError
from memtune.executors.budget_request import BudgetRequest
from memtune.reporting import table
from memtune.tuning.oracles import objectives
from memtune.tuning.oracles.base import Oracle


def _measured(oracle: Oracle) -> list[tuple[Trial, TrialResult]]:
    """Returns the completed trials within the budget, best first, if their peaks can be compared.

    Those are the trials of one device: this machine's, or failing that any, with the most trials.
    """
    ranked = oracle.get_best_trials(len(oracle.trials))
    pairs = [(trial, oracle.result_of(trial.trial_id)) for trial in ranked]
    pairs = [pair for pair in pairs if pair[0].status == TrialStatus.COMPLETED and pair[1].device]
    budget = oracle.memory_budget
    devices = [record.device for _, record in pairs]
    here = [device for device in devices if budget and budget.for_device(device)]
    chosen = statistics.mode(here or devices or [None])
    return [(trial, record) for trial, record in pairs if record.device == chosen]


def front(oracle: Oracle) -> list[str]:
    """Returns the trials that no other beats in both score and memory, smallest first."""
    peaks = oracle.memory_objectives or ["peak_gpu_mb"]
    sign = -1 if oracle.objective.direction == "max" else 1
    costs = {}
    for trial, record in _measured(oracle):
        sizes = [size for peak in peaks if (size := objectives.peak_mb(peak, record)) is not None]
        if len(sizes) == len(peaks):
            costs[trial.trial_id] = [*sizes, *[sign * trial.score] * oracle.needs_objective()]
    return sorted(table.undominated(costs), key=costs.__getitem__)


def best_within(oracle: Oracle, count: int, max_gpu_mb: object, max_ram_mb: object) -> list[Trial]:
    """Returns the best trials, of those whose peaks are within some budgets too.

    Raises:
        ArgumentError: If a budget cannot be read.
        BudgetError: If no trial is within them.
    """
    request = BudgetRequest.parse(max_gpu_mb=max_gpu_mb, max_ram_mb=max_ram_mb)
    if not (request.max_gpu or request.max_ram):
        return oracle.get_best_trials(count)
    for_model = BudgetRequest(request.max_gpu).resolve(backends.current())
    for_ram = BudgetRequest(max_ram=request.max_ram, gpus=()).resolve(None)
    measured = _measured(oracle)
    within = [
        trial
        for trial, record in measured
        if (not request.max_gpu or _fits(for_model, record.model_peak_bytes))
        and (not request.max_ram or _fits(for_ram, record.peak_ram_bytes))
    ]
    if within:
        return within[:count]
    peaks = [r.model_peak_bytes if request.max_gpu else r.peak_ram_bytes for _, r in measured]
    least = min((peak for peak in peaks if peak is not None), default=None)
    facts = "none has a peak" if least is None else f"the smallest took {format_size(least)}"
    raise BudgetError(
        f"No completed trial is within that budget: {facts}. Ask for more, or search with it."
    )


def _fits(budget: Budget, peak: int | None) -> bool:
    """Tells whether a peak is within a budget that has one limit, on the GPU or on RAM."""
    return peak is not None and budget.fits(gpus=[peak], ram=peak)
