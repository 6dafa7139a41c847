"""Noting, where a trial's code runs, which hyperparameters it reads and which model it trains."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune.compat import keras_fit, trial_hooks, tuner_hooks
from memtune.compat.keras_fit import Call
from memtune.descriptions import arguments, declarations, models
from memtune.storage import project_record
from memtune.storage.project_record import ModelRecord


@dataclass(frozen=True)
class Recording:
    """What a search wants its trials to note.

    Attributes:
        has_own_fit: Whether the user's own code stands between `search` and `Model.fit`.
        has_own_data: Whether that code also supplies the data.
        unconfirmed: See `PresentSpace`.
    """

    has_own_fit: bool
    has_own_data: bool
    unconfirmed: Mapping[str, bool]

    @classmethod
    def of(cls, tuner: keras_tuner.Tuner, has_data: bool) -> Self:
        """Returns that of a search which passes data or does not."""
        has_own_fit = not tuner_hooks.passes_arguments_to_fit(tuner)
        return cls(has_own_fit, has_own_fit and not has_data, {})


class Recorder:
    """Fills a `ModelRecord` while some code runs with one trial's hyperparameters.

    Args:
        on_note: Is told "read", "built" or "fitted", after each such addition to the record.
    """

    def __init__(
        self,
        hp: keras_tuner.HyperParameters,
        recording: Recording,
        on_note: Callable[[str], None] = lambda event: None,
    ) -> None:
        self.record = ModelRecord([])
        self._hp, self._recording, self._on_note = hp, recording, on_note
        self._read_in_build: list[str] | None = None

    @contextlib.contextmanager
    def watching(self, tuner: keras_tuner.Tuner) -> Iterator[None]:
        """Covers that code."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(tuner_hooks.on_reading(self._hp, self._read))
            stack.enter_context(trial_hooks.around_build(tuner, self._build))
            if self._recording.has_own_fit:
                stack.enter_context(keras_fit.listening(self._on_fit))
            yield

    def _read(self, name: str) -> None:
        for names in (self.record.read, self._read_in_build):
            if names is not None and name not in names:
                names.append(name)
        self._on_note("read")

    def _build(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        is_first = self.record.read_in_build is None and self._read_in_build is None
        if not (is_first and len(given) == 1 and given[0] is self._hp):
            return build(*args, **kwargs)
        self._read_in_build = []
        try:
            model = build(*args, **kwargs)
            self.record.read_in_build = sorted(self._read_in_build)
        finally:
            self._read_in_build = None
        self.record.built = _described(model)
        self._on_note("built")
        return model

    @contextlib.contextmanager
    def _on_fit(self, call: Call) -> Iterator[None]:
        record = self.record
        if record.fit is None and self._read_in_build is None:
            record.read_before_fit, record.fitted = sorted(record.read), _described(call.model)
            record.fit = arguments.of_fit(call.args, call.kwargs)
            self._on_note("fitted")
        yield


def _described(model: object) -> dict[str, Any] | None:
    described = models.describe(model) if isinstance(model, keras.Model) else None
    return described if isinstance(described, dict) else None


@contextlib.contextmanager
def in_trial(tuner: keras_tuner.Tuner, trial: Trial, recording: Recording) -> Iterator[None]:
    """Covers a trial's own code. Saves its record, and keeps its values in the present space."""
    hp, folder = trial.hyperparameters, tuner.get_trial_dir(trial.trial_id)
    seen: set[str] = set()

    def save(event: str = "") -> None:
        if event != "read":  # A trial that is killed later may keep its score.
            project_record.write_model(folder, recorder.record)

    def confirm(declared: Any) -> None:
        if (
            declared.name not in recording.unconfirmed
            or (key := declarations.key_of(declared)) in seen
        ):
            return
        seen.add(key)
        if any(
            declarations.key_of(one) == key and not declarations.is_same(one, declared)
            for one in hp.space
        ):
            alone = declarations.space_of([declared])
            alone.values = dict(hp.values)
            if (value := tuner.oracle.redeclare(trial.trial_id, alone)) is not None:
                hp.values[declared.name] = value
            own = [declared if declarations.key_of(one) == key else one for one in hp.space]
            tuner_hooks.replace_space(hp, own)

    recorder = Recorder(hp, recording, save)
    with recorder.watching(tuner), tuner_hooks.before_declaring(hp, confirm):
        yield
    save()
    expected = (name for name, is_always_read in recording.unconfirmed.items() if is_always_read)
    if unread := [one for one in expected if one in hp.values and one not in recorder.record.read]:
        tuner.oracle.remove_from_space(trial.trial_id, unread)
        tuner_hooks.replace_space(hp, [one for one in hp.space if one.name not in unread])
        for name in unread:
            del hp.values[name]
