"""From a model's weights, its step and its data to one estimate.

A run creates its weights, copies its data, repeats its step, and saves a checkpoint. The likely
peak plays all that through; the lower bound counts only what no order of work could avoid.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import keras

from memtune.backends.dataflow import Buffer, Step
from memtune.backends.keras_weights import Weight, optimizer_state, outer_layers
from memtune.budget import MIB
from memtune.estimation import liveness, pool
from memtune.estimation.inputs import Inputs
from memtune.estimation.liveness import Event
from memtune.estimation.result import ABSENT_GPU, Estimate, Room, Tensor
from memtune.records import CPU


@dataclass(frozen=True)
class _Overheads:
    """What the events of a run do not explain. `benchmarks/fit_overheads.py` fits it.

    Attributes:
        fixed: Bytes of host memory for any run.
        per_operation: Bytes of host memory for the graph, the executor and the kernels' caches.
        per_step_byte: Kernels' scratch, and operations that overlap, as a share of the step.
        spread: The likely range, as shares of the estimate.
    """

    fixed: int
    per_operation: int
    per_step_byte: float
    spread: tuple[float, float]


_POOLED = _Overheads(0, 28_000, 0.15, (0.88, 1.19))
_UNPOOLED = _Overheads(2 * MIB, 26_000, 0.08, (0.9, 1.39))
_COMPILED = _Overheads(83 * MIB, 68_000, 0.16, (0.9, 1.54))
# Not fitted: nothing has been measured on a card, where autotuning borrows whatever is free.
_CARD = _Overheads(0, 28_000, 0.15, (0.7, 2.0))
_LEAST_OVERHEAD_BYTES = 12 * MIB  # About what the smallest `fit` takes, give or take as much.

_CERTAIN_BYTES_PER_OPERATION = 18_000
# The back end rewrites a graph in more ways than are followed here.
_CERTAIN_SHARE_OF_STEP = 0.95
_BATCHES_IN_FLIGHT = 2
_CHECKPOINT_COPIES = 2  # Of one variable at a time, on its way into the file.
_LISTED = 5


def of_weights(weights: Sequence[Weight], device: str) -> Estimate:
    """Returns what it takes to create some variables, whatever is done with them afterwards."""
    peak = _sum(liveness.fullest(_creation(weights)))
    return Estimate(
        device,
        peak_bytes=peak,
        least_bytes=least_for(weights),
        host_bytes=peak if device == CPU else None,
        breakdown={"weights": _sum(weights) / MIB},
        tensors=_largest_tensors(weights, []),
    )


def least_for(weights: Sequence[Weight]) -> int:
    """Returns the bytes that creating some variables takes for certain."""
    totals = itertools.accumulate(one.size for one in weights)
    passing = (one.size * one.is_drawn for one in weights)
    return max(map(sum, zip(totals, passing, strict=True)), default=0)


def of_step(
    model: keras.Model,
    created: Sequence[Weight],
    step: Step,
    inputs: Inputs,
    room: Room,
    always_ask: bool = False,
) -> Estimate:
    """Returns what it takes to create a model and run its step.

    Args:
        created: The variables that the run itself has created. Only those are certain to count.
        always_ask: Compiling takes time, so by default the compiler is asked about a step only if
            its answer may change the verdict.
    """
    run = _Run(model, created, step, inputs, room.device)
    estimate = run.estimate()
    is_doubtful = estimate.peak_bytes is not None and estimate.peak_bytes > room.model_bytes
    is_open = always_ask or (is_doubtful and not room.refusal(estimate))
    if step.ask_compiler and is_open and room.device != ABSENT_GPU:
        return run.estimate(step.ask_compiler())
    return estimate


class _Run:
    def __init__(
        self, model: keras.Model, created: Sequence[Weight], step: Step, inputs: Inputs, device: str
    ) -> None:
        self._model, self._step, self._inputs, self._device = model, step, inputs, device
        known = {one.key: one for one in created}
        self._weights = [known.get(id(one)) or Weight.of(one) for one in model.weights]
        slots = optimizer_state(model) if step.is_training else []
        self._slots = [known.get(id(one)) or Weight.of(one) for one in slots]
        self._certain = [one for one in (*self._weights, *self._slots) if one.key in known]
        self._events = list(liveness.likely_events(step.operations))
        self._at_peak = liveness.fullest(self._events)
        largest = max((one.size for one in self._weights), default=0)
        self._checkpoint_bytes = _CHECKPOINT_COPIES * largest * inputs.saves_weights
        self._is_compiled = step.ask_compiler is not None or device == ABSENT_GPU

    def estimate(self, compiled_bytes: int | None = None) -> Estimate:
        """Returns the estimate, with what the compiler says of the step if it was asked."""
        step, on_host = self._step, self._device == CPU
        events, step_bytes = self._events, _sum(self._at_peak)
        if compiled_bytes is not None:
            block = Buffer(compiled_bytes, "")
            events, step_bytes = [(block, True), (block, False)], compiled_bytes
        overheads = self._overheads()
        graph_bytes = overheads.fixed + overheads.per_operation * step.traced
        graph_bytes = max(graph_bytes, _LEAST_OVERHEAD_BYTES)
        batches = min(_BATCHES_IN_FLIGHT, self._inputs.batches or _BATCHES_IN_FLIGHT)
        data = [self._inputs.training_bytes] * 2 + [step.batch_bytes] * batches
        later = [self._inputs.validation_bytes] * 2
        creation = _creation([*self._weights, *self._slots])
        if on_host:
            peak = self._play_on_host([*_taking(data), *creation], events, _taking(later))
            host = peak = peak + graph_bytes + int(overheads.per_step_byte * step_bytes)
            data_bytes = sum(data + later)
        else:
            peak = _sum(liveness.fullest([*creation, *_taking([step.batch_bytes]), *events]))
            peak += int(overheads.per_step_byte * step_bytes)
            host = graph_bytes + sum(data + later) + self._checkpoint_bytes
            data_bytes = step.batch_bytes
        least = self._least_bytes(compiled_bytes)
        peak = max(peak, least)
        give = _LEAST_OVERHEAD_BYTES * on_host
        low, high = (int(share * peak) for share in overheads.spread)
        return Estimate(
            self._device,
            peak_bytes=peak,
            least_bytes=least,
            range_bytes=(max(min(low, peak - give), least), max(high, peak + give)),
            host_bytes=host,
            calibrated=overheads is not _CARD,
            parameters=sum(math.prod(one.shape) for one in self._weights),
            operations=step.traced,
            breakdown=self._breakdown(peak, step_bytes, data_bytes),
            layers=_costliest_layers(self._model, self._at_peak),
            tensors=_largest_tensors(self._weights, self._at_peak),
        )

    def _overheads(self) -> _Overheads:
        if self._device != CPU:
            return _CARD
        if self._is_compiled:
            return _COMPILED
        return _POOLED if self._step.is_pooled else _UNPOOLED

    def _play_on_host(self, before: list[Event], step: list[Event], later: list[Event]) -> int:
        if self._step.is_pooled:  # A second step finds the pool as the first has cut it up.
            return pool.touched_bytes([*before, *step, *step, *later]) + self._checkpoint_bytes
        checkpoint = _taking([self._checkpoint_bytes])
        return _sum(liveness.fullest([*before, *step, *later, *checkpoint]))

    def _least_bytes(self, compiled_bytes: int | None) -> int:
        step, resident = self._step, _sum(self._certain)
        if self._is_compiled:  # It fuses and reorders operations, and may work a tensor out twice.
            step_bytes = compiled_bytes or 0
        else:
            step_bytes = liveness.certain_bytes(step.operations)
        least = max(least_for(self._certain), resident + int(_CERTAIN_SHARE_OF_STEP * step_bytes))
        if self._device != CPU:
            return least
        if step.is_pooled:
            least += self._checkpoint_bytes
        else:
            least = max(least, resident + self._checkpoint_bytes)
        data = self._inputs.training_bytes + step.batch_bytes
        return least + data + _CERTAIN_BYTES_PER_OPERATION * step.traced

    def _breakdown(self, peak: int, step_bytes: int, data_bytes: int) -> dict[str, float]:
        backward = _sum(one for one in self._at_peak if one.is_gradient) * self._step.is_training
        gradients = step_bytes * backward // max(1, _sum(self._at_peak))
        parts = {
            "weights": _sum(self._weights),
            "optimizer state": _sum(self._slots),
            "gradients": gradients,
            "activations": step_bytes - gradients,
        }
        # Validation data comes after the first steps, and may fit in what they have given back.
        parts["input data"] = min(data_bytes, max(0, peak - sum(parts.values())))
        parts["overhead"] = max(0, peak - sum(parts.values()))
        return {name: size / MIB for name, size in parts.items()}


def _sum(sized: Iterable[Buffer | Weight]) -> int:
    return sum(one.size for one in sized)


def _taking(sizes: Iterable[int]) -> list[Event]:
    return [(Buffer(size, ""), True) for size in sizes if size]


def _creation(weights: Iterable[Weight]) -> list[Event]:
    """Random numbers are drawn, scaled and shifted, each time into a new tensor."""
    events = []
    for weight in weights:
        passing = _taking([weight.size] * 2 * weight.is_drawn)
        events += [*passing, *_taking([weight.size]), *((one, False) for one, _ in passing)]
    return events


def _costliest_layers(model: keras.Model, buffers: Iterable[Buffer]) -> dict[str, float]:
    sizes: collections.Counter[str] = collections.Counter()
    for layer in outer_layers(model):
        sizes[layer.name] += _sum(map(Weight.of, layer.weights))
    for buffer in buffers:
        sizes[buffer.layer] += buffer.size
    del sizes[""]
    return {name: size / MIB for name, size in sizes.most_common(_LISTED) if size}


def _largest_tensors(weights: Iterable[Weight], buffers: Iterable[Buffer]) -> tuple[Tensor, ...]:
    tensors = [Tensor(one.path, one.shape, one.size / MIB) for one in weights]
    tensors += [Tensor(one.name, one.shape, one.size / MIB) for one in buffers if one.name]
    return tuple(heapq.nlargest(_LISTED, tensors, key=lambda tensor: tensor.mb))
