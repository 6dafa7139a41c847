"""What memtune needs from a back end."""

import abc
import contextlib
import dataclasses
import os
import platform
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from memtune import importing
from memtune.backends import notes
from memtune.backends.dataflow import Step
from memtune.errors import DeviceError
from memtune.importing import Around
from memtune.meters import cards
from memtune.meters.nesting import CardUse
from memtune.meters.nvml import Card

if TYPE_CHECKING:  # It imports Keras, which a script under `memtune run` must be the first to do.
    from memtune.backends.keras_weights import Weight

T = TypeVar("T")

Reduction = tuple[Any, ...]
"""How to build an object again, in the form of `object.__reduce__`."""


@dataclass(frozen=True)
class Gpus:
    """The cards that a run may use, and how much of each.

    Attributes:
        indices: Each card's place among those that ``CUDA_VISIBLE_DEVICES`` leaves visible.
        limit_bytes: The allocator's cap on each card; empty for no cap.
        reserve: Whether the cap, or with none the GPU, is taken at the start and not as needed.
        are_hidden: Whether the run must stay on the CPU, though the machine may have accelerators.
    """

    cards: tuple[Card, ...] = ()
    indices: tuple[int, ...] = ()
    limit_bytes: tuple[int, ...] = ()
    reserve: bool = False
    are_hidden: bool = False

    def shares(self) -> list[float]:
        """Returns each cap as a share of its card.

        Raises:
            DeviceError: If the driver does not tell a card's size.
        """
        sizes = [card.total_bytes for card in self.cards if card.total_bytes]
        if len(sizes) < len(self.cards):
            raise DeviceError(
                "This back end takes its limit as a share of the card, and the driver does not "
                "tell the card's size. Leave max_gpu_mb out."
            )
        return [min(1.0, cap / size) for cap, size in zip(self.limit_bytes, sizes, strict=True)]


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
    def alive(self) -> "list[Weight]":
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
    def trace_validation(self, model: Any, batch: Any) -> Step:
        """Like `trace`, for the `test_step` of a model whose training step has been traced."""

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
    """One of Keras's back ends. Instances hold no state, and travel to trials.

    Attributes:
        cuda_advice: How to give it the libraries that it needs for a card.
        has_cuda_on_windows: Whether it can use a GPU on Windows, outside WSL 2.
        rounds_peaks_up: Whether its allocator counts the unused end of a block as in use.
        can_reserve: Whether it can take its whole cap at the start.
        array_copies: How many copies of a whole input array `fit` is likely to make.
    """

    name: str
    title: str
    cuda_advice: str
    has_cuda_on_windows = False
    rounds_peaks_up = False
    can_reserve = True
    can_reset_peaks = True
    array_copies = 0

    # Safe anywhere: these never start the back end.

    @abc.abstractmethod
    def warm_up(self) -> None:
        """Does, in a process of memtune's own, the work that every trial would repeat."""

    @abc.abstractmethod
    def has_started(self) -> bool:
        """Tells whether it is too late for `limit`."""

    def has_touched_driver(self) -> bool:
        """Tells whether this process has gone too far for a fork of it to use the back end."""
        return self.has_started() or cards.has_started_cuda()

    @abc.abstractmethod
    def around_start(self, around: Around) -> None:
        """Has the back end start inside `around()`, on entering which `limit` still works."""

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
    def gpu_use(self) -> list[CardUse]:
        """Reads the allocator of each card that the back end has started on."""

    @abc.abstractmethod
    def reset_gpu_peaks(self) -> None:
        """Lowers each peak to what is in use now, if `can_reset_peaks`."""

    @abc.abstractmethod
    def drop_caches(self) -> None:
        """Frees what the back end keeps for later, beyond what Keras's `clear_session` does."""

    # In the process that is to compute.

    def start(self, gpus: Gpus, settings: dict[str, Any], seed: int) -> None:
        """Starts the back end in a fresh process, on those cards and under their caps.

        Raises:
            DeviceError: If it cannot use the cards.
        """
        if gpus.cards or gpus.are_hidden:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in gpus.cards)
        self._take_over(settings, seed)
        self.take_cards(dataclasses.replace(gpus, indices=tuple(range(len(gpus.cards)))))
        self.check_usable(self._run_first_operation(), gpus)
        self._say_what_is_measured(gpus)

    def start_in_caller(self, gpus: Gpus) -> None:
        """Starts the back end on those cards with no cap, since a cap could never be lifted.

        Raises:
            DeviceError: If it cannot use the cards, or has already started on others.
        """
        if not self.has_started():
            self.take_cards(dataclasses.replace(gpus, limit_bytes=()))
        in_use = self._run_first_operation()
        if in_use > len(gpus.cards) and (gpus.cards or gpus.are_hidden):
            raise DeviceError(
                f'With isolation="inline", gpus= cannot take effect: {self.title} has already '
                "started in this process, on other cards. Create the tuner before the first tensor "
                'or model, or use isolation="process".'
            )
        self.check_usable(in_use, gpus)
        self._say_what_is_measured(gpus)

    def _say_what_is_measured(self, gpus: Gpus) -> None:
        if gpus.cards and self.rounds_peaks_up:
            notes.say_once(
                f"GPU peaks on {self.title} are rounded up: its allocator may count a large tensor "
                "as up to 128 MiB more than it is."
            )
        if not gpus.cards and (accelerator := self._accelerator()):
            notes.say_once(
                f"{self.title} computes on {accelerator}, whose memory memtune cannot limit or "
                'measure. Runs are recorded as "cpu", and their figures and budgets are of host '
                "memory only. To use the CPU, pass gpus=[]."
            )

    def take_cards(self, gpus: Gpus) -> None:
        """Calls `limit`, and keeps TensorFlow off the cards if it only reads data here."""
        if self.name != "tensorflow" and (gpus.cards or gpus.are_hidden):
            importing.after_import("tensorflow", hide_cards_from_tensorflow)
        self.limit(gpus)

    def check_usable(self, usable: int, gpus: Gpus) -> None:
        """Makes it an error, and not a result, that work for a card would land on the CPU."""
        if usable < len(gpus.cards):
            names = ", ".join(card.name for card in gpus.cards)
            cause = f"Usually its CUDA libraries are missing: {self.cuda_advice}"
            if platform.system() == "Windows" and not self.has_cuda_on_windows:
                cause = "It has no GPU build for native Windows: run your script under WSL 2"
            raise DeviceError(
                f"{self.title} can use {usable} of the {len(gpus.cards)} visible GPUs ({names}). "
                f"{cause}. To use the CPU "
                'instead, pass gpus=[] or set CUDA_VISIBLE_DEVICES="".'
            )

    @abc.abstractmethod
    def limit(self, gpus: Gpus) -> None:
        """Holds this process to those cards and their caps, before the back end has started.

        Raises:
            DeviceError: If it is already clear that it cannot use the cards.
        """

    @abc.abstractmethod
    def _take_over(self, settings: dict[str, Any], seed: int) -> None:
        """Applies the caller's `settings`."""

    @abc.abstractmethod
    def _run_first_operation(self) -> int:
        """Starts the back end, and returns the number of cards that it computes on."""

    @abc.abstractmethod
    def _accelerator(self) -> str | None:
        """Names what the started backend computes on, unless that is the CPU."""

    def arrays_on_host(self) -> AbstractContextManager[None]:
        """Makes `fit` and `evaluate` keep whole input arrays off the card."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def tracer(self, before_allocating: Callable[[], None], need_values: bool) -> Tracer:
        """Returns a new tracer.

        Args:
            before_allocating: Called before large variables take memory. It may raise.
            need_values: False if the model will never train, so that its weights may be junk.
        """


def hide_cards_from_tensorflow() -> None:
    """For a process that has imported TensorFlow, and computes with another back end."""
    with contextlib.suppress(RuntimeError):  # It has started already.
        sys.modules["tensorflow"].config.set_visible_devices([], "GPU")
