"""Keras's process-wide settings, which a trial takes over from its caller."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import keras
from keras.src.backend.common import global_state
from keras.src.saving import object_registration

# Those that `keras.config` reads with `name()` and writes with `set_name()`. Older Keras has fewer.
_CONFIG = ("floatx", "epsilon", "image_data_format", "max_epochs", "max_steps_per_epoch")

# Those that `clear_session` forgets along with the models. Losing the first makes keras-tuner
# train a mixed-precision search in float32.
_SESSION = (
    "dtype_policy",
    "custom_objects_scope_dict",
    "flash_attention",
    "interactive_logging",
    "safe_mode_saving",
    "traceback_filtering",
)


@dataclass(frozen=True)
class KerasState:
    """The settings of one process, at one moment."""

    config: dict[str, Any]
    session: dict[str, Any]
    registered: dict[str, Any]
    names_used: Any

    @classmethod
    def capture(cls) -> Self:
        """Reads this process's settings."""
        names = [name for name in _CONFIG if hasattr(keras.config, name)]
        return cls(
            config={name: getattr(keras.config, name)() for name in names},
            session={name: global_state.get_global_attribute(name) for name in _SESSION},
            registered=dict(keras.saving.get_custom_objects()),
            names_used=global_state.get_global_attribute("object_name_uids"),
        )

    def take_over(self) -> None:
        """Goes on from them in a fresh process, where new layers must not reuse old names."""
        self.apply()
        global_state.set_global_attribute("object_name_uids", self.names_used)

    def apply(self) -> None:
        """Makes them this process's settings."""
        for name, value in self.config.items():
            getattr(keras.config, f"set_{name}")(value)
        for name, value in self.session.items():
            global_state.set_global_attribute(name, value)
        keras.saving.get_custom_objects().update(self.registered)
        for name, value in self.registered.items():
            if ">" in name:  # Only `register_keras_serializable` gives an object a name to save by.
                object_registration.GLOBAL_CUSTOM_NAMES[value] = name


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Puts the settings back afterwards, whatever the block cleared or changed."""
    state = KerasState.capture()
    try:
        yield
    finally:
        state.apply()


_clear_session = keras.backend.clear_session


def clear_session() -> None:
    """Forgets the models and collects garbage, as Keras's own does, but keeps the settings."""
    with preserved():
        _clear_session()
