"""What a backend supplies for running a model's step in less memory. `training` does the rest."""

import abc
import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
import numpy as np

from memtune.backends.dataflow import Step
from memtune.backends.programs import Program
from memtune.compat import keras_steps

T = TypeVar("T")
Tensors = list[Any]
Lower = Callable[..., tuple[str, Any]]
"""Takes a function's arguments, and returns its StableHLO for a GPU and zeros like its results."""


class Mode(enum.StrEnum):
    """Which of a model's steps is meant, as in ``train_step`` and ``train_function``."""

    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"


class Steps(abc.ABC):
    """Works on a model whose state is in its variables, as it always is except on JAX.

    Attributes:
        is_eager: Whether a step's Python code runs for every batch.
        copies_state: Whether `updater` makes new weights and optimizer state beside the old.
        splitting_bytes: The RAM that stays taken by the check's kernels and programs, and by the
            gaps that small tensors leave in the heap. It is from `benchmarks/making_it_fit.py`.
        instead_of_running: If set, it makes the functions that `compile` and `updater` return.
    """

    is_eager = False
    copies_state = False
    splitting_bytes: int
    instead_of_running: Callable[[Lower], Callable[..., Any]] | None = None

    # Taking the place of `train_function` and its like. `args` are what Keras calls those with.

    @abc.abstractmethod
    def next_batch(self, args: tuple[Any, ...]) -> Any:
        """Takes the batch out of the arguments."""

    def pass_on(self, function: Callable[..., T], args: tuple[Any, ...], batch: Any) -> T:
        """Calls Keras's own function with the arguments, for that batch."""
        return function([batch])

    def take_over(
        self, model: Any, mode: Mode, args: tuple[Any, ...], run: Callable[[], Any]
    ) -> Any:
        """Returns, in the form that Keras expects, the logs or outputs that `run` returns."""
        return run()

    def call(self, model: Any, mode: Mode, function: Callable[..., Any], batch: Any) -> Any:
        """Returns the logs or outputs of Keras's own function, once they are computed."""
        return function([batch])

    def outputs_on_host(self) -> AbstractContextManager[None]:
        """Keeps `predict` from copying outputs that are on the host back to a GPU."""
        return contextlib.nullcontext()

    def freeing_at_once(self) -> AbstractContextManager[None]:
        """Keeps Keras from holding a step's tensors until the next garbage collection."""
        return contextlib.nullcontext()

    # Planning.

    def why_not(self, model: Any) -> str | None:
        """Says, as a clause, why a model's steps cannot be replaced."""
        if keras.distribution.distribution():
            return "it runs under a distribution"
        return None

    @abc.abstractmethod
    def describe(self, model: Any, mode: Mode, batch: Any) -> tuple[Step, int]:
        """Returns the plain step, with each buffer's layer as a path, and the rows it is for.

        Raises:
            Untraceable: If the step cannot be followed.
        """

    @abc.abstractmethod
    def trace(
        self,
        model: Any,
        function: Callable[[Tensors, Tensors], Tensors],
        batch: Tensors,
        variables: Tensors,
    ) -> Program:
        """Returns how `function(inputs, the variables' values)` computes its results.

        Nothing is computed, and no memory is taken.

        Args:
            batch: The inputs, as `KerasTensor`s.
        """

    def tracing(self, model: Any) -> AbstractContextManager[None]:
        """Covers `trace`. Afterwards the layers hold none of its tensors that would do harm."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def listing_calls(self) -> Iterator[set[object]]:
        """Gives a set that has something new if a block's layers may have done anything new.

        A compiled step can do so only if it is traced again.
        """
        found: set[object] = set()

        def note(call: Callable[..., T], layer: Any, /, *args: Any, **kwargs: Any) -> T:
            found.add(object())
            return call(layer, *args, **kwargs)

        with keras_steps.around_layers(note):
            yield found

    def run_once(self, model: Any, mode: Mode, step: Callable[..., Any], batch: Any) -> Any:
        """Returns the logs or outputs of a `train_step` or its like, which is not kept."""
        return step(batch)

    def recording_gradients(
        self, optimizer: Any, record: Callable[[Tensors], None]
    ) -> AbstractContextManager[None]:
        """Has an optimizer pass gradients to `record`, and change nothing."""
        return keras_steps.replacing_updates(
            optimizer, "apply", lambda grads, *_, **__: record(list(grads))
        )

    def own_state(self, model: Any) -> Tensors:
        """Returns what a model keeps outside Keras's variables."""
        return []

    def saving_own_state(self, model: Any) -> Callable[[], None]:
        """Returns a function that puts that back as it is now."""
        return lambda: None

    # Building a step.

    def compile(self, model: Any, function: Callable[..., T]) -> Callable[..., T]:
        """Returns a function that reads the model's variables, made to run as its steps do."""
        return function

    @abc.abstractmethod
    def gradients(
        self,
        function: Callable[[Tensors, Tensors], tuple[Any, T]],
        weights: Tensors,
        inputs: Tensors,
    ) -> tuple[Tensors, Tensors, T]:
        """Differentiates `function(the weights' values, inputs)`, which returns a scalar and more.

        Returns:
            The gradients of the weights and of the inputs, `None` if there is none, and the rest.
        """

    def after_gradients(self, outputs: Any) -> Any:
        """Returns a model's outputs as the metrics of Keras's own training step get them."""
        return outputs

    def without_gradients(self) -> AbstractContextManager[object]:
        """Keeps a forward pass from saving its activations."""
        return contextlib.nullcontext()

    def add(self, first: Any, second: Any) -> Any:
        """Adds two gradients. The first may be overwritten."""
        return first + second

    @abc.abstractmethod
    def updater(self, model: Any, weights: Tensors) -> Callable[[Tensors], None]:
        """Returns a function that has the model's optimizer apply those weights' gradients."""

    @abc.abstractmethod
    def recompute(
        self, model: Any, function: Callable[[Tensors], tuple[Tensors, Tensors]], inputs: Tensors
    ) -> tuple[Tensors, Tensors]:
        """Calls a function without saving its activations, and again in the backward pass.

        Args:
            function: Returns the outputs that have gradients, and those that have none.
        """

    def read(self, value: Any) -> Any:
        """Returns a variable's value as a tensor, through which gradients reach the variable."""
        return value

    def copy(self, value: Any) -> Any:
        """Returns a variable's value as a tensor that a later assignment does not change."""
        return value

    def random_state(self) -> Any:
        """Returns the state of the backend's own generator, if Keras's layers draw from one."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Sets it."""
        return

    def is_dense(self, value: Any) -> bool:
        """Tells an ordinary tensor from a ragged or sparse one, and from anything else."""
        return bool(keras.ops.is_tensor(value))

    def to_parts(self, tensor: Any) -> dict[str, Any]:
        """Returns a tensor and those that Keras has attached to it, by name."""
        mask = keras_steps.mask_of(tensor)
        return {"value": tensor} if mask is None else {"value": tensor, "mask": mask}

    def from_parts(self, parts: dict[str, Any]) -> Any:
        """Does the reverse of `to_parts`."""
        keras_steps.set_mask(parts["value"], parts.get("mask"))
        return parts["value"]

    def to_host(self, tensor: Any) -> Any:
        """Returns an output of `predict_step` in host memory, in a form that `predict` takes."""
        return keras.ops.convert_to_numpy(tensor)

    def join_on_host(self, tensors: Sequence[Any]) -> Any:
        """Joins some results of `to_host` along their first axis."""
        return np.concatenate(tensors)


