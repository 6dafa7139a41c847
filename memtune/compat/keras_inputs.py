"""How Keras takes the arguments of `fit`: its data, and its list of callbacks."""

import inspect
import traceback
from typing import Any

import keras

from memtune.compat import versions
from memtune.errors import ArgumentError


@versions.needed_to(versions.ESTIMATING)
def first_batch(x: Any, y: Any) -> Any:
    """Returns the first batch that `fit` would make of some data, as NumPy arrays.

    Raises:
        ArgumentError: If `fit` does not take such data.
    """
    from keras.src.trainers import data_adapters

    try:
        adapter = data_adapters.get_data_adapter(x, y, batch_size=None, shuffle=False)
    except ValueError as error:
        raise ArgumentError(
            f"x and y take what fit takes: arrays, or as x alone a dataset of batches; got "
            f"{type(x).__name__} and {type(y).__name__}."
        ) from error
    return next(iter(adapter.get_numpy_iterator()))


@versions.needed_to(versions.RUNNING)
def move_to_front(kind: type) -> None:
    """Puts the callbacks of one kind first, in the `CallbackList` that is calling one of them.

    Keras does not tell a callback which list it is in, so the list is looked up on the call stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        # Reading the locals of any other frame could keep the user's arrays alive.
        if frame.f_globals.get("__name__") == keras.callbacks.CallbackList.__module__:
            caller = frame.f_locals["self"]
            # A new list, since Keras is looping over the old one.
            caller.callbacks = sorted(caller.callbacks, key=lambda one: not isinstance(one, kind))
            return
