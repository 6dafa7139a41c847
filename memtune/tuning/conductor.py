"""Running a tuner's trials, and its first look at the search space, under the budget."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras_tuner

from memtune import backends
from memtune.compat import tuner_hooks
from memtune.core.result import Reason, TrialResult
from memtune.errors import ArgumentError
from memtune.estimation.calibration import Calibration
from memtune.estimation.inputs import Inputs
from memtune.executors import preflight
from memtune.executors.diagnosis import Outcome
from memtune.executors.inline import InlineRunner
from memtune.executors.local import ProcessRunner
from memtune.meters.machine import usable_cores
from memtune.process.channel import Remote
from memtune.process.folder import Folder
from memtune.process.task import Task
from memtune.tuning import jobs
from memtune.tuning.attempt import Attempt
from memtune.tuning.link import Desk, OracleProxy
from memtune.tuning.options import Options

if TYPE_CHECKING:
    from memtune.executors.ray.executor import ClusterRunner

_MOST_EXPLORATIONS = 6
_MOST_TRIALS_A_GPU = 8


class Conductor:
    """Stands between one tuner and its runner.

    Attributes:
        limits: What each trial may take, on this machine.
        calibration: During a search that predicts.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._backend = backends.current()
        self._runner: ProcessRunner | InlineRunner | None = None
        self._cluster: ClusterRunner | None = None
        self.calibration: Calibration | None = None
        self.look_at_machine()

    @property
    def trains_here(self) -> bool:
        """Whether trials run on this machine. If not, `budget` says nothing of theirs."""
        return not (tuner_hooks.is_chief() or self.options.on_cluster)

    @property
    def has_gpus(self) -> bool:
        """Whether trials get a GPU."""
        return bool(self._cluster.claim.gpu_share if self._cluster else self.budget.gpus)

    def look_at_machine(self) -> None:
        """Works out the limits, for the GPUs that are visible now."""
        request = self.options.request
        if not self.trains_here:  # It only looks at the space.
            request = dataclasses.replace(request, gpus=())
        self.budget = request.resolve(self._backend)

    def remember(self, records: Iterable[TrialResult]) -> None:
        """Corrects the estimates of a search by the trials that it has already had."""
        self.calibration = Calibration(records) if self.options.predict else None

    @property
    def runner(self) -> "ProcessRunner | InlineRunner | ClusterRunner":
        """What runs the trials."""
        return self._cluster or self._local_runner

    @property
    def _local_runner(self) -> ProcessRunner | InlineRunner:
        if self._runner is None:
            kind = InlineRunner if self.options.inline else ProcessRunner
            self._runner = kind(self._backend)
        return self._runner

    def count_slots(self, tuner: keras_tuner.Tuner) -> int:
        """Returns how many trials may run at once."""
        if self.options.parallel != "auto":
            return int(self.options.parallel)
        if self._cluster:
            return self._cluster.claim.at_once
        gpus, trials_left = len(self.budget.gpus), _trials_left(tuner)
        most = _MOST_TRIALS_A_GPU * gpus if gpus else math.inf
        return int(max(1, min(max(usable_cores(), gpus), most, trials_left or math.inf)))

    def close(self) -> None:
        """Ends every process and frees the shared arrays, until they are needed again."""
        runners, self._runner, self._cluster = (self._runner, self._cluster), None, None
        for runner in filter(None, runners):
            runner.close()

    def _task(
        self, job: Callable[..., None], tuner: keras_tuner.Tuner, desk: Desk, **arguments: Any
    ) -> Task:
        handle = Remote(desk)
        oracle = OracleProxy(handle, tuner.oracle.objective, arguments.get("trial"))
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
            outcome = self._local_runner.run(task, self.budget)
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
        is_spread = tuner.distribution_strategy is not None
        if self.options.on_cluster:
            self._connect(tuner)
        elif self.options.parallel == 1 or is_spread:
            preflight.check_gpus(self.budget, all_gpus=is_spread, in_caller=self.runner.in_caller)
        else:
            self.budget = preflight.keep_usable_gpus(self.budget)
        if tuner_hooks.trains_as_stock(tuner) and self.trains_here:
            inputs = Inputs.of_fit(args, kwargs)
            copied_bytes = inputs.training_bytes + inputs.validation_bytes
            preflight.check_data(self.budget, copied_bytes, inputs.copies)
        self.runner.check(self._task(jobs.run_trial, tuner, Desk(tuner), args=args, kwargs=kwargs))

    def preview(
        self,
        tuner: keras_tuner.Tuner,
        attempt: Attempt,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Outcome:
        """Runs a trial on this machine, up to its first step."""
        arguments = {"trial": attempt.trial, "args": args, "kwargs": kwargs}
        task = self._task(jobs.preview_trial, tuner, attempt.desk, **arguments)
        task = dataclasses.replace(task, wants_place=True, is_probe=True)
        return self._local_runner.run(task, attempt.budget)

    def _connect(self, tuner: keras_tuner.Tuner) -> None:
        from memtune.executors.ray.executor import ClusterRunner

        if tuner.distribution_strategy is not None:
            raise ArgumentError(
                'With cluster="ray" each trial gets one GPU, or a share of one. Leave '
                "distribution_strategy out."
            )
        self.close()
        most = _trials_left(tuner) if self.options.parallel == "auto" else self.options.parallel
        self._cluster = ClusterRunner(self._backend, self.options.request, most)

    def start(
        self, tuner: keras_tuner.Tuner, attempt: Attempt, is_parallel: bool, **arguments: Any
    ) -> None:
        """Starts a trial, with the `args` and `kwargs` of `search`."""
        is_parallel |= self.options.on_cluster
        arguments |= {
            "trial": attempt.trial,
            "predict": self.options.predict,
            "is_parallel": is_parallel,
        }
        # Hyperband's later rounds go on from the weights of an earlier trial.
        earlier = attempt.trial.hyperparameters.values.get("tuner/trial_id")
        needed = [] if earlier is None else [f"trial_{earlier}"]
        task = dataclasses.replace(
            self._task(jobs.run_trial, tuner, attempt.desk, **arguments),
            wants_place=True,
            folder=Folder(Path(tuner.project_dir), f"trial_{attempt.trial.trial_id}", needed),
            name=attempt.trial.trial_id,
            is_parallel=is_parallel,
        )
        label = f"[{attempt.trial.trial_id}] " if is_parallel else None
        attempt.run = self.runner.start(task, attempt.budget, label)
        attempt.run.on_arrival = attempt.begin


def _trials_left(tuner: keras_tuner.Tuner) -> int | None:
    return None if tuner_hooks.is_worker() else tuner.oracle.remaining_trials()


def _smallest_values(space: keras_tuner.HyperParameters) -> dict[str, Any]:
    """Returns the least value of each numeric hyperparameter whose default is not that."""
    values = {}
    for hp in space.space:
        choices = [hp.min_value] if hasattr(hp, "min_value") else list(hp.values)
        if all(isinstance(one, numbers.Real) for one in choices) and min(choices) != hp.default:
            values[hp.name] = min(choices)
    return values