def rows_of(batch: Any) -> int:
    """Returns the size of a batch."""
    return int(next(one for one in keras.tree.flatten(batch) if one is not None).shape[0])


def map_tensors(function: Callable[..., Any], *structures: Any) -> Any:
    """Works as `keras.tree.map_structure` does, but leaves `None` as it is."""
    return keras.tree.map_structure(
        lambda first, *others: None if first is None else function(first, *others), *structures
    )


def is_float(tensor: Any) -> bool:
    """Tells whether a tensor can have a gradient."""
    return bool(keras.backend.is_float_dtype(tensor.dtype))


def as_symbolic(batch: Any, rows: int | None = None) -> Any:
    """Returns `KerasTensor`s like a batch's, or `None` unless all are dense and of known shape.

    Args:
        rows: Their number, if it is not the batch's.
    """

    def like(tensor: Any) -> Any:
        if tensor is None:
            return None
        if is_sparse(tensor) or None in tuple(tensor.shape):
            raise ValueError
        shape = (rows, *tensor.shape[1:]) if rows else tuple(tensor.shape)
        return keras.KerasTensor(shape, keras.backend.standardize_dtype(tensor.dtype))

    try:
        return keras.tree.map_structure(like, batch)
    except (AttributeError, TypeError, ValueError):
        return None


def is_sparse(tensor: Any) -> bool:
    """Goes by what TensorFlow's, JAX's and PyTorch's sparse tensors have."""
    has_indices = hasattr(tensor, "dense_shape") or hasattr(tensor, "nse")
    return has_indices or getattr(tensor, "is_sparse", False) is True
