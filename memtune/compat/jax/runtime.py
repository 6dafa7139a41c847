"""JAX's start. Importing this does not import Keras."""

from typing import Any

import jax

from memtune.compat.features import Feature
from memtune.core.importing import Around

STATE = Feature(
    "ask JAX whether it has started",
    ("jax._src.xla_bridge:backends_are_initialized",),
    "memtune finds that out by trying to change one of JAX's settings.",
)

LATE_LIMITS = Feature(
    "wait for JAX to start before memtune run sets its limits",
    ("jax._src.xla_bridge:backends",),
    "They are set as it is imported, so a script must choose its GPUs before that.",
)

AUTOTUNING = Feature(
    "leave the scratch memory of JAX's autotuning out of a GPU peak",
    ("jax._src.dispatch:BACKEND_COMPILE_EVENT",),
    "GPU peaks may be several times what a model needs.",
)


def compiling_event() -> str | None:
    """Returns the name under which `jax.monitoring` reports a compilation."""
    if not AUTOTUNING.is_available():
        return None
    from jax._src import dispatch

    return str(dispatch.BACKEND_COMPILE_EVENT)


def has_started() -> bool:
    """Tells whether JAX has made its clients, which is when it reads its limits."""
    if STATE.is_available():
        from jax._src import xla_bridge

        return bool(xla_bridge.backends_are_initialized())
    devices = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", devices + 2)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", devices)
    return False


def around_start(around: Around) -> None:
    """Has JAX make its clients inside `around()`. The patch removes itself then."""
    from jax._src import xla_bridge

    start = xla_bridge.backends

    def start_inside() -> Any:
        xla_bridge.backends = start
        with around():
            return start()

    xla_bridge.backends = start_inside
