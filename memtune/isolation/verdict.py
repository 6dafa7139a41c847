"""From what a run reported and what was seen of it, to one record of how it ended."""

import dataclasses
import math
import signal
from dataclasses import dataclass
from typing import Any

from memtune.backends import oom
from memtune.backends.oom import Pool, Shortage
from memtune.budget import MIB, format_size
from memtune.isolation.limits import Limits
from memtune.isolation.plain import Failure
from memtune.isolation.watchdog import Usage
from memtune.records import Reason, Record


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
        card_ran_out: Whether it was a card, and not the host, that had too little memory.
        failure: `error` as plain data.
    """

    record: Record
    value: Any = None
    error: BaseException | None = None
    card_ran_out: bool = False
    failure: Failure | None = None


def judge(limits: Limits, evidence: Evidence, error: BaseException | None) -> Outcome:
    """Decides how a run ended. A crash is called out-of-memory only on evidence."""
    report, usage = evidence.report, evidence.usage
    record = dataclasses.replace(
        limits.blank_record(),
        peak_gpu_bytes=max(report.gpu_peaks, default=None) if report else None,
        peak_ram_bytes=usage.peak_ram_bytes,
        gpu_process_bytes=usage.gpu_process_bytes,
        seconds=usage.seconds,
        timeline=usage.timeline,
    )
    on_card = False
    if usage.breach:
        record = _stopped(record, usage.breach, limits, evidence)
    elif report and is_over_cap(limits, report.gpu_peaks):
        record = _over_gpu_budget(record, None)
    elif shortage := _find_shortage(evidence):
        if on_card := record.on_gpu and shortage.pool is not Pool.HOST:
            record = _card_ran_out(record, shortage, evidence)
        else:
            record = _ran_out(record, "peak_ram_bytes", shortage, usage.host_crowded)
    elif report is None:
        record = _crashed(record, evidence)
    elif report.failure:
        record = _end(record, Reason.ERROR, report.failure.traceback)
    value, failure = (report.value, report.failure) if report else (None, None)
    return Outcome(record, value, error, on_card, failure)


def is_over_cap(limits: Limits, gpu_peaks: tuple[int, ...]) -> bool:
    """Tells whether an allocator has been above its cap, as one that is not enforced can be."""
    return any(peak > cap for peak, cap in zip(gpu_peaks, limits.gpus.limit_bytes, strict=False))


def _find_shortage(evidence: Evidence) -> Shortage | None:
    if evidence.report is not None:
        failure = evidence.report.failure
        return oom.diagnose(failure.symptoms, evidence.log) if failure else None
    if _signal_name(evidence.exit_code) == "SIGKILL" and evidence.usage.killed_by_kernel:
        return Shortage(Pool.HOST, "the kernel killed the trial")
    return oom.diagnose_crash(evidence.log)


def _end(record: Record, reason: Reason, message: str) -> Record:
    """A run that was cut short might have gone higher, so its peaks read "at least"."""
    return dataclasses.replace(record, reason=reason, message=message, peak_is_lower_bound=True)


def _stopped(record: Record, breach: Reason, limits: Limits, evidence: Evidence) -> Record:
    held = f"{math.ceil((record.peak_ram_bytes or 0) / MIB)} MiB of host memory"
    if breach is Reason.OVER_BUDGET:
        budget = format_size(limits.ram_bytes or 0)
        over = f"more than the {budget} that {limits.ram_argument} allows"
        return _end(record, breach, f"Stopped on reaching {held}, {over}.")
    if breach is Reason.OUT_OF_MEMORY:
        record = dataclasses.replace(record, crowded_out=evidence.usage.host_crowded)
        return _end(record, breach, f"Stopped on reaching {held}, all that the machine had left.")
    message = f"Stopped at its time limit of {limits.seconds:g} s."
    return _end(record, breach, _with_output(message, evidence))


def _card_ran_out(record: Record, shortage: Shortage, evidence: Evidence) -> Record:
    peaks = evidence.report.gpu_peaks if evidence.report else ()
    in_use = {index for index, peak in enumerate(peaks) if peak > MIB} or {0}
    crowded = bool(in_use & evidence.usage.crowded_cards)
    refused = shortage.pool is Pool.CARD or oom.card_refused(evidence.log)
    if record.gpu_budget_bytes and not crowded and not refused:
        return _over_gpu_budget(record, shortage)
    # If the driver does not say who holds what, a refusal under the cap tells on a neighbour.
    crowded |= record.gpu_process_bytes is None and record.gpu_budget_bytes is not None
    return _ran_out(record, "peak_gpu_bytes", shortage, crowded)


def _ran_out(record: Record, peak: str, shortage: Shortage, crowded: bool) -> Record:
    changes: dict[str, Any] = {"crowded_out": crowded}
    if shortage.request_bytes:
        changes[peak] = max(getattr(record, peak) or 0, shortage.request_bytes)
    what = "The card" if peak == "peak_gpu_bytes" else "The machine"
    blame = ", while another process was taking it" if crowded else ""
    message = f"{what} ran out of memory{blame}: {shortage.detail}"
    return _end(dataclasses.replace(record, **changes), Reason.OUT_OF_MEMORY, message)


def _over_gpu_budget(record: Record, shortage: Shortage | None) -> Record:
    # The allocator's own peak stops short of the request that it refused.
    budget = record.gpu_budget_bytes or 0
    need = max(budget, record.peak_gpu_bytes or 0, (shortage and shortage.request_bytes) or 0)
    message = f"Needed more GPU memory than the {format_size(budget)} that max_gpu_mb allows"
    message += f": {shortage.detail}" if shortage else "."
    return _end(dataclasses.replace(record, peak_gpu_bytes=need), Reason.OVER_BUDGET, message)


def _crashed(record: Record, evidence: Evidence) -> Record:
    name = _signal_name(evidence.exit_code)
    if name:
        how = f"was ended by {name}"
    elif evidence.exit_code is None:
        how = "ended without a result"
    else:
        how = f"exited with code {evidence.exit_code} and no result"
    message = _with_output(f"The process {how}.", evidence)
    return _end(dataclasses.replace(record, signal=name), Reason.CRASHED, message)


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
