"""What a process holds besides its model. No budget includes any of it, so room is left for it.

The GPU context is CUDA's own, with the state of cuDNN and cuBLAS. Its size depends on the GPU, the
driver and the libraries, so each use takes the figure whose error does least harm.
"""

from memtune.core.units import MIB

LEAST_GPU_CONTEXT = 300 * MIB
"""For refusing a budget. PyTorch's users report 300 to 400 MB (pytorch#20532), and none less."""

USUAL_GPU_CONTEXT = 600 * MIB
"""For starting trials side by side, until the first has measured it. A guess: twice the least."""

LARGE_GPU_CONTEXT = 768 * MIB
"""For a share of a GPU that Ray holds to for a whole search. A guess: the usual and a quarter."""

LARGEST_GPU_CONTEXT = 1024 * MIB
"""For advice, and for blaming another process. A guess between the 419 and 1357 MiB that one
TensorFlow run had (xprof#378)."""

IDLE_PROCESS = 128 * MIB
"""Host memory of a trial before `peak_ram_mb` starts to count. An allowance, not a measurement."""

IDLE_PROCESS_WITH_CUDA = 768 * MIB
"""The same once CUDA's libraries are loaded. A guess."""
