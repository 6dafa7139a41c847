"""All that memtune uses of JAX's private interfaces."""

from typing import Any

from jax._src import xla_bridge

from memtune.core.importing import Around


def has_started() -> bool:
    """Tells whether JAX has made its clients, which is when it reads its limits."""
    return bool(xla_bridge.backends_are_initialized())


def around_start(around: Around) -> None:
    """Has JAX make its clients inside `around()`."""
    start = xla_bridge.backends

    def start_inside() -> Any:
        xla_bridge.backends = start
        with around():
            return start()

    xla_bridge.backends = start_inside
