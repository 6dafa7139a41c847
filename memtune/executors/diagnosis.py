"""From what a run reported and what was seen of it, to one result."""

import dataclasses
import os
import signal
from dataclasses import dataclass
from typing import Any

from memtune.budget.limits import Budget
from memtune.core.result import PrunedBeforeTraining, Reason, TrialResult
from memtune.core.spelling import spelled
from memtune.core.units import MIB, format_size
from memtune.errors import NoPlanError
from memtune.process import oom
from memtune.process.oom import Pool, Shortage
from memtune.process.plain import Failure
from memtune.process.task import Place
from memtune.process.watchdog import Usage


@dataclass(frozen=True)
class Report:
    """What a run says of itself as it ends.

    Attributes:
        started: False if `failure` came before the task, and is no fault of it.
    """

    value: Any = None
    failure: Failure | None = None
    gpu_peaks: tuple[int, ...] = ()
    started: bool = True


@dataclass(frozen=True)
class Evidence:
    """All that is known of a run that is over.

    Attributes:
        report: `None` if the run never got to make one.
        exit_code: Negative for a signal.
        log: The end of its standard error, native libraries' lines included.
    """

    report: Report | None
    usage: Usage
    exit_code: int | None = None
    log: str = ""
    last_output: str = ""


@dataclass(frozen=True)
class Outcome:
    """How a run ended.

    Attributes:
        value: What the task returned.
        error: What the task raised, if it raised.
        gpu_ran_out: Whether it was a GPU, and not the host, that had too little memory.
        failure: `error` as plain data.
        may_fit_reserved: Whether it might fit with its GPU memory reserved. An allocator that
            grows takes memory in separate pieces, and can refuse a model that would fit.
        may_be_scratch: Whether it might fit without autotuning.
        ran_beside_others: Whether another of the executor's runs shared its GPU or machine.
        is_lost: Whether its node gave no report.
        planned_share: The share of the budget that its plan was to take, if a leaner one may exist.
    """

    result: TrialResult
    value: Any = None
    error: BaseException | None = None
    gpu_ran_out: bool = False
    failure: Failure | None = None
    may_fit_reserved: bool = False
    may_be_scratch: bool = False
    ran_beside_others: bool = False
    is_lost: bool = False
    planned_share: float | None = None


def judge(place: Place, evidence: Evidence, error: BaseException | None) -> Outcome:
    """Decides how a run ended. A crash is called out-of-memory only on evidence."""
    budget, report, usage = place.budget, evidence.report, evidence.usage
    result = dataclasses.replace(
        budget.blank_result(),
        peak_gpu_bytes=max(report.gpu_peaks, default=None) if report else None,
        peak_ram_bytes=usage.peak_ram_bytes,
        gpu_process_bytes=usage.gpu_process_bytes,
        seconds=usage.seconds,
        timeline=usage.timeline,
    )
    if isinstance(error, PrunedBeforeTraining | NoPlanError):
        return Outcome(_end(result, Reason.PREDICTED, str(error)))
    on_gpu = may_fit_reserved = may_be_scratch = False
    if usage.breach:
        result = _stopped(result, usage.breach, place, evidence)
    elif report and not budget.fits(gpus=report.gpu_peaks):
        result = _over_gpu_budget(result, None)
    elif shortage := _find_shortage(evidence):
        if on_gpu := result.on_gpu and shortage.pool is not Pool.HOST:
            may_fit_reserved = _may_be_fragmentation(budget, shortage)
            may_be_scratch = place.autotunes and shortage.may_be_scratch
            result = _gpu_ran_out(result, shortage, evidence, may_fit_reserved)
        else:
            result = _ran_out(result, "peak_ram_bytes", shortage, usage.host_crowded)
    elif report is None:
        result = _crashed(result, evidence)
    elif report.failure:
        result = _end(result, Reason.ERROR, _describe_error(result, report.failure))
    value, failure = (report.value, report.failure) if report else (None, None)
    if result.crowded_out:
        may_fit_reserved = may_be_scratch = False
    return Outcome(result, value, error, on_gpu, failure, may_fit_reserved, may_be_scratch)


def _find_shortage(evidence: Evidence) -> Shortage | None:
    if evidence.report is not None:
        failure = evidence.report.failure
        return oom.diagnose(failure.symptoms, evidence.log) if failure else None
    if _signal_name(evidence.exit_code) == "SIGKILL" and evidence.usage.killed_by_kernel:
        return Shortage(Pool.HOST, "the kernel killed the trial")
    return oom.diagnose_crash(evidence.log)


def _may_be_fragmentation(budget: Budget, shortage: Shortage) -> bool:
    """A request is a lower bound of the need, so one that is over the limit settles the matter.

    So does a model's own lower bound, but a trial that it rules out is pruned before training.
    """
    if budget.reserve or shortage.pool is not Pool.ALLOCATOR or shortage.is_from_torch:
        return False
    most = max(budget.gpu_limits or [gpu.total_bytes or 0 for gpu in budget.gpus])
    return not most or (shortage.request_bytes or 0) <= most


