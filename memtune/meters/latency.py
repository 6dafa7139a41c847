"""Times a call, on a machine that may be busy with other work."""

import hashlib
import platform
import re
import socket
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from memtune.meters.machine import usable_cores
from memtune.meters.procfs import read_text

_LEAST_CALLS, _ROUND_SECONDS = 3, 0.12
_ROUNDS, _MOST_ATTEMPTS, _PAUSE_SECONDS = 3, 4, 0.4
# A figure that is over its limit by less than this factor may be so by chance.
_NEAR = 1.5
_BUSY_SHARE = 0.25


class Latency(NamedTuple):
    """The median time of a call, and the share of the CPU that other processes had meanwhile."""

    milliseconds: float
    others_share: float

    @property
    def was_busy(self) -> bool:
        """Whether the other processes may have slowed the call."""
        return self.others_share > _BUSY_SHARE


def host_id() -> str:
    """Returns a digest of this host's name, its processor and the cores that may be used."""
    processor = re.search(rb"^(?:model name|CPU part).*", read_text("/proc/cpuinfo"), re.MULTILINE)
    facts = socket.gethostname(), platform.machine(), processor and processor[0], usable_cores()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def measure(call: Callable[[], object], limit_ms: float | None = None) -> Latency:
    """Warms a call up, and returns the fastest of several rounds, since other work only adds time.

    It waits and tries again while the machine is busy, or the result is just over the limit.
    """
    _round(call)
    rounds: list[Latency] = []
    for attempt in range(_MOST_ATTEMPTS):
        time.sleep(_PAUSE_SECONDS * attempt)
        rounds += [_round(call) for _ in range(_ROUNDS)]
        is_near = limit_ms is not None and 1 < min(rounds).milliseconds / limit_ms < _NEAR
        if not is_near and not all(one.was_busy for one in rounds):
            break
    return Latency(min(rounds).milliseconds, min(one.others_share for one in rounds))


def _round(call: Callable[[], object]) -> Latency:
    psutil.cpu_percent()  # The next reading is of the time since this one.
    began, own = time.perf_counter(), time.process_time()
    seconds: list[float] = []
    while len(seconds) < _LEAST_CALLS or time.perf_counter() - began < _ROUND_SECONDS:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    available = (time.perf_counter() - began) * (psutil.cpu_count() or 1)
    others = psutil.cpu_percent() / 100 - (time.process_time() - own) / available
    return Latency(1000 * statistics.median(seconds), others)
