"""Acting on the user's own calls of `Model.fit`. Each patch is of a public method of Keras."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import keras

from memtune.core.patching import patched

_BETWEEN_BATCHES = (
    "on_train_begin",
    "on_train_batch_end",
    "on_test_batch_end",
    "on_predict_batch_end",
)


@dataclass
class Call:
    """A call of a model's `fit`, `evaluate` or `predict`, whose arguments a listener may change.

    Attributes:
        name: That of the method.
        is_keras_own: False if a subclass's method comes first, whose parameters may differ.
        result: What it has returned, once it has.
    """

    name: str
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_keras_own: bool = True
    result: Any = None

    @functools.cached_property
    def names(self) -> list[str]:
        """The parameters of Keras's own method, in order."""
        return list(inspect.signature(getattr(keras.Model, self.name)).parameters)[1:]

    @property
    def given(self) -> dict[str, Any]:
        """The arguments by name."""
        return dict(zip(self.names, self.args, strict=False)) | self.kwargs

    def set(self, **values: Any) -> None:
        """Changes or adds some arguments."""
        self.args = (
            tuple(values.pop(name, one) for name, one in zip(self.names, self.args, strict=False))
            + self.args[len(self.names) :]
        )
        self.kwargs = self.kwargs | values


Listener = Callable[[Call], AbstractContextManager[object]]
"""Returns the context in which a call is to be made."""

_listeners: dict[str, list[Listener]] = {"fit": [], "evaluate": [], "predict": []}


@contextlib.contextmanager
def listening(listener: Listener, name: str = "fit") -> Iterator[None]:
    """Within the block, a listener hears of each call of a method, before the earlier ones do.

    The method is replaced once, however many listen.
    """
    listeners, method = _listeners[name], getattr(keras.Model, name)

    @functools.wraps(method)
    def intercept(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(name, model, args, kwargs)
        with contextlib.ExitStack() as stack:
            for one in listeners[::-1]:
                stack.enter_context(one(call))
            call.result = method(model, *call.args, **call.kwargs)
        return call.result

    with contextlib.nullcontext() if listeners else patched(keras.Model, name, intercept):
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)


def _before(owner: object, name: str, act: Callable[..., None]) -> AbstractContextManager[None]:
    method = getattr(owner, name)

    def act_and_call(*args: Any, **kwargs: Any) -> Any:
        act(*args)
        return method(*args, **kwargs)

    return patched(owner, name, act_and_call)


def before_test_step(
    model: keras.Model, act: Callable[[Any], None]
) -> AbstractContextManager[None]:
    """Calls `act` with the batch, whenever Keras traces or runs a model's `test_step`."""
    return _before(model, "test_step", lambda *args: act(args[-1]))


def before_weight_update(act: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls `act` whenever any optimizer is about to apply gradients."""
    return _before(keras.Optimizer, "apply", lambda *_: act())


@contextlib.contextmanager
def between_batches(act: Callable[[], None]) -> Iterator[None]:
    """Calls `act` in every `fit`, `evaluate` and `predict`, whoever chose their callbacks."""
    with contextlib.ExitStack() as stack:
        for name in _BETWEEN_BATCHES:
            stack.enter_context(_before(keras.callbacks.CallbackList, name, lambda *_: act()))
        yield


@contextlib.contextmanager
def around_steps(
    begin: Callable[[Any, str, int], None], end: Callable[[Any, str, int], None]
) -> Iterator[None]:
    """Calls each with the `CallbackList`, "train", "test" or "predict", and the step's number."""

    def notify(act: Callable[[Any, str, int], None], mode: str, hook: str) -> Any:
        method = getattr(keras.callbacks.CallbackList, hook)

        def act_and_call(callbacks: Any, batch: int, logs: Any = None) -> None:
            act(callbacks, mode, batch)
            method(callbacks, batch, logs)

        return patched(keras.callbacks.CallbackList, hook, act_and_call)

    with contextlib.ExitStack() as stack:
        for mode in ("train", "test", "predict"):
            stack.enter_context(notify(begin, mode, f"on_{mode}_batch_begin"))
            stack.enter_context(notify(end, mode, f"on_{mode}_batch_end"))
        yield


@contextlib.contextmanager
def around_predict_callbacks(
    on_begin: Callable[[int | None], None], logs_for: Callable[[Any], Any]
) -> Iterator[None]:
    """Tells `on_begin` the number of batches, and gives callbacks `logs_for` each batch's logs."""
    kind = keras.callbacks.CallbackList
    end = kind.on_predict_batch_end

    def begin(callbacks: Any, *_: Any) -> None:
        on_begin((getattr(callbacks, "params", None) or {}).get("steps"))

    def end_batch(callbacks: Any, batch: int, logs: Any = None) -> None:
        end(callbacks, batch, logs_for(logs))

    with _before(kind, "on_predict_begin", begin), patched(kind, "on_predict_batch_end", end_batch):
        yield


def after_epoch(
    act: Callable[[Any, int, Any], None], then: Callable[[Any, bool], None]
) -> AbstractContextManager[None]:
    """Calls `act(model, epoch, logs)` after every epoch's callbacks, even if one of them raises.

    If none does, it also calls `then(model, is_last)`, which tells whether `fit` is about to end.
    """
    on_epoch_end = keras.callbacks.CallbackList.on_epoch_end

    def end_and_act(callbacks: Any, epoch: int, logs: Any = None) -> None:
        shared: list[Any] = []  # Keras gives its callbacks a copy, which they may add to.
        first = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: shared.append(logs))
        try:
            with patched(callbacks, "callbacks", [first, *callbacks.callbacks]):
                on_epoch_end(callbacks, epoch, logs)
        finally:
            for seen in shared:
                act(callbacks.model, epoch, seen)
        planned = (getattr(callbacks, "params", None) or {}).get("epochs")
        is_ending = getattr(callbacks.model, "stop_training", False)
        then(callbacks.model, bool(is_ending) or epoch + 1 == planned)

    return patched(keras.callbacks.CallbackList, "on_epoch_end", end_and_act)
