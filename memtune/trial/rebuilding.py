"""Running the present code with some values as far as it takes to see what it makes of them.

That is one `build`. Where the user's own `run_trial` or `HyperModel.fit` matters, it is a rehearsal
of the trial, which ends before anything trains.
"""

import contextlib
import dataclasses
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune import backends
from memtune.compat import keras_fit, keras_state, tuner_hooks
from memtune.descriptions import models
from memtune.descriptions.declarations import values_of_added
from memtune.descriptions.differences import differences, lasting
from memtune.process.channel import Handle
from memtune.process.task import Place
from memtune.storage import project_record
from memtune.storage.project_record import ModelRecord
from memtune.trial import reports
from memtune.trial.recording import Recorder, Recording


@dataclass(frozen=True)
class Question:
    """Some values to run the code with.

    Attributes:
        trial_id: The trial whose record the result is compared with.
        until: The names after whose reading a rehearsal ends; without them, at its first `fit`.
    """

    values: Mapping[str, Any]
    trial_id: str | None = None
    rehearses: bool = False
    until: Sequence[str] = ()


@dataclass(frozen=True)
class Answer:
    """What the code did with them.

    Attributes:
        read: The hyperparameters that it read, with their values.
        is_same: Whether it is known to make the model that the trial had.
        change: How the model differs, unless an added or removed hyperparameter accounts for that
            and the trial's layers can still be built.
    """

    read: dict[str, Any]
    is_same: bool | None = None
    change: str | None = None


class _Seen(BaseException):
    """Unwinds the user's code. As with Ctrl-C, `except Exception` does not catch it."""


def _stop() -> None:
    raise _Seen


def answer_all(
    tuner: keras_tuner.Tuner,
    questions: Sequence[Question],
    project_dir: str,
    given: keras_tuner.HyperParameters,
    recording: Recording,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    weightless: bool,
    caller: Handle,
    place: Place,
) -> None:
    """Sends the caller an `Answer` to each question."""
    spaces: list[keras_tuner.HyperParameters] = []  # That of the last run.

    def run(question: Question, rehearses: bool) -> tuple[ModelRecord, dict[str, Any]]:
        hp = given.copy()
        hp.values = {one.name: one.default for one in hp.space} | dict(question.values)
        hp.values.pop("tuner/trial_id", None)  # Hyperband would load that trial's weights.

        def stop_if_seen(event: str) -> None:
            is_read = question.until and {*question.until} <= {*recorder.record.read}
            if rehearses and (event == "fitted" or is_read):
                raise _Seen

        recorder, spaces[:] = Recorder(hp, recording, stop_if_seen), [hp]
        keras_state.clear_session()
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(_Seen))
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(reports.declaring(hp, caller))
            stack.enter_context(recorder.watching(tuner))
            if weightless:
                tracer = backends.current().tracer(lambda: None, need_values=True)
                stack.enter_context(tracer.deferring())
            if rehearses:
                stack.enter_context(keras_fit.before_weight_update(_stop))
                tuner.run_trial(Trial(hp, question.trial_id or "0"), *args, **kwargs)
            else:
                tuner.hypermodel.build(hp)
        return recorder.record, {name: hp.values.get(name) for name in recorder.record.read}

    def can_be_built(
        question: Question, old: ModelRecord, new: ModelRecord, rehearses: bool
    ) -> bool:
        """Tells whether some values of added hyperparameters give a trial's layers."""
        added = {*(new.read_in_build or ())} - {*(old.read_in_build or ())}
        for values in values_of_added(spaces[0], added):
            with contextlib.suppress(Exception):
                other = dataclasses.replace(question, values={**question.values, **values})
                if not models.in_predictions(
                    differences(old.built, run(other, rehearses)[0].built)
                ):
                    return True
        return False

    def answer(question: Question) -> Answer:
        new, read = run(question, question.rehearses)
        old = (
            project_record.read_model(project_dir, question.trial_id) if question.trial_id else None
        )
        if old is None or not (parts := _comparable(old, new)):
            return Answer(read)
        if not any(differences(_only(old, parts), _only(new, parts))):
            return Answer(read, is_same=True)
        # The user's `run_trial` may prepare the hypermodel, so a build alone proves nothing.
        rehearses = question.rehearses or not tuner_hooks.checks_models(tuner)
        if rehearses and not question.rehearses:
            new, _ = run(question, rehearses)
        again, _ = run(question, rehearses)
        found = lasting(*(_only(one, parts) for one in (old, new, again)))
        needs_other_layers = models.in_predictions(one for one in found if one.path[0] == "built")
        if needs_other_layers and can_be_built(question, old, new, rehearses):
            needs_other_layers = []
        for one in [*needs_other_layers, *found]:
            part = one.path[0]
            names = "read_in_build" if part == "built" else "read_before_fit"
            if needs_other_layers or getattr(old, names) == getattr(new, names):
                label = "fit" if part == "fit" else "model"
                return Answer(read, False, str(one._replace(path=(label, *one.path[1:]))))
        return Answer(read, is_same=not found)

    for question in questions:
        caller.call("begin")
        with contextlib.suppress(Exception):  # The code need not take an old trial's values.
            caller.call("answer", vars(answer(question)))


def _comparable(old: ModelRecord, new: ModelRecord) -> list[str]:
    return [part for part in ("built", "fitted", "fit") if vars(old)[part] and vars(new)[part]]


def _only(record: ModelRecord, parts: list[str]) -> dict[str, Any]:
    return {part: vars(record)[part] for part in parts if vars(record)[part]} | {"class": "trial"}
