"""Running the present code with some values as far as it takes to see what it makes of them.

That is one `build`. Where the user's own `run_trial` or `HyperModel.fit` matters, it is a rehearsal
of the trial, which ends before anything trains. Both run under the budget, in a scratch project.
"""

import contextlib
import dataclasses
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune import backends
from memtune.compat import keras_fit, keras_state, tuner_hooks
from memtune.core.result import Reason
from memtune.descriptions import models
from memtune.descriptions.differences import differences, lasting
from memtune.executors.base import Executor
from memtune.executors.retry import Attempt
from memtune.process.channel import Handle
from memtune.process.task import Place
from memtune.storage import project_record
from memtune.storage.project_record import ModelRecord
from memtune.trial import jobs
from memtune.trial.recording import Recorder, Recording
from memtune.tuning import search_space
from memtune.tuning.resuming import loading
from memtune.tuning.trial_server import TrialServer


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


@dataclass
class Rebuilder:
    """Asks such questions in one search.

    Attributes:
        given: The space that the tuner was given, which overrides what the code declares.
        declarations: Every one that the code has made so far.
    """

    tuner: keras_tuner.Tuner
    executor: Executor
    given: keras_tuner.HyperParameters
    recording: Recording
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    weightless: bool
    deadline: float
    declarations: list[Any] = field(default_factory=list)

    def explore(self) -> bool:
        """Finds the space as a new tuner does. Tells whether `build` ran without an error."""
        with search_space.in_scratch_project(self.tuner, self.given.copy()):
            try:
                if self.tuner.hypermodel is not None:
                    with contextlib.redirect_stdout(io.StringIO()):
                        search_space.explore(self.tuner, self.executor, self.weightless, True)
            except Exception:  # If trials meet the same error, they will show it.
                return False
            finally:
                self.declarations += self.tuner.oracle.hyperparameters.space
        return True

    def ask(self, questions: Sequence[Question]) -> list[Answer | None]:
        """Returns an answer to each, or `None` where the code failed or was over the budget."""
        answers: list[Answer | None] = []
        project_dir = self.tuner.project_dir
        # A build alone needs no data, which may be large.
        needs_data = self.recording.has_own_fit
        kwargs = {**self.kwargs, **({"callbacks": []} if self.kwargs.get("callbacks") else {})}
        while len(answers) < len(questions):
            with search_space.in_scratch_project(self.tuner, self.given.copy()):
                for one in questions:
                    trial_id = one.trial_id or "0"
                    self.tuner.oracle.trials[trial_id] = Trial(self.given.copy(), trial_id)
                server = _Server(self.tuner, answers, self.declarations)
                task = server.task(
                    _answer_all,
                    questions=questions[len(answers) :],
                    project_dir=project_dir,
                    given=self.given,
                    recording=self.recording,
                    args=self.args if needs_data else (),
                    kwargs=kwargs if needs_data else {},
                    weightless=self.weightless,
                )
                before = len(answers)
                task = dataclasses.replace(task, is_probe=True)
                outcome = self.executor.run(task, Attempt(deadline=self.deadline))
            if isinstance(outcome.error, KeyboardInterrupt):
                raise outcome.error
            if len(answers) == before or outcome.result.reason is Reason.DEADLINE:
                break
        return answers + [None] * (len(questions) - len(answers))


class _Server(TrialServer):
    def __init__(
        self, tuner: keras_tuner.Tuner, answers: list[Answer | None], declarations: list[Any]
    ) -> None:
        super().__init__(tuner)
        self._answers, self._declarations = answers, declarations

    def begin(self) -> None:
        self._answers.append(None)

    def answer(self, fields: dict[str, Any]) -> None:
        self._answers[-1] = Answer(**fields)

    def declare(self, config: dict[str, Any]) -> None:
        self._declarations += keras_tuner.HyperParameters.from_config(config).space[-1:]


class _Seen(BaseException):
    """Unwinds the user's code. As with Ctrl-C, `except Exception` does not catch it."""


def _stop() -> None:
    raise _Seen


def _answer_all(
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
            stack.enter_context(jobs.declaring(hp, caller))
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
        for values in loading.values_of_added(spaces[0], added):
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
