"""JAX's start. Importing this does not import Keras."""

from typing import Any

from jax._src import dispatch, xla_bridge

from memtune.compat import versions
from memtune.core.importing import Around


@versions.needed_to(versions.RUNNING)
def compiling_event() -> str:
    """Returns the name under which `jax.monitoring` reports a compilation."""
    return str(dispatch.BACKEND_COMPILE_EVENT)


@versions.needed_to(versions.RUNNING)
def has_started() -> bool:
    """Tells whether JAX has made its clients, which is when it reads its limits."""
    return bool(xla_bridge.backends_are_initialized())


@versions.needed_to(versions.RUNNING)
def around_start(around: Around) -> None:
    """Has JAX make its clients inside `around()`. The patch removes itself then."""
    start = xla_bridge.backends

    def start_inside() -> Any:
        xla_bridge.backends = start
        with around():
            return start()

    xla_bridge.backends = start_inside
