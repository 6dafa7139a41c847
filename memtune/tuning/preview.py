"""The predicted peaks of a sample of a search space, from trials that stop before they train."""

import dataclasses
import warnings
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import TrialStatus

from memtune import backends
from memtune.budget.limits import Budget
from memtune.core.result import TrialResult
from memtune.errors import MemtuneError
from memtune.estimation.calibration import Calibration
from memtune.reporting.preview import Candidate
from memtune.trial import jobs
from memtune.tuning import costs, life_cycle, search_space, setup
from memtune.tuning.options import Options
from memtune.tuning.trial_server import TrialServer

# A trial that trains no Keras model cannot be stopped early, so the preview does its whole work.
_MOST_WORK_SECONDS = 1.0


def sample(
    tuner: keras_tuner.Tuner,
    options: Options,
    count: int,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[list[Candidate], Budget]:
    """Returns some candidates that are drawn at random, and a trial's budget on this machine.

    Raises:
        Exception: What the first one raised, if all of them raised.
    """
    request, backend = options.request, backends.current()
    if not backend.can_predict():
        raise MemtuneError(
            "There is no preview, because memtune cannot predict memory with the libraries that "
            "are installed. Run memtune doctor for the cause."
        )
    budget = request.resolve(backend)
    # The figures are for choosing a budget, so the candidates run without one.
    whole = dataclasses.replace(request, max_gpu=None, max_ram=None, reserve=False).resolve(backend)
    calibration = Calibration(getattr(tuner.oracle, "memory_records", {}).values())
    if kwargs.get("callbacks"):  # keras-tuner would write TensorBoard's logs even before `fit`.
        kwargs = {**kwargs, "callbacks": []}
    candidates, errors = [], []
    scratch = search_space.in_scratch_project(tuner, tuner.oracle.get_space(), count)
    with setup.serial_executor(options, whole) as executor, scratch:
        while (trial := tuner.oracle.create_trial(tuner.tuner_id)).status == TrialStatus.RUNNING:
            server = TrialServer(tuner, trial, calibration)
            task = server.task(jobs.preview_trial, trial=trial, args=args, kwargs=kwargs)
            outcome = executor.run(dataclasses.replace(task, is_probe=True))
            life_cycle.raise_if_fatal(outcome)
            record = server.with_reports(outcome.result)
            if options.deployment.limits and record.reason is None:
                arguments = {"args": args, "kwargs": kwargs, "predict": options.predict}
                task = costs.task(server, trial, options.deployment, arguments)
                found = costs.result_of(executor.run(task), options.deployment)
                record = record.ended_by(found.reason, found.message) if found.reason else record
            trial.hyperparameters = server.declared or trial.hyperparameters
            trial.status = TrialStatus.FAILED  # It has no score.
            tuner.oracle.end_trial(trial)
            candidates.append(
                Candidate(trial.hyperparameters.values, record, _fits(record, budget, options))
            )
            if outcome.error and not record.is_pruned:
                errors.append(outcome.error)
            none_predicted = all(one.fits is None for one in candidates)
            if outcome.value and none_predicted and (record.seconds or 0) > _MOST_WORK_SECONDS:
                warnings.warn(
                    "The preview has stopped: a trial ran to its end without training a Keras "
                    "model, so there is nothing to predict. Run a search to measure the peaks.",
                    stacklevel=3,
                )
                break
    if errors and len(errors) == len(candidates):
        raise errors[0]
    return candidates, budget


def _fits(record: TrialResult, budget: Budget, options: Options) -> bool | None:
    if record.is_pruned:
        return False
    if record.model_predicted_bytes is None:
        return None
    if options.rescue and record.leanest_bytes and budget.fits(model=record.leanest_bytes):
        return True
    return budget.fits(model=record.model_predicted_bytes, ram=record.predicted_ram_bytes)
