"""What a trial's process can reach in the caller: the oracle, and a place for its reports."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune.budget.limits import Budget
from memtune.core.result import TrialResult
from memtune.core.units import to_mib
from memtune.estimation.calibration import Calibration
from memtune.estimation.result import Estimate
from memtune.process.channel import Remote
from memtune.process.task import Task
from memtune.trial.oracle_proxy import Method, OracleProxy, OwnTrial, decode

_PREDICTIONS = (
    *("estimated_gpu_bytes", "estimated_ram_bytes", "predicted_gpu_bytes", "predicted_ram_bytes"),
    *("least_bytes", "leanest_bytes", "no_prediction"),
)


class TrialServer:
    """Answers the calls of a trial's process, and keeps what it reports. It decides nothing.

    Args:
        trial: The one that it serves, unless the process only looks at the search space.
        calibration: Corrects the estimates.
        may_allocate, may_time: See `Run`.

    Attributes:
        declared: The hyperparameters as last heard of, if the run declared or changed any.
        planned_share: The share of the budget that its largest plan was to take, if a leaner one
            may exist.
    """

    def __init__(
        self,
        tuner: keras_tuner.Tuner,
        trial: Trial | None = None,
        calibration: Calibration | None = None,
        may_allocate: Callable[[TrialResult], bool] = lambda predicted: True,
        may_time: Callable[[], bool] = lambda: True,
    ) -> None:
        self._tuner, self._trial = tuner, trial
        self._calibration, self._may_allocate = calibration or Calibration(), may_allocate
        self.may_time = may_time
        self.declared: keras_tuner.HyperParameters | None = None
        self.start_over()

    def start_over(self) -> None:
        """Forgets the figures that an earlier run reported."""
        self.planned_share: float | None = None
        self._plans: dict[str, None] = {}
        self._parameters: int | None = None
        self._model_bytes: int | None = None
        self._largest: Estimate | None = None
        self._predicted = TrialResult()

    def task(self, job: Callable[..., object], **arguments: Any) -> Task:
        """Returns the call of one of the functions in `trial`, which reports to this server."""
        caller, oracle = Remote(self), self._tuner.oracle
        proxy = OracleProxy(caller, oracle.objective, self._trial)
        arguments = {"tuner": self._tuner, **arguments, "caller": caller}
        return Task(job, arguments, {id(oracle): proxy}, wants_place=True, is_trial=True)

    def with_reports(self, measured: TrialResult) -> TrialResult:
        """Adds the model's size and the predictions to what was measured of the run."""
        predictions = {name: getattr(self._predicted, name) for name in _PREDICTIONS}
        plan = "; ".join(self._plans) or None
        size = self._model_bytes
        if not size and self._largest:  # The run was killed in the `fit` that built its model.
            size = self._largest.model_bytes
        model_mb = to_mib(size) if measured.model_mb is None else measured.model_mb
        return dataclasses.replace(
            measured, parameters=self._parameters, model_mb=model_mb, plan=plan, **predictions
        )

    # What the trial's process calls.

    def declare(self, config: dict[str, Any]) -> None:
        """Takes note of hyperparameters at once, since the run may be killed the next moment."""
        self.declared = keras_tuner.HyperParameters.from_config(config)

    def count(self, parameters: int, model_bytes: int | None = None) -> None:
        """Takes note of a model's size."""
        self._parameters = max(self._parameters or 0, parameters)
        if model_bytes is not None:
            self._model_bytes = max(self._model_bytes or 0, model_bytes)

    def judge(self, budget: Budget, estimate: Estimate) -> str | None:
        """Takes note of what a model is about to need. Says why that is too large, if it is."""
        if estimate.parameters:
            self.count(estimate.parameters)
        largest = self._largest
        is_largest = largest is None or (estimate.peak_bytes or 0) > (largest.peak_bytes or 0)
        if is_largest or estimate.why_too_large(budget):
            self._largest = estimate
            estimated = TrialResult(
                device=budget.device,
                estimated_gpu_bytes=estimate.peak_bytes if budget.gpus else None,
                estimated_ram_bytes=estimate.host_bytes,
                least_bytes=estimate.least_bytes,
                leanest_bytes=estimate.leanest_bytes,
                no_prediction=estimate.reason,
            )
            self._predicted = self._calibration.predict(estimated)
        # The message gives the prediction that the table does, which earlier trials have corrected.
        corrected = dataclasses.replace(estimate, peak_bytes=self._predicted.model_predicted_bytes)
        return corrected.why_too_large(budget)

    def note_plan(self, summary: str | None, share: float | None) -> None:
        """Takes note of how a step is about to run."""
        if share is not None:
            self.planned_share = max(share, self.planned_share or 0)
        if summary:
            self._plans[summary] = None

    def update_metric(self, name: str, direction: str, value: float, step: int) -> None:
        """Repeats a call of `trial.metrics.update` on the trial itself."""
        assert self._trial is not None
        if not self._trial.metrics.exists(name):
            self._trial.metrics.register(name, direction)
        self._trial.metrics.update(name, value, step)
        oracle = self._tuner.oracle
        if oracle.is_remote and name == oracle.objective.name:
            oracle.update_trial(self._trial.trial_id, {name: value}, step)

    def set_trial(self, metrics: dict[str, Any], notes: dict[str, Any]) -> None:
        """Gives the trial the metrics and the other attributes of the run's copy."""
        assert self._trial is not None
        self._trial.metrics = type(self._trial.metrics).from_config(metrics)
        vars(self._trial).update(notes)

    def may_allocate(self) -> bool:
        """Tells the run whether there is room for it yet."""
        return self._may_allocate(self._predicted)

    def read_oracle(self, name: str) -> Any:
        """Returns one of the oracle's attributes, or says that it is a method."""
        value = getattr(self._tuner.oracle, name)
        return Method() if callable(value) else value

    def write_oracle(self, name: str, value: Any) -> None:
        """Sets one of the oracle's attributes."""
        setattr(self._tuner.oracle, name, value)

    def call_oracle(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Calls one of the oracle's methods, with arguments from `oracle_proxy`.

        Returns:
            Its result, and the metrics that the run's trial has after it.
        """
        method = getattr(self._tuner.oracle, name)
        result = method(*map(decode, args), **{key: decode(one) for key, one in kwargs.items()})
        if self._trial is None:
            return result, None
        return OwnTrial() if result is self._trial else result, self._trial.metrics.get_config()
