"""A "GPU" for JAX that computes on the CPU, and whose allocator holds the arrays that are alive.

Each compilation borrows scratch memory from it, as autotuning would.
"""

import jax

from memtune.backends.jax import backend

SCRATCH_BYTES = 500 * 2**20


class _Device:
    peak = 0

    def memory_stats(self, borrowed=0):
        in_use = sum(array.nbytes for array in jax.live_arrays())
        self.peak = max(self.peak, in_use + borrowed)
        return {"bytes_in_use": in_use, "peak_bytes_in_use": self.peak}


class StandInJax(backend.Jax):
    def _run_first_operation(self):
        super()._run_first_operation()
        device = _Device()
        backend._gpus = lambda: [device]

        def autotune(event, *_, **__):
            if "backend_compile" in event:
                device.memory_stats(SCRATCH_BYTES)

        jax.monitoring.register_event_duration_secs_listener(autotune)
        return 1
