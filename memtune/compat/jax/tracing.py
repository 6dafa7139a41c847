"""What estimating memory needs of Keras on JAX: variables without values, and a pause in `fit`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from memtune.compat import keras_tracing
from memtune.core.patching import patched


class DeferredVariable(keras_tracing.Deferred):
    """A variable that reads as zeros, which take no memory while JAX traces."""

    def placeholder(self) -> Any:
        return jax.numpy.zeros(self.shape, self._dtype)

    def store(self, make: Callable[[], Any] | None) -> None:
        with jax.core.eval_context():  # What needs the value may be in the middle of a trace.
            self.__dict__["_value"] = self._convert_to_tensor((make or self.placeholder)())


@contextlib.contextmanager
def before_first_step(model: Any, step: Any, notify: Callable[[Any], None]) -> Iterator[None]:
    """Has `fit` call `notify(batch)` before it reads the model's variables for its first step.

    Args:
        step: The model's `train_step`. JAX keeps traces and programs by function, so Keras is
            given this very object, and compiles nothing that `notify` has compiled.
    """
    get_state = model._get_jax_state

    def get_state_later(**which: bool) -> Any:
        """Keras reads every variable before it draws the first batch, so this puts that off."""
        if not which.get("optimizer_variables"):
            return get_state(**which)
        patches.enter_context(patched(model, "train_function", first_call))
        return which

    def first_call(which: dict[str, bool], iterator: Iterator[Any]) -> Any:
        patches.close()
        batch = next(iterator)
        notify(batch)
        return model.train_function(get_state(**which), itertools.chain([batch], iterator))

    with contextlib.ExitStack() as patches:
        patches.enter_context(patched(model, "train_step", step))
        patches.enter_context(patched(model, "_get_jax_state", get_state_later))
        yield