def _describe_error(result: TrialResult, failure: Failure) -> str:
    hides_warnings = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "").strip() in ("2", "3")
    if not (result.on_gpu and hides_warnings and oom.needs_the_log(failure.symptoms)):
        return failure.traceback
    return (
        f"{failure.traceback}This error can also mean that GPU memory ran out. Only the native log "
        "would say so, and TF_CPP_MIN_LOG_LEVEL hides it. Set that to 1 or 0, and a trial that "
        "runs out is pruned.\n"
    )


def _end(result: TrialResult, reason: Reason, message: str) -> TrialResult:
    """A run that was cut short might have gone higher, so its peaks read "at least"."""
    return dataclasses.replace(result, peak_is_lower_bound=True).ended_by(reason, message)


def _stopped(result: TrialResult, breach: Reason, place: Place, evidence: Evidence) -> TrialResult:
    held = f"{format_size(result.peak_ram_bytes or 0)} of host memory"
    if breach is Reason.OVER_BUDGET:
        # Rounded, the two can be the same.
        just = "just " * held.startswith(format_size(place.budget.ram_bytes or 0))
        over = f"{just}more than {place.budget.describe_ram_limit()}"
        return _end(result, breach, f"Ended on reaching {held}, {over}.")
    if breach is Reason.OUT_OF_MEMORY:
        result = dataclasses.replace(result, crowded_out=evidence.usage.host_crowded)
        return _end(result, breach, f"Ended on reaching {held}, all that the machine had left.")
    if breach is Reason.DEADLINE:
        return _end(result, breach, "Ended at the search's time limit.")
    message = f"Ended at its time limit of {place.time.seconds:g} s."
    return _end(result, breach, _with_output(message, evidence))


def _gpu_ran_out(
    result: TrialResult, shortage: Shortage, evidence: Evidence, may_fit_reserved: bool
) -> TrialResult:
    peaks = evidence.report.gpu_peaks if evidence.report else ()
    in_use = {index for index, peak in enumerate(peaks) if peak > MIB} or {0}
    crowded = bool(in_use & evidence.usage.crowded_gpus)
    refused = shortage.pool is Pool.GPU or oom.gpu_refused(evidence.log)
    if result.gpu_budget_bytes and not crowded and not refused:
        return (_refused_growth if may_fit_reserved else _over_gpu_budget)(result, shortage)
    if result.gpu_process_bytes is None:
        # The driver does not say who holds what. The error's figures may; failing those, a refusal
        # under the limit points to a neighbour.
        has_limit = result.gpu_budget_bytes is not None
        crowded |= has_limit if shortage.is_crowded is None else shortage.is_crowded
    return _ran_out(result, "peak_gpu_bytes", shortage, crowded)


def _ran_out(result: TrialResult, peak: str, shortage: Shortage, crowded: bool) -> TrialResult:
    changes: dict[str, Any] = {"crowded_out": crowded}
    if shortage.request_bytes:
        changes[peak] = max(getattr(result, peak) or 0, shortage.request_bytes)
    what = "The GPU" if peak == "peak_gpu_bytes" else "The machine"
    blame = ", while another process was taking it" if crowded else ""
    message = f"{what} ran out of memory{blame}: {shortage.detail}"
    return _end(dataclasses.replace(result, **changes), Reason.OUT_OF_MEMORY, message)


def _refused_growth(result: TrialResult, shortage: Shortage) -> TrialResult:
    """For a script, which cannot be run again, this is the last word. Its need is not known."""
    need = max(result.peak_gpu_bytes or 0, shortage.request_bytes or 0) or None
    least = f"at least {format_size(need)}" if need else "GPU memory"
    reserving = spelled('allocation="reserve"')
    message = (
        f"Needed {least}, and was refused under {_gpu_limit(result)}. GPU memory that is taken as "
        f"needed can fragment, so it may yet fit with {reserving}. The refusal: {shortage.detail}"
    )
    return _end(dataclasses.replace(result, peak_gpu_bytes=need), Reason.OVER_BUDGET, message)


def _over_gpu_budget(result: TrialResult, shortage: Shortage | None) -> TrialResult:
    # The allocator's own peak stops short of the request that it refused.
    budget = result.gpu_budget_bytes or 0
    need = max(budget, result.peak_gpu_bytes or 0, (shortage and shortage.request_bytes) or 0)
    message = f"Needed more GPU memory than {_gpu_limit(result)}"
    message += f": {shortage.detail}" if shortage else "."
    return _end(dataclasses.replace(result, peak_gpu_bytes=need), Reason.OVER_BUDGET, message)


def _gpu_limit(result: TrialResult) -> str:
    return f"the {format_size(result.gpu_budget_bytes or 0)} that {spelled('max_gpu_mb')} allows"


def _crashed(result: TrialResult, evidence: Evidence) -> TrialResult:
    name = _signal_name(evidence.exit_code)
    if name:
        how = f"was ended by {name}"
    elif evidence.exit_code is None:
        how = "ended without a result"
    else:
        how = f"exited with code {evidence.exit_code} and no result"
    message = _with_output(f"The process {how}.", evidence)
    return _end(dataclasses.replace(result, signal=name), Reason.CRASHED, message)


def _with_output(message: str, evidence: Evidence) -> str:
    return (
        f"{message} Its last output:\n{evidence.last_output}" if evidence.last_output else message
    )


def _signal_name(exit_code: int | None) -> str | None:
    if exit_code is None or exit_code >= 0:
        return None
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"
