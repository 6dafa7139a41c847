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
from memtune.backends.deferral import build_for
from memtune.backends.keras_weights import outer_layers
from memtune.backends.torch import dry_run
from memtune.backends.torch.recorder import Recorder
from memtune.backends.torch.weights import Parameters, torch_dtype
from memtune.compat import torch_hooks
from memtune.core.patching import patched


class StepTracer(Parameters):
    """See `Tracer`."""

    def trace(self, model: keras.Model, batch: Any, training: bool) -> Step:
        _check_traceable(model)
        build_for(model, batch, training)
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
        make = model.make_train_function

        def make_and_pause(*args: Any, **kwargs: Any) -> None:
            make(*args, **kwargs)
            hooks.enter_context(patched(model, "train_function", first_call))

        def first_call(batches: list[Any]) -> Any:
            hooks.close()
            on_step(lambda: self._describe(model, "train_step", batches[0]))
            self.allocate()
            return model.train_function(batches)

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(patched(model, "make_train_function", make_and_pause))
            yield

    def _describe(self, model: keras.Model, step: str, batch: Any) -> Step:
        training = step == "train_step"
        fake_mode = torch_hooks.fake_mode()
        recorder = Recorder(fake_mode)
        with (
            dry_run.left_as_found(model) if self.need_values else contextlib.nullcontext(),
            warnings.catch_warnings(action="ignore"),  # The real step will warn.
            patched(self, "fakes", {}),
            _collecting_nothing(),
            fake_mode,
        ):
            data = keras.tree.map_structure(_without_storage, batch)
            for variable in self.waiting():
                variable.hollow()
            self._run(model, step, data, recorder)
        tensors = [one for one in keras.tree.flatten(data) if isinstance(one, torch.Tensor)]
        batch_bytes = sum(one.nbytes for one in tensors)
        operations = recorder.operations
        return Step(operations, len(operations), batch_bytes, training, Runtime.TORCH)

    def _run(self, model: keras.Model, step: str, data: Any, recorder: Recorder) -> None:
        training = step == "train_step"
        weights = [one._value for one in model.trainable_weights] if training else []

        def zero_grad(set_to_none: bool = True) -> None:
            for weight in weights:
                weight.grad = None

        def as_array(tensor: Any, force: bool = False) -> Any:
            return np.full(tensor.shape, recorder.guess(tensor))

        with (
            torch_hooks.without_generators(),
            patched(torch.Tensor, "numpy", as_array),
            patched(model, "zero_grad", zero_grad),
            # Metrics take little, and some have shapes that depend on the data.
            patched(model, "compute_metrics", lambda *args, **kwargs: {}),
            _naming_layers(model, recorder),
            recorder,
            torch.set_grad_enabled(training),
        ):
            with patched(recorder, "is_sure", False):  # These are there from the second step on.
                for weight in weights:
                    weight.grad = torch.zeros_like(weight)
            # Where a kernel refuses, Keras falls back on another that a real step would not use.
            with dry_run.watching_calls(self.need_values, recorder.doubt):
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
    dtype = tensor.dtype if isinstance(tensor, torch.Tensor) else torch_dtype(tensor.dtype)
    return torch.empty(tuple(tensor.shape), dtype=dtype, device=torch_hooks.default_device())


@contextlib.contextmanager
def _collecting_nothing() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _naming_layers(model: Any, recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    call = keras.Layer.__call__
    names = {id(layer): layer.name for layer in outer_layers(model)}

    def call_by_name(layer: Any, *args: Any, **kwargs: Any) -> Any:
        with patched(recorder, "layer", names.get(id(layer), recorder.layer)):
            outputs = call(layer, *args, **kwargs)
            recorder.claim_gradients(outputs)
            return outputs

    return patched(keras.Layer, "__call__", call_by_name)
