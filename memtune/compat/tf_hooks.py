"""The name under which ``benchmarks/fit_overheads.py`` imports `pools_host_memory`."""

from memtune.compat.tensorflow.tracing import pools_host_memory

__all__ = ["pools_host_memory"]
