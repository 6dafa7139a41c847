"""Running Keras code so that its assignments to variables become values."""

from collections.abc import Callable, Iterable
from typing import Any

import keras

from memtune.compat import keras_steps


class RecordingScope(keras.StatelessScope):
    """A `StatelessScope` that knows which variables were assigned to, and may be nested.

    Args:
        values: Pairs of a variable and the value that it has inside. Any other variable has the
            value that it has outside.
        on_read: Is told of each variable that Keras reads.

    Attributes:
        assigned: The variables that the block has assigned to, by `id`.
    """

    def __init__(
        self,
        values: Iterable[tuple[Any, Any]] = (),
        on_read: Callable[[Any], None] = lambda variable: None,
    ) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.assigned: dict[int, Any] = {}
        self._values = {id(variable): value for variable, value in values}
        self._outer, self._on_read = keras_steps.open_scope(), on_read

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, self._values[id(variable)] = update
        self.assigned[id(variable)] = variable

    def get_current_value(self, variable: Any) -> Any:
        self._on_read(variable)
        return self.value_of(variable)

    def value_of(self, variable: Any) -> Any:
        """Returns a variable's value, and tells no one."""
        value = self._values.get(id(variable))
        return current_value(variable, self._outer) if value is None else value


def current_value(variable: Any, scope: Any) -> Any:
    """Returns a variable's value inside a scope, or with none its own. It is never cast."""
    if isinstance(scope, RecordingScope):
        return scope.value_of(variable)
    value = None if scope is None else scope.get_current_value(variable)
    return keras_steps.stored_value(variable) if value is None else value
