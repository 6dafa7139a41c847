"""A run's GPU peak on JAX, without the scratch memory of autotuning.

JAX autotunes while it compiles, and cannot reset its peak afterwards. So if compiling has raised
the peak, then until the run itself goes higher, its peak is worked out: it is what is in use, and
the temporary buffer that XLA has planned for the largest program.

Trials do not share their results: one that found them would report another peak than the first.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend

from memtune.compat.jax import runtime
from memtune.meters.nesting import Allocator, GpuPeaks, Program

# For each open block, the programs that it has seen. They are kept, so that no other gets their id.
_following: dict[GpuPeaks, dict[int, Any]] = {}


@contextlib.contextmanager
def peaks_between_compilations(allocator: Allocator) -> Iterator[GpuPeaks]:
    """Follows every compilation in a block."""
    _listen()
    peaks = GpuPeaks(allocator)
    _following[peaks] = {}
    try:
        yield peaks
    finally:
        del _following[peaks]


@functools.cache
def _listen() -> None:
    """The listeners stay for good, since JAX can remove one only from 0.8.1 on."""
    compiling = runtime.compiling_event()

    def before(event: str, *_: Any, **__: Any) -> None:
        for peaks in list(_following) if event == compiling else ():
            peaks.at_least()

    def after(event: str, *_: Any, **__: Any) -> None:
        for peaks, programs in list(_following.items()) if event == compiling else ():
            peaks.leave_out_rise()
            _expect_new_programs(peaks, programs)

    jax.monitoring.register_scalar_listener(before)
    jax.monitoring.register_event_duration_secs_listener(after)


def _expect_new_programs(peaks: GpuPeaks, seen: dict[int, Any]) -> None:
    for program in jax.extend.backend.get_backend().live_executables():
        if id(program) not in seen:
            seen[id(program)] = program
            sizes = program.get_compiled_memory_stats()
            outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            peaks.expect(Program(sizes.argument_size_in_bytes, sizes.temp_size_in_bytes, outputs))
