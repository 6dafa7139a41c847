"""All that memtune uses of JAX's private interfaces."""

from collections.abc import Callable
from typing import Any

from jax._src import xla_bridge


def has_started() -> bool:
    """Tells whether JAX has made its clients, which is when it reads its limits."""
    return bool(xla_bridge.backends_are_initialized())


def before_start(act: Callable[[], None]) -> None:
    """Calls `act` just before JAX makes its clients."""
    start = xla_bridge.backends

    def act_and_start() -> Any:
        if not has_started() and xla_bridge.backends is act_and_start:
            xla_bridge.backends = start
            act()
        return start()

    xla_bridge.backends = act_and_start
