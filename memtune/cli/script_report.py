"""Writes the line that ``memtune run`` prints when the script has ended."""

import json

from memtune.core.result import Reason, TrialResult
from memtune.core.units import format_size, to_mib


def as_json(exit_code: int, record: TrialResult) -> str:
    """Writes the script's figures on one line."""
    figures = {
        "exit_code": exit_code,
        "reason": record.reason,
        "peak_gpu_mb": to_mib(record.peak_gpu_bytes),
        "peak_ram_mb": to_mib(record.peak_ram_bytes),
        "gpu_process_mb": to_mib(record.gpu_process_bytes),
        "seconds": record.seconds,
    }
    return json.dumps(figures)


def in_words(record: TrialResult) -> str:
    """Writes why the script was stopped, if it was, and its peaks with their budgets."""
    peaks = {"RAM": (record.peak_ram_bytes, record.ram_budget_bytes)}
    if record.peak_gpu_bytes is not None:
        peaks = {"GPU": (record.peak_gpu_bytes, record.gpu_budget_bytes), **peaks}
    if record.reason is Reason.OVER_BUDGET:  # The message has the figure for that memory.
        peak, budget = peaks["RAM"]
        peaks.pop("RAM" if peak and budget and peak > budget else "GPU", None)
    parts = [_peak(kind, *sizes, record.peak_is_lower_bound) for kind, sizes in peaks.items()]
    if record.gpu_process_bytes is not None:
        parts.append(f"{format_size(record.gpu_process_bytes)} of the GPU with its context")
    figures = f"{', '.join(parts)}." if parts else ""
    return f"{figures} {record.message}".lstrip() if record.is_pruned else figures


def _peak(kind: str, peak: int | None, budget: int | None, is_lower_bound: bool) -> str:
    figure = "unknown" if peak is None else "at least " * is_lower_bound + format_size(peak)
    return f"peak {kind} {figure}" + (f" of {format_size(budget)}" if budget else "")
