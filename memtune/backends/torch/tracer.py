"""Running a model's step on tensors that have no storage."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from memtune.backends.dataflow import Runtime, Step, Untraceable
from memtune.backends.torch import dry_run
from memtune.backends.torch.recorder import Recorder
from memtune.backends.torch.weights import TorchWeights
from memtune.compat import keras_steps, keras_tracing
from memtune.compat.torch import runtime, tracing
from memtune.core.patching import patched


class StepTracer(TorchWeights):
    """See `Tracer`."""

    def trace(self, model: keras.Model, batch: Any, training: bool) -> Step:
        _check_traceable(model)
        keras_tracing.build_for(model, batch, training)
        return self._describe(model, "train_step" if training else "predict_step", batch)

    def trace_validation(self, model: keras.Model, batch: Any) -> Step:
        return self._describe(model, "test_step", batch)

    @contextlib.contextmanager
    def watching(
        self,
        model: keras.Model,
        rows: int | None,
        on_step: Callable[[Callable[[], Step]], None],
    ) -> Iterator[None]:
        _check_traceable(model)

        def pause(batch: Any) -> None:
            on_step(lambda: self._describe(model, "train_step", batch))
            self.allocate()

        with tracing.before_first_step(model, pause):
            yield

    def _describe(self, model: keras.Model, step: str, batch: Any) -> Step:
        training = step == "train_step"
        fake_mode = tracing.fake_mode()
        recorder = Recorder(fake_mode)
        with (
            dry_run.left_as_found(model) if self.need_values else contextlib.nullcontext(),
            warnings.catch_warnings(action="ignore"),  # The real step will warn.
            patched(self, "fakes", {}),
            _without_garbage_collection(),
            fake_mode,
        ):
            data = keras.tree.map_structure(_without_storage, batch)
            for variable in self.waiting():
                variable.placeholder()
            try:
                self._run(model, step, data, recorder)
            finally:  # If other code has kept a tensor, its use is then an error.
                fake_mode.allow_non_fake_inputs = False
        tensors = [one for one in keras.tree.flatten(data) if isinstance(one, torch.Tensor)]
        batch_bytes = sum(one.nbytes for one in tensors)
        operations = recorder.operations
        return Step(operations, len(operations), batch_bytes, training, Runtime.TORCH)

    def _run(self, model: keras.Model, step: str, data: Any, recorder: Recorder) -> None:
        training = step == "train_step"
        weights = list(map(tracing.parameter_of, model.trainable_weights)) if training else []

        libraries_only = self.need_values and not self.enters_other_code

        def as_array(tensor: Any) -> Any:
            return np.full(tensor.shape, recorder.guess(tensor))

        with (
            tracing.without_values(model, weights, as_array),
            _naming_layers(self._labels(model), recorder),
            recorder,
            torch.set_grad_enabled(training),
        ):
            with patched(recorder, "is_sure", False):  # These are there from the second step on.
                for weight in weights:
                    weight.grad = torch.zeros_like(weight)
            # Where a kernel refuses, Keras falls back on another that a real step would not use.
            with dry_run.watching_calls(libraries_only, recorder.doubt):
                getattr(model, step)(data)
        with patched(recorder, "is_sure", False):  # A real run collects at other times.
            gc.collect(0)
        recorder.finish()


def _check_traceable(model: keras.Model) -> None:
    if model.compiled and model.jit_compile:
        raise Untraceable("torch.compile rewrites its step")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise Untraceable("it runs in a process group")


def _without_storage(tensor: Any) -> Any:
    if not isinstance(tensor, keras.KerasTensor | torch.Tensor):
        return tensor
    dtype = tensor.dtype if isinstance(tensor, torch.Tensor) else tracing.torch_dtype(tensor.dtype)
    return torch.empty(tuple(tensor.shape), dtype=dtype, device=runtime.default_device())


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _naming_layers(
    names: dict[int, str], recorder: Recorder
) -> contextlib.AbstractContextManager[object]:
    def call_by_name(call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with patched(recorder, "layer", names.get(id(layer), recorder.layer)):
            outputs = call(layer, *args, **kwargs)
            recorder.claim_gradients(outputs)
            return outputs

    return keras_steps.around_layers(call_by_name)
