"""What memtune needs from a back end."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from memtune.backends.dataflow import Step
from memtune.backends.keras_weights import Weight
from memtune.meters.nvml import Card

T = TypeVar("T")

Reduction = tuple[Any, ...]
"""How to build an object again, in the form of `object.__reduce__`."""


@dataclass(frozen=True)
class Gpus:
    """The cards that a run may use, and how much of each.

    Attributes:
        indices: Each card's place among those that ``CUDA_VISIBLE_DEVICES`` leaves visible.
        limit_bytes: The allocator's cap on each card; empty for no cap.
        reserve: Whether the cap is taken whole at the start, rather than as needed.
    """

    cards: tuple[Card, ...] = ()
    indices: tuple[int, ...] = ()
    limit_bytes: tuple[int, ...] = ()
    reserve: bool = False


class Handle(Protocol):
    """An object that stays in the caller, as a trial sees it."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls one of the object's methods in the caller's process."""


class Carrier(Protocol):
    """What a back end may use to get its objects to a trial."""

    def once(self, source: object, make: Callable[[], T], version: object = None) -> T:
        """Returns `make()`, worked out once for as long as trials need that version of `source`."""

    def fill_later(self, empty: object, attributes: dict[str, Any]) -> None:
        """Sends a Keras object's attributes after everything that refers to the object."""

    def leave_behind(self, server: object) -> Handle:
        """Keeps `server` in the caller, and returns a handle on it that can travel."""


class Tracer(abc.ABC):
    """Builds models and traces their steps before their weights take any memory."""

    @abc.abstractmethod
    def deferring(self) -> AbstractContextManager[None]:
        """Makes the large variables that Keras creates take their memory only on first use."""

    @abc.abstractmethod
    def alive(self) -> list[Weight]:
        """Returns the variables that it has seen created on the model's device, and that exist."""

    @abc.abstractmethod
    def allocate(self) -> None:
        """Gives every deferred variable its memory."""

    @abc.abstractmethod
    def trace(self, model: Any, batch: Any, training: bool) -> Step:
        """Traces a model's step on a batch of `KerasTensor`s, and runs nothing.

        Raises:
            Untraceable: If the step has no graph to follow.
        """

    @abc.abstractmethod
    def watching(
        self, model: Any, rows: int | None, on_step: Callable[[Callable[[], Step]], None]
    ) -> AbstractContextManager[None]:
        """Pauses the `fit` inside the block between tracing its first step and running it.

        Args:
            rows: The size of the first batch, if known.
            on_step: Called in the pause, with a function that describes the step.

        Raises:
            Untraceable: If the step has no graph to follow.
        """


class Backend(abc.ABC):
    """One of Keras's back ends. Instances hold no state, and travel to trials."""

    name: str

    # Safe anywhere: these never start the back end.

    @abc.abstractmethod
    def warm_up(self) -> None:
        """Does, in a process of memtune's own, the work that every trial would repeat."""

    @abc.abstractmethod
    def has_touched_driver(self) -> bool:
        """Tells whether this process has gone too far for a fork of it to use the back end."""

    @abc.abstractmethod
    def visible_gpus(self) -> list[int] | None:
        """Returns the cards that this process has left visible, or `None` if it has not chosen."""

    @abc.abstractmethod
    def settings(self, threads: int | None) -> dict[str, Any]:
        """Returns, as plain data, the settings of this process that `start` gives a trial.

        Args:
            threads: How many the trial may compute with, unless the user has chosen.
        """

    @abc.abstractmethod
    def reduce(self, value: object, carrier: Carrier) -> Reduction | None:
        """Says how one of the back end's objects travels to a trial; `None` for other objects."""

    # In the process that runs a trial.

    @abc.abstractmethod
    def start(self, gpus: Gpus, settings: dict[str, Any], seed: int) -> None:
        """Starts the back end in a fresh process, on those cards and under their caps.

        Raises:
            DeviceError: If it cannot use the cards.
        """

    @abc.abstractmethod
    def start_in_caller(self, gpus: Gpus) -> None:
        """Starts the back end on those cards with no cap, since a cap could never be lifted.

        Raises:
            DeviceError: If it cannot use the cards, or has already started on others.
        """

    @abc.abstractmethod
    def gpu_peaks(self) -> list[int]:
        """Returns the most that the allocator has had in use on each card, in bytes."""

    @abc.abstractmethod
    def reset_gpu_peaks(self) -> None:
        """Lowers each peak to what is in use now."""

    @abc.abstractmethod
    def arrays_on_host(self) -> AbstractContextManager[None]:
        """Makes `fit` and `evaluate` keep whole input arrays off the card."""

    @abc.abstractmethod
    def tracer(self, before_allocating: Callable[[], None], need_values: bool) -> Tracer:
        """Returns a new tracer.

        Args:
            before_allocating: Called before large variables take memory. It may raise.
            need_values: False if the model will never train, so that its weights may be junk.
        """
