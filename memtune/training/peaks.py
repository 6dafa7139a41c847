"""Predicting the peak of a planned step from the plain step's allocations, without tracing it."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from memtune.backends.dataflow import Buffer, Runtime, Step
from memtune.backends.keras_weights import Weight, optimizer_state
from memtune.backends.steps import Steps
from memtune.budget.limits import Budget
from memtune.core.result import CPU
from memtune.core.units import MIB
from memtune.estimation import forecast, liveness
from memtune.estimation.inputs import Inputs
from memtune.estimation.liveness import Event
from memtune.estimation.result import Estimate
from memtune.training.segments import Segment, Segmenter

# Up to this share of the budget, XLA need not be asked: it has not been seen to need twice as much.
_CLEARLY_FITTING = 0.4


class Peaks:
    """The predicted memory of each way to run one step on one batch.

    Args:
        step: The plain step, from `Steps.describe`, which is for `step_rows` rows.
        rows: The size of the batch.
    """

    def __init__(
        self,
        steps: Steps,
        model: Any,
        step: Step,
        step_rows: int,
        rows: int,
        inputs: Inputs,
        budget: Budget,
    ) -> None:
        self._steps, self._model, self._inputs, self._budget = steps, model, inputs, budget
        self._step = dataclasses.replace(step, batch_bytes=step.batch_bytes * rows // step_rows)
        self._rows = rows
        events = forecast.events_of(step, budget.device)
        shapes = {tuple(one.shape) for one in model.weights}
        counts = set(map(math.prod, shapes))

        def has_rows(buffer: Buffer) -> bool:
            if len(buffer.shape) > 1 and buffer.shape[0] == step_rows:
                return buffer.shape not in shapes or not buffer.is_gradient
            return not buffer.shape or math.prod(one or 0 for one in buffer.shape) not in counts

        self._with_rows = {buffer for buffer, _ in events if has_rows(buffer)}
        self._events = events
        if rows != step_rows:
            copies = _resized(self._with_rows, rows / step_rows)
            self._events = [(copies.get(one, one), is_taken) for one, is_taken in events]
            self._with_rows = set(copies.values())
        self._needed = self._without_idle_outputs() if steps.is_eager else self._events
        self._turn = self._end_of_forward_pass(self._needed)
        self._compiled_share: float | None = None
        is_here = not budget.is_absent
        if step.ask_compiler and is_here and self.share(self.estimate()) > _CLEARLY_FITTING:
            compiled = step.ask_compiler(None)
            size = compiled and compiled.size - compiled.scratch
            self._compiled_share = size / max(1, _fullest(self._events)) if size else None

    @property
    def can_recompute(self) -> bool:
        """XLA's compiler for the CPU undoes a recomputation."""
        is_compiled = self._step.ask_compiler is not None
        return self._step.is_training and (bool(self._budget.gpus) or not is_compiled)

    def share(self, estimate: Estimate) -> float:
        """Returns how much of the budget an estimate takes."""
        return self._budget.share_used(model=estimate.peak_bytes, ram=estimate.host_bytes)

    def _without_idle_outputs(self) -> list[Event]:
        """Returns the events as `Recomputer` runs a graph, which drops an output once it is read.

        Keras itself holds every layer's output until the model returns. Most are read by the next
        layer.
        """
        events = self._events
        turn = self._end_of_forward_pass(events)
        before_gradients = itertools.takewhile(lambda one: not one[0].is_gradient, events[turn:])
        made = {one for one, _ in events[:turn] if one.layer}
        idle = made & {one for one, is_taken in before_gradients if not is_taken}
        needed: list[Event] = []
        layer, last, present = "", list[Buffer](), list[Buffer]()
        for buffer, is_taken in events[:turn]:
            if is_taken and buffer.layer != layer:
                needed += [(one, False) for one in last]
                layer, last, present = buffer.layer, present, []
            needed.append((buffer, is_taken))
            present += [buffer] * (buffer in idle)
        needed += [(one, False) for one in (*last, *present)]
        return needed + [one for one in events[turn:] if one[0] not in idle]

    def _end_of_forward_pass(self, events: Sequence[Event]) -> int:
        """Returns the place among the events at which the most activations are held."""
        held = most = end = 0
        for place, (buffer, is_taken) in enumerate(events):
            if buffer.layer and not buffer.is_gradient and buffer in self._with_rows:
                held += buffer.size if is_taken else -buffer.size
                if is_taken and held >= most:
                    most, end = held, place + 1
        return end

    def segmenter(self) -> tuple[Segmenter, int]:
        """Returns what divides the model, and the size of all of its activations."""
        saved: dict[str, int] = collections.defaultdict(int)
        outputs: dict[str, int] = {}
        for buffer, is_held in dict(self._needed[: self._turn]).items():
            if buffer in self._with_rows and not buffer.is_gradient:
                for path in _enclosing(buffer.layer):
                    saved[path] += buffer.size * is_held
                    outputs[path] = buffer.size
        total = sum(size for path, size in saved.items() if "/" not in path)
        return Segmenter(self._model, saved, outputs, self._rows), total

    def estimate(
        self,
        rows: int | None = None,
        segments: Sequence[Segment] = (),
        has_whole_loss: bool = False,
        compiled_bytes: int | None = None,
    ) -> Estimate:
        """Returns the estimate with micro-batches of so many rows, and those segments.

        Args:
            compiled_bytes: What the compiler says of that very step.
        """
        events, with_rows = (
            self._recomputing(segments) if segments else (self._events, self._with_rows)
        )
        step = self._step
        if rows is not None:
            sized = _resized(with_rows, rows / self._rows)
            events = [(sized.get(one, one), is_taken) for one, is_taken in events]
        compiled = self._compiled_share and int(self._compiled_share * _fullest(events))
        before, after = self._beside_step(rows is not None, has_whole_loss)
        if compiled and (step.is_training or compiled > _fullest(events)):
            events = _for_a_moment(compiled)
        # Each pass that is traced apart has a graph of its own.
        graphs = 1 + 0.3 * bool(segments) + 0.5 * has_whole_loss + bool(rows and self._rows % rows)
        if step.runtime is not Runtime.TORCH:
            step = dataclasses.replace(step, traced=int(step.traced * graphs))
        held = [(one, True) for one in before]
        events = [*held, *events, *after, *((one, False) for one in before)]
        estimate = forecast.of_events(
            self._model, step, events, self._inputs, self._budget.device, compiled_bytes
        )
        return _with_more_ram(estimate, self._steps.splitting_bytes) if rows else estimate

    def _beside_step(
        self, is_split: bool, has_whole_loss: bool
    ) -> tuple[list[Buffer], list[Event]]:
        """Returns what is held throughout a step, and the events that follow it."""
        sizes = [Weight.of(one).size for one in self._model.trainable_weights]
        sizes *= self._step.is_training
        held = [Buffer(size, "", is_gradient=True) for size in sizes if is_split]
        after: list[Event] = []
        if self._steps.is_eager:  # Its optimizer was left out, and works on all weights at once.
            after += _for_a_moment(sum(sizes) * (2 + (not is_split)))
        if is_split and self._steps.copies_state and sizes:
            state = sum(Weight.of(one).size for one in optimizer_state(self._model))
            after += _for_a_moment(sum(sizes) + state)
        if has_whole_loss:
            of_loss = [
                one for one in self._events if one[0] in self._with_rows and not one[0].layer
            ]
            last = self._needed[self._turn - 1][0].size if self._turn else 0
            held.append(Buffer(last, "the outputs of the whole batch"))
            after += _for_a_moment(_fullest(of_loss) + 2 * last)
        return held, after

    def _recomputing(self, segments: Sequence[Segment]) -> tuple[list[Event], set[Buffer]]:
        """Ends each segment's activations with its forward pass, which then repeats later."""
        by_path = {path: one for one in reversed(segments) for path in one.paths}

        def segment_of(buffer: Buffer) -> Segment | None:
            return next((by_path[one] for one in _enclosing(buffer.layer) if one in by_path), None)

        forward, backward = self._needed[: self._turn], self._needed[self._turn :]
        owner = {
            buffer: segment
            for buffer, _ in forward
            if buffer in self._with_rows and not buffer.is_gradient
            if (segment := segment_of(buffer))
        }
        is_saved = dict(forward)
        passes: dict[Segment, list[Event]] = collections.defaultdict(list)
        ends = {
            owner[one]: place
            for place, (one, is_taken) in enumerate(forward)
            if is_taken and one in owner
        }
        outputs = {
            one: Buffer(one.output_bytes, "a segment's output", one.paths[-1]) for one in ends
        }
        events: list[Event] = []
        for place, (buffer, is_taken) in enumerate(forward):
            if (segment := owner.get(buffer)) is None:
                events.append((buffer, is_taken))
                continue
            passes[segment].append((buffer, is_taken))
            if not is_saved[buffer]:
                events.append((buffer, is_taken))
            if ends[segment] == place:
                events.append((outputs[segment], True))
        again = {one: dataclasses.replace(one) for one in owner}
        for buffer, is_taken in backward:
            is_due = is_taken and buffer in self._with_rows
            segment = owner.get(buffer) or (segment_of(buffer) if is_due else None)
            if segment in passes:
                events.append((outputs[segment], False))
                events += [(again[one], taken) for one, taken in passes.pop(segment)]
            events.append((again.get(buffer, buffer), is_taken))
        return events, {*self._with_rows, *again.values(), *outputs.values()}


def _resized(buffers: set[Buffer], factor: float) -> dict[Buffer, Buffer]:
    return {one: dataclasses.replace(one, size=int(one.size * factor)) for one in buffers}


def _with_more_ram(estimate: Estimate, size: int) -> Estimate:
    of_peak, parts = size * (estimate.device == CPU), estimate.breakdown
    return dataclasses.replace(
        estimate,
        peak_bytes=(estimate.peak_bytes or 0) + of_peak,
        host_bytes=(estimate.host_bytes or 0) + size,
        breakdown={**parts, "overhead": parts["overhead"] + of_peak / MIB},
    )


def _enclosing(path: str) -> Iterator[str]:
    """Yields the paths of the layers around a layer, and its own."""
    return itertools.accumulate(filter(None, path.split("/")), "{}/{}".format)


def _fullest(events: Sequence[Event]) -> int:
    return sum(one.size for one in liveness.fullest(events))


def _for_a_moment(size: int) -> list[Event]:
    block = Buffer(size, "")
    return [(block, True), (block, False)] if size else []
