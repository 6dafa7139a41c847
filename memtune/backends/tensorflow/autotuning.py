"""A run's GPU peak on TensorFlow without the scratch memory of autotuning, and sharing its results.

TensorFlow autotunes inside the first step that meets a shape: the first of an epoch, and the last
if that batch is short. Those two steps are left out of the peak once others have had batches that
are certain to be as large.
"""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memtune.backends import autotuning
from memtune.compat.tensorflow import runtime
from memtune.meters.nesting import Allocator, GpuPeaks

Peaks = tuple[int, ...]

_MATRIX_PRODUCT = re.compile(rb"^(gemm|triton) \{", re.MULTILINE)


class SharedResults:
    """Passes XLA's autotuning results from trial to trial, where that cannot change a peak.

    So a trial gets them only for a step that its peak leaves out, and only for matrix products. A
    convolution's algorithm, and so its workspace, depends on the room that the first trial had.

    Args:
        shared: A folder that lasts for the search.
    """

    def __init__(self, shared: str) -> None:
        self._shared, self._own = Path(shared), Path(tempfile.mkdtemp(dir=shared))
        if "autotune" not in autotuning.xla_flags():
            autotuning.add_xla_flag("xla_gpu_per_fusion_autotune_cache_dir", str(self._own))

    def fetch(self) -> None:
        """Offers the other trials' results to the next compilation."""
        for file in self._shared.glob("*.textproto"):
            shutil.copy(file, self._own)

    def publish(self) -> None:
        """Offers this trial's results to the others, and takes theirs away from it."""
        for file in self._own.glob("*.textproto"):
            if _MATRIX_PRODUCT.search(file.read_bytes()):
                os.replace(file, self._shared / file.name)


@dataclass(eq=False)
class _Loop:
    """The training, validation or prediction steps of one call of Keras.

    Attributes:
        first, latest: The peaks of two steps of its first epoch.
    """

    batches: runtime.Batches
    epochs: int = 0
    steps: int = 0
    steps_of_first_epoch: int = 0
    first: Peaks = ()
    latest: Peaks = ()

    @property
    def unrepeated(self) -> Peaks:
        """Those two peaks, unless other steps have stood in for them."""
        has_come_again = self.batches.come_again and self.steps >= 2 * self.steps_of_first_epoch > 0
        is_repeated = has_come_again or (self.batches.are_alike and self.steps > 2)
        return () if is_repeated else _highest(self.first, self.latest)


class StepPeaks(GpuPeaks):
    """See the module."""

    def __init__(self, allocator: Allocator, results: SharedResults | None) -> None:
        self._results, self._is_sharing = results, False
        self._counted: Peaks = ()
        self._by_call: weakref.WeakKeyDictionary[Any, dict[str, _Loop]]
        self._by_call = weakref.WeakKeyDictionary()
        self._loops: list[_Loop] = []
        self._in_first_step: _Loop | None = None
        self._next_batches: Callable[[], runtime.Batches] = runtime.Batches
        super().__init__(allocator)

    @contextlib.contextmanager
    def following_steps(self) -> Iterator[GpuPeaks]:
        """Follows every `fit`, `evaluate` and `predict` in a block."""
        from memtune.compat import keras_fit

        with (
            keras_fit.around_steps(self._begin_step, self._end_step),
            runtime.around_autotuning(self._setting_aside),
            runtime.before_batches(self._note_batches),
        ):
            yield self

    def for_certain(self) -> Peaks:
        return _highest(self._counted, super().at_least())

    def at_least(self) -> Peaks:
        return _highest(self.for_certain(), *(loop.unrepeated for loop in self._loops))

    @contextlib.contextmanager
    def _setting_aside(self) -> Iterator[None]:
        """A first step also creates weights, and what that takes is no scratch memory."""
        if (loop := self._in_first_step) is None:
            yield
            return
        self._counted = _highest(self._counted, self.restart())
        yield
        loop.first = _highest(loop.first, self.restart())

    def _note_batches(self, describe: Callable[[], runtime.Batches]) -> None:
        self._next_batches = describe

    def _begin_step(self, callbacks: Any, mode: str, number: int) -> None:
        describe, self._next_batches = self._next_batches, runtime.Batches
        loops = self._by_call.setdefault(callbacks, {})
        if mode not in loops:
            self._in_first_step = loops[mode] = _Loop(describe())
            going_on = [loop for of_call in self._by_call.values() for loop in of_call.values()]
            ended = (loop.unrepeated for loop in self._loops if loop not in going_on)
            self._counted, self._loops = _highest(self._counted, *ended), going_on
            if self._results and mode == "train" and _will_repeat(callbacks, loops[mode]):
                self._results.fetch()
                self._is_sharing = True
        loops[mode].epochs += number == 0

    def _end_step(self, callbacks: Any, mode: str, number: int) -> None:
        self._in_first_step = None
        if self._results and self._is_sharing:
            self._results.publish()
            self._is_sharing = False
        if (loop := self._by_call.get(callbacks, {}).get(mode)) is None:
            return
        loop.steps += 1
        loop.steps_of_first_epoch += loop.epochs == 1
        if loop.epochs == 1 and loop.steps == 1:
            self._counted = _highest(self._counted, self.restart())
        elif loop.epochs == 1:
            self._counted, loop.latest = _highest(self._counted, loop.latest), self.restart()


def _will_repeat(callbacks: Any, loop: _Loop) -> bool:
    """Tells whether the first step of training is sure to be left out, even in a single epoch."""
    steps = (getattr(callbacks, "params", None) or {}).get("steps") or 0
    return loop.batches.are_alike and steps > 2 * callbacks.model.steps_per_execution


def _highest(*peaks: Peaks) -> Peaks:
    return tuple(map(max, itertools.zip_longest(*peaks, fillvalue=0)))
