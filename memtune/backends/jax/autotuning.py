"""A run's GPU peak on JAX, without the scratch memory of autotuning.

JAX autotunes while it compiles, and cannot reset its peak afterwards. So if compiling has raised
the peak, then until the run itself goes higher, its peak is worked out: it is what is in use, and
the temporary buffer that XLA has planned for the largest program.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend

from memtune.compat.jax import runtime
from memtune.meters.nesting import Allocator, GpuPeaks, Program


@contextlib.contextmanager
def peaks_between_compilations(allocator: Allocator) -> Iterator[GpuPeaks]:
    """Follows every compilation in a block."""
    peaks, compiling = GpuPeaks(allocator), runtime.compiling_event()
    programs: dict[int, Any] = {}  # They are kept, so that no other gets the `id` of one.

    def before(event: str, *_: Any, **__: Any) -> None:
        if event == compiling:
            peaks.at_least()

    def after(event: str, *_: Any, **__: Any) -> None:
        if event != compiling:
            return
        peaks.leave_out_rise()
        for program in jax.extend.backend.get_backend().live_executables():
            if programs.setdefault(id(program), None) is None:
                programs[id(program)] = program
                sizes = program.get_compiled_memory_stats()
                outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
                peaks.expect(
                    Program(sizes.argument_size_in_bytes, sizes.temp_size_in_bytes, outputs)
                )

    jax.monitoring.register_scalar_listener(before)
    jax.monitoring.register_event_duration_secs_listener(after)
    try:
        yield peaks
    finally:
        jax.monitoring.unregister_scalar_listener(before)
        jax.monitoring.unregister_event_duration_listener(after)
