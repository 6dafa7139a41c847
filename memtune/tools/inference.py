"""The memory and the time of one forward pass, of a model in this process."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from memtune import backends
from memtune.backends.base import Tracer
from memtune.backends.keras_weights import has_all_weights, model_bytes
from memtune.budget.limits import Budget
from memtune.core.units import MIB
from memtune.errors import MemtuneError
from memtune.estimation import forecast
from memtune.estimation.inputs import Inputs, batch_bytes
from memtune.meters import heap, latency
from memtune.meters.nesting import GpuPeaks
from memtune.tools import examples, tracking

_log = logging.getLogger("memtune")

# The tensors of a pass take at least this share of their estimate. They may take many times it,
# since the kernels for quantized or recurrent layers make copies that no trace shows.
_LEAST_SHARE = 0.5
# A process's size varies by less than this, whatever its tensors take.
_HOST_NOISE_BYTES = MIB


class ForwardPass:
    """A model and a batch of inputs, which are `rows` copies of one example. It builds the model.

    Args:
        tracer: The one that has deferred the model's weights, unless nothing is predicted.
        before_running: Is called before the pass takes any memory.
    """

    def __init__(
        self,
        model: keras.Model,
        example: Any,
        rows: int,
        budget: Budget,
        tracer: Tracer | None,
        before_running: Callable[[], None] = lambda: None,
    ) -> None:
        self._model, self._example, self._rows = model, example, rows
        self._budget, self._tracer, self._before_running = budget, tracer, before_running
        self._shapes = examples.symbolic(example, rows)
        if not has_all_weights(model):
            model(self._shapes)

    def memory_mb(self, limit_mb: float | None) -> float:
        """Returns the weights and the peak of the pass.

        The pass is measured, unless its estimate is far over the limit or it has no room to run.

        Raises:
            MemtuneError: If the pass can be neither estimated nor measured.
        """
        weights, tensors = model_bytes(self._model) / MIB, self.estimated_bytes()
        is_hopeless = weights + _LEAST_SHARE * (tensors or 0) / MIB > (limit_mb or math.inf)
        has_room = self._budget.fits(model=int(weights * MIB + (tensors or 0) / _LEAST_SHARE))
        if tensors is None or (has_room and not is_hopeless):
            measured, noise = self.measured_bytes(), _HOST_NOISE_BYTES * (not self._budget.gpus)
            if measured is not None and (tensors is None or abs(measured - tensors) > noise):
                tensors = measured
        if tensors is None:
            raise MemtuneError(
                "inference_mb is unknown: this model's forward pass could not be traced, and this "
                "backend cannot measure it apart from earlier work. Leave run_eagerly off and "
                "predict on."
            )
        return weights + tensors / MIB

    def estimated_bytes(self) -> int | None:
        """Returns what the tensors of the traced pass take, with its inputs."""
        if self._tracer is None:
            return None
        try:
            step = self._tracer.trace(self._model, (self._shapes,), training=False)
            estimate = forecast.of_step(self._model, (), step, Inputs(), self._budget.device)
        except Exception:  # If the model is to blame, running it will say so.
            _log.info("No estimate for this forward pass.", exc_info=True)
            return None
        return estimate.forward_bytes

    def measured_bytes(self) -> int | None:
        """Returns what they take in a warm pass."""
        heap.return_small_blocks()
        backend, batch = backends.current(), self._batch
        self._model.predict_on_batch(batch)
        tensors = keras.tree.map_structure(_as_tensor, batch)
        call = functools.partial(self._model.predict_on_batch, tensors)
        call()
        if self._budget.gpus:
            before, peaks = [use.current for use in backend.gpu_use()], GpuPeaks(backend)
            call()
            pairs = zip(peaks.exactly(), before, strict=False)
            taken = max((peak - held for peak, held in pairs), default=None)
        elif (taken := backend.pooled_peak(call)) is None:
            with tracking.track() as usage:
                call()
            taken = int(usage.peak_ram_mb * MIB)
        return None if taken is None else taken + batch_bytes(self._shapes)

    def latency(self, limit_ms: float | None, before_timing: Callable[[], None]) -> latency.Latency:
        """Times `predict_on_batch`, which returns arrays and so waits for the device."""
        call = functools.partial(self._model.predict_on_batch, self._batch)
        heap.keep_large_blocks()
        call()
        before_timing()
        return latency.measure(call, limit_ms)

    @functools.cached_property
    def _batch(self) -> Any:
        self._before_running()
        if self._tracer:
            self._tracer.allocate()

        def repeat(row: Any) -> Any:
            batch = None if row is None else np.repeat(row, self._rows, axis=0)
            return _as_tensor(batch) if batch is not None and batch.dtype.kind in "OSU" else batch

        return keras.tree.map_structure(repeat, self._example)


def _as_tensor(array: Any) -> Any:
    return None if array is None else keras.ops.convert_to_tensor(array)
