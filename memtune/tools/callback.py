"""Memory in the logs of each epoch."""

import os
import warnings
import weakref
from typing import Any

import keras

from memtune import backends
from memtune.compat import keras_inputs
from memtune.core.units import MIB, to_mib
from memtune.meters import growth
from memtune.meters.host import HostMeter
from memtune.tools.tracking import Usage


class MemoryCallback(keras.callbacks.Callback):
    """Adds memory to each epoch's logs, and warns if it grows steadily from epoch to epoch.

    `peak_ram_mb` and `peak_gpu_mb` are the epoch's peaks, validation included, and `ram_mb` and
    `gpu_mb` what is held at its end. Host memory counts from the start of training. A figure that
    is unknown is left out without a GPU, and NaN with one.

    Example:
        ```python
        history = model.fit(x, y, epochs=5, callbacks=[memtune.MemoryCallback()])
        history.history["peak_ram_mb"]
        ```
    """

    def __init__(self) -> None:
        super().__init__()
        self._forget()

    def _forget(self) -> None:
        self._meter: HostMeter | None = None
        self._epoch: tuple[Usage, int, weakref.finalize[[], MemoryCallback]] | None = None
        self._levels: dict[str, list[float]] = {"ram_mb": [], "gpu_mb": []}

    def __reduce__(self) -> tuple[Any, ...]:
        """keras-tuner copies callbacks. What this one holds belongs to a single `fit`."""
        unused = vars(MemoryCallback())
        return object.__new__, (type(self),), vars(self) | unused

    def set_model(self, model: keras.Model) -> None:
        """Keras calls callbacks in the user's order, and a logger must come after what it logs."""
        super().set_model(model)
        keras_inputs.move_to_front(MemoryCallback)

    def on_train_begin(self, logs: Any = None) -> None:
        keras_inputs.move_to_front(MemoryCallback)  # A list that has no model sets none.
        self.on_train_end()
        self._meter = HostMeter(os.getpid())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._meter = self._meter or HostMeter(os.getpid())
        usage, before = Usage(), self._meter.sample(is_thorough=False) or 0
        # If `fit` raises, nothing says that the epoch is over.
        self._epoch = usage, before, weakref.finalize(self, usage.close)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._meter is None or self._epoch is None or logs is None:
            return
        usage, before, close = self._epoch
        close()
        held = (self._meter.sample() or 0) / MIB
        logs.update(ram_mb=held, peak_ram_mb=max(held, before / MIB + usage.peak_ram_mb))
        if uses := backends.current().gpu_use():
            peak = usage.peak_gpu_mb
            logs["gpu_mb"] = to_mib(max(use.current for use in uses))
            logs["peak_gpu_mb"] = float("nan") if peak is None else peak
        for name in list(self._levels.keys() & logs.keys()):
            self._watch_growth(name, logs[name])

    def on_train_end(self, logs: Any = None) -> None:
        if self._epoch:
            self._epoch[-1]()
        self._forget()

    def _watch_growth(self, name: str, level: float) -> None:
        self._levels[name].append(level * MIB)
        if found := growth.find(self._levels[name]):
            del self._levels[name]
            warnings.warn(f"{name} {found}. {growth.ADVICE}", stacklevel=2)
