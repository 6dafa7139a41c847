"""Keras's process-wide settings, which a trial takes over from its caller."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import keras

from memtune.compat import versions

# Those that `keras.config` reads with `name()` and writes with `set_name()`.
_CONFIG = ("floatx", "epsilon", "image_data_format", "max_epochs", "max_steps_per_epoch")

# `clear_session` forgets the next two groups along with the models.
_SWITCHES = ("flash_attention", "interactive_logging", "traceback_filtering")
# Losing the first makes keras-tuner train a mixed-precision search in float32. It has a public
# getter, but that makes a policy if none is set, and a later `set_floatx` then has no effect.
_PRIVATE = ("dtype_policy", "custom_objects_scope_dict", "safe_mode_saving")

_NAME_COUNTS = "object_name_uids"


@dataclass(frozen=True)
class KerasState:
    """The settings of one process, at one moment."""

    config: dict[str, Any]
    switches: dict[str, bool]
    private: dict[str, Any]
    registered: dict[str, Any]
    name_counts: Any

    @classmethod
    def capture(cls) -> Self:
        """Reads this process's settings."""
        _check_policy_key()
        return cls(
            config={name: getattr(keras.config, name)() for name in _CONFIG},
            switches={
                name: getattr(keras.config, f"is_{name}_enabled")() is not False
                for name in _SWITCHES
            },
            private={name: _read(name) for name in _PRIVATE},
            registered=dict(keras.saving.get_custom_objects()),
            name_counts=_read(_NAME_COUNTS),
        )

    def take_over(self) -> None:
        """Applies them in a fresh process, where new layers must not reuse the caller's names."""
        self.apply()
        _write(_NAME_COUNTS, self.name_counts)

    def apply(self) -> None:
        """Makes them this process's settings."""
        for name, value in self.config.items():
            getattr(keras.config, f"set_{name}")(value)
        for name, is_on in self.switches.items():
            getattr(keras.config, f"enable_{name}" if is_on else f"disable_{name}")()
        for name, value in self.private.items():
            _write(name, value)
        keras.saving.get_custom_objects().update(self.registered)
        for name, value in self.registered.items():
            if ">" in name:  # It was registered with the decorator, and is saved under this name.
                with contextlib.suppress(ValueError):  # It is a class that cannot be saved.
                    keras.saving.register_keras_serializable(*name.split(">", 1))(value)


@versions.needed_to(versions.RUNNING)
def _check_policy_key() -> None:
    before = _read("dtype_policy")
    is_found = keras.config.dtype_policy() is _read("dtype_policy")
    _write("dtype_policy", before)
    if not is_found:
        raise AttributeError("Keras no longer keeps its dtype policy under dtype_policy")


def _read(name: str) -> Any:
    from keras.src.backend.common import global_state

    return global_state.get_global_attribute(name)


def _write(name: str, value: object) -> None:
    from keras.src.backend.common import global_state

    global_state.set_global_attribute(name, value)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Puts the settings back afterwards, whatever the block cleared or changed."""
    state = KerasState.capture()
    try:
        yield
    finally:
        state.apply()


@contextlib.contextmanager
def numbering_layers_from(counts: dict[str, int]) -> Iterator[None]:
    """Has Keras name new layers as if it had made so many of each kind."""
    before = _read(_NAME_COUNTS)
    _write(_NAME_COUNTS, counts)
    try:
        yield
    finally:
        _write(_NAME_COUNTS, before)


_clear_session = keras.backend.clear_session


def clear_session() -> None:
    """Forgets the models and collects garbage, as Keras's own does, but keeps the settings."""
    with preserved():
        _clear_session()
