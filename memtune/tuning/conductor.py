"""Running a tuner's trials, and its first look at the search space, under the budget."""

import contextlib
import dataclasses
import numbers
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras_tuner
from keras_tuner.errors import FailedTrialError, FatalError

from memtune import backends, files
from memtune.errors import DeviceError, ProjectError
from memtune.estimation.calibration import Calibration
from memtune.estimation.inputs import Inputs
from memtune.estimation.result import Estimate, Room
from memtune.isolation import preflight
from memtune.isolation.channel import Remote
from memtune.isolation.inline import InlineRunner
from memtune.isolation.payload import Task
from memtune.isolation.process import ProcessRunner
from memtune.isolation.verdict import Outcome
from memtune.records import Reason, Record
from memtune.tuning import jobs, upstream
from memtune.tuning.link import Desk, OracleProxy
from memtune.tuning.options import Options
from memtune.tuning.oracle import send_record
from memtune.tuning.upstream import Trial, TrialStatus

_MOST_EXPLORATIONS = 6
# What a neighbour gets to finish in, before a trial that it crowded out runs once more.
_NEIGHBOUR_SECONDS = 2.0


class Conductor:
    """Stands between one tuner and its runner.

    Attributes:
        limits: What each trial may take, on this machine.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._backend = backends.current()
        self._runner: ProcessRunner | InlineRunner | None = None
        self._calibration = Calibration()
        self.look_at_machine()

    def look_at_machine(self) -> None:
        """Works out the limits, for the cards that are visible now."""
        request = self.options.request
        if upstream.is_chief():  # It trains nothing, and only looks at the space.
            request = dataclasses.replace(request, gpus=())
        self.limits = request.resolve(self._backend)
        self._room = Room.under(self.limits) if self.options.predict else None

    def remember(self, records: Iterable[Record]) -> None:
        """Corrects the estimates of this search by the trials that it has already had."""
        self._calibration = Calibration(records)

    @property
    def runner(self) -> ProcessRunner | InlineRunner:
        """What runs the trials; it starts on first use."""
        if self._runner is None:
            kind = InlineRunner if self.options.inline else ProcessRunner
            self._runner = kind(self._backend)
        return self._runner

    def close(self) -> None:
        """Ends every process and frees the shared arrays, until they are needed again."""
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def _task(
        self, job: Callable[..., None], tuner: keras_tuner.Tuner, desk: Desk, **arguments: Any
    ) -> Task:
        handle = Remote(desk)
        oracle = OracleProxy(handle, tuner.oracle.objective)
        substitutes = {id(self): None, id(tuner.oracle): oracle}
        return Task(job, {"tuner": tuner, **arguments, "desk": handle}, substitutes)

    def explore_space(self, tuner: keras_tuner.Tuner) -> None:
        """Tells the oracle the hypermodel's hyperparameters.

        If the default model is too large to build, smaller ones are tried for the rest of them.
        Any that are still unknown then are declared by the trials.
        """
        values: dict[str, Any] | None = None
        for _ in range(_MOST_EXPLORATIONS):
            desk = Desk(tuner)
            weightless = self.options.predict
            task = self._task(jobs.explore_space, tuner, desk, values=values, weightless=weightless)
            outcome = self.runner.run(task, self.limits)
            # The user never chose the smallest values, which need not make a model together.
            if outcome.error is not None and not outcome.record.is_pruned and values is None:
                raise outcome.error
            if desk.declared is not None:
                tuner.oracle.update_space(desk.declared)
            if outcome.record.reason in (Reason.CRASHED, Reason.TIMEOUT):
                message = f"A build of the model did not finish. {outcome.record.message}"
                warnings.warn(message, stacklevel=2)
            smallest = _smallest_values(tuner.oracle.get_space())
            if outcome.record.reason is None or smallest == (values or {}):
                return
            values = smallest

    def check(
        self, tuner: keras_tuner.Tuner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Raises, before the first trial, whatever would be wrong with every trial."""
        preflight.check_cards(
            self.limits,
            all_cards=tuner.distribution_strategy is not None,
            in_caller=self.runner.in_caller,
        )
        if upstream.trains_as_stock(tuner):
            inputs = Inputs.of_fit(args, kwargs)
            preflight.check_data(self.limits, inputs.training_bytes + inputs.validation_bytes)
        self.runner.check(self._task(jobs.run_trial, tuner, Desk(tuner), args=args, kwargs=kwargs))

    def conduct(
        self, tuner: keras_tuner.Tuner, trial: Trial, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Runs a trial, gives the oracle its record, and sets its status as keras-tuner would."""
        try:
            outcome = self._run(tuner, trial, args, kwargs)
            if outcome.record.crowded_out:
                time.sleep(_NEIGHBOUR_SECONDS)
                outcome = self._run(tuner, trial, args, kwargs)
            if outcome.error is not None and _ends_the_search(outcome.error):
                raise outcome.error
        except BaseException:
            with contextlib.suppress(ProjectError):  # Says that the search did not die of it.
                send_record(tuner.oracle, trial.trial_id, self.limits.blank_record())
            raise
        record = outcome.record
        send_record(tuner.oracle, trial.trial_id, record)
        trial.message = record.message
        trial.status = _status(record, outcome.error)
        if record.reason is not None and not record.is_pruned:
            print(record.message, file=sys.stderr)

    def _run(
        self, tuner: keras_tuner.Tuner, trial: Trial, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outcome:
        starting = dataclasses.replace(self.limits.blank_record(), unfinished_runs=1)
        send_record(tuner.oracle, trial.trial_id, starting)
        desk = Desk(tuner)
        arguments = {"trial": trial, "args": args, "kwargs": kwargs, "room": self._room}
        task = self._task(jobs.run_trial, tuner, desk, **arguments)
        try:
            outcome = self.runner.run(task, self.limits)
        finally:
            files.remove_partial_files(tuner.get_trial_dir(trial.trial_id))
        if desk.declared is not None:
            trial.hyperparameters = desk.declared
        record = dataclasses.replace(outcome.record, parameters=desk.parameters)
        if self._room and desk.estimates:
            record = self._calibration.predict(_foreseen(record, desk.estimates, self._room))
            self._calibration.learn(record)
        return dataclasses.replace(outcome, record=record)


def _foreseen(record: Record, estimates: list[Estimate], room: Room) -> Record:
    """Adds what was estimated of a run, and that it was turned away if it was."""
    largest = max(estimates, key=lambda one: (bool(room.refusal(one)), one.peak_bytes or 0))
    record = dataclasses.replace(
        record,
        estimated_gpu_bytes=largest.peak_bytes if record.on_gpu else None,
        estimated_ram_bytes=largest.host_bytes,
        least_bytes=largest.least_bytes,
    )
    if refusal := room.refusal(largest):
        return dataclasses.replace(
            record, reason=Reason.PREDICTED, message=refusal, peak_is_lower_bound=True
        )
    return record


def _ends_the_search(error: BaseException) -> bool:
    is_fatal = isinstance(error, FatalError | ProjectError | DeviceError)
    return is_fatal or not isinstance(error, Exception)


def _status(record: Record, error: BaseException | None) -> Any:
    if record.reason is None:
        return TrialStatus.COMPLETED
    if record.is_pruned:
        return TrialStatus.STOPPED
    return TrialStatus.FAILED if isinstance(error, FailedTrialError) else TrialStatus.INVALID


def _smallest_values(space: keras_tuner.HyperParameters) -> dict[str, Any]:
    """Returns the least value of each numeric hyperparameter whose default is not that."""
    values = {}
    for hp in space.space:
        choices = [hp.min_value] if hasattr(hp, "min_value") else list(hp.values)
        if all(isinstance(one, numbers.Real) for one in choices) and min(choices) != hp.default:
            values[hp.name] = min(choices)
    return values
