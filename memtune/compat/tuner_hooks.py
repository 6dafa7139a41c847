"""All that memtune uses of keras-tuner's private interfaces.

The classes here override private hooks and give private state a name. They decide nothing: that is
left to their subclasses, which touch nothing private.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras.src.metrics import ALL_OBJECTS_DICT as METRIC_CLASSES
from keras_tuner.src import utils
from keras_tuner.src.backend import io as stock_io
from keras_tuner.src.distribute.utils import has_chief_oracle, is_chief_oracle
from keras_tuner.src.engine import metrics_tracking, tuner_utils
from keras_tuner.src.engine import oracle as stock_oracle
from keras_tuner.src.engine.objective import MultiObjective
from keras_tuner.src.engine.trial import Trial, TrialStatus

from memtune.compat import keras_2, keras_state
from memtune.core.patching import patched
from memtune.errors import MemtuneError, MissingFileError, ProjectError
from memtune.storage import files

__all__ = ["MultiObjective", "Trial", "TrialStatus"]

Show = Callable[[Trial, Callable[[], None]], None]
"""Takes a trial, and a function that prints keras-tuner's own report of it."""

CHECKPOINT_FILE = "checkpoint.weights.h5"
SAVERS = (tuner_utils.SaveBestEpoch,)

_BUILD_CONFIG_FILE = "build_config.json"
_SAVE_WEIGHTS = keras.Model.save_weights

# keras-tuner imports this in every trial on TensorFlow. From here, the fork server does it once.
if keras.config.backend() == "tensorflow":
    if _problem := keras_2.why_missing("tensorflow"):
        raise MemtuneError(_problem)
    import tensorboard.plugins.hparams.api  # noqa: F401


def is_chief() -> bool:
    """Tells whether this process only serves the oracle, to keras-tuner's workers."""
    return bool(is_chief_oracle())


def is_worker() -> bool:
    """Tells whether this process runs trials for a chief."""
    return bool(has_chief_oracle()) and not is_chief()


def direction_of(metric: str) -> str | None:
    """Infers "min" or "max" as keras-tuner does, but without starting the backend.

    Given a metric's name, keras-tuner creates the metric, variables and all. Given its class, it
    comes to the same answer.
    """
    name = metric.removeprefix("val_").removeprefix("weighted_")
    known = keras.saving.get_custom_objects().get(name) or METRIC_CLASSES.get(name)
    direction: str | None = metrics_tracking.infer_metric_direction(known or metric)
    return direction


@contextlib.contextmanager
def holding(oracle: keras_tuner.Oracle) -> Iterator[None]:
    """Takes an oracle's lock. Unlike `keras_tuner.synchronized`, it lets go after an exception."""
    thread = threading.current_thread().name
    if stock_oracle.THREADS[oracle] == thread:
        yield
        return
    with stock_oracle.LOCKS[oracle]:
        stock_oracle.THREADS[oracle] = thread
        try:
            yield
        finally:
            stock_oracle.THREADS[oracle] = None


class OracleHooks(keras_tuner.Oracle):
    """Stands directly above `keras_tuner.Oracle`, and so below any algorithm's own overrides."""

    _display: stock_oracle.Display

    @property
    def project_path(self) -> Path:
        """The project's directory."""
        return Path(self._directory, self._project_name)

    @property
    def retry_queue(self) -> list[str]:
        """The trials to run again, the last one first."""
        queue: list[str] = self._retry_queue
        return queue

    def move_to(self, directory: str, project_name: str) -> None:
        """Says where the project is, as a tuner's constructor does."""
        self._set_project_dir(directory, project_name)

    def trial_path(self, trial_id: str) -> Path:
        """Returns a trial's folder, which is created if need be."""
        path = self.project_path / f"trial_{trial_id}"
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise files.cannot_write(path, error) from error
        return path

    def save_trial(self, trial: Trial) -> None:
        """Replaces a trial's ``trial.json``."""
        files.write_json(self.trial_path(trial.trial_id) / "trial.json", trial.get_state())

    def mark_tried(self, trial: Trial) -> None:
        """Keeps a trial's values from being drawn again."""
        self._record_values(trial)

    def mark_untried(self, trial: Trial) -> None:
        """Lets a trial's values be drawn again."""
        self._tried_so_far.discard(self._id_to_hash.pop(trial.trial_id, None))

    def random_values(self) -> dict[str, Any] | None:
        """Draws values that have not been tried; `None` if there seem to be none left."""
        values: dict[str, Any] | None = self._random_values()
        return values

    def is_untried(self, values: Mapping[str, Any]) -> bool:
        """Tells whether no trial has had these values."""
        return not self._duplicate(values)

    def report_to(self, begun: Show, ended: Show) -> None:
        """Has `begun` and `ended` decide what is printed of each trial."""
        display = _Display(self, self._display.verbose)
        display.set_state(self._display.get_state())
        display.begun, display.ended = begun, ended
        self._display = display

    def check_failures(self) -> None:
        """Raises if too many trials in a row have failed."""
        raise NotImplementedError

    def check_score(self, trial: Trial) -> None:
        """May change the status of a trial that has just been scored."""
        raise NotImplementedError

    def needs_objective(self) -> bool:
        """Tells whether a trial's own metrics must include the objective."""
        raise NotImplementedError

    def _save_trial(self, trial: Trial) -> None:
        self.save_trial(trial)

    def _retry(self, trial: Trial) -> bool:
        self.check_score(trial)
        return bool(super()._retry(trial))

    def _check_consecutive_failures(self) -> None:
        self.check_failures()

    def _check_objective_found(self, metrics: Mapping[str, float]) -> None:
        if self.needs_objective():
            super()._check_objective_found(metrics)


class _Display(stock_oracle.Display):
    """Calls a trial by its id, as the table does. keras-tuner counts from one instead."""

    begun: Show
    ended: Show

    def on_trial_begin(self, trial: Trial) -> None:
        def report() -> None:
            print(f"\nSearch: Running Trial #{trial.trial_id}\n")
            self.show_hyperparameter_table(trial)
            print()

        if self.verbose >= 1:
            self.trial_number[trial.trial_id] = trial.trial_id
            self.trial_start[trial.trial_id] = now = datetime.now()
            self.search_start: datetime | None = self.search_start or now
            self.begun(trial, report)

    def on_trial_end(self, trial: Trial) -> None:
        stock_report = super().on_trial_end
        if self.verbose >= 1:
            self.ended(trial, lambda: stock_report(trial))


class HyperbandHooks(keras_tuner.oracles.HyperbandOracle):
    """Hyperband's brackets."""

    Bracket = dict[str, Any]

    @property
    def brackets(self) -> list[Bracket]:
        """The open ones. Each has "rounds" of entries with an "id" and a "past_id"."""
        brackets: list[HyperbandHooks.Bracket] = self._brackets
        return brackets

    def planned_size(self, bracket: Bracket, round_number: int) -> int:
        """Returns how many trials a round is meant to have."""
        return self._get_size(bracket["bracket_num"], round_number)

    def round_size(self, bracket_number: int, planned: int) -> int:
        """Returns how many trials a round takes, where Hyperband has `planned`."""
        raise NotImplementedError

    def is_settled(self, bracket: Bracket) -> bool:
        """Tells whether a bracket that is full may be closed."""
        raise NotImplementedError

    def _get_size(self, bracket_num: int, round_num: int) -> int:
        return self.round_size(bracket_num, super()._get_size(bracket_num, round_num))

    def _remove_completed_brackets(self) -> None:
        before = self.brackets
        super()._remove_completed_brackets()
        self._brackets = [one for one in before if one in self.brackets or not self.is_settled(one)]


class ExactValueHooks(keras_tuner.Oracle):
    """For an algorithm that need not propose as keras-tuner does: two of its slips, put right."""

    def _duplicate(self, values: Mapping[str, Any]) -> bool:
        # A running trial takes the default of whatever has been declared since it started.
        defaults = {hp.name: hp.default for hp in self.hyperparameters.space if hp.name in values}
        running = (trial.hyperparameters.values for trial in self.ongoing_trials.values())
        return super()._duplicate(values) or any(defaults | one == values for one in running)

    def _record_values(self, trial: Trial) -> None:
        # Of a name that is declared under several conditions, keras-tuner drops the value for the
        # sake of the inactive ones, and then draws another at random.
        hp = trial.hyperparameters
        complete = hp.ensure_active_values

        def complete_and_keep() -> None:
            chosen = dict(hp.values)
            complete()
            hp.values.update({name: one for name, one in chosen.items() if hp.is_active(name)})

        with patched(hp, "ensure_active_values", complete_and_keep):
            super()._record_values(trial)


class TunerHooks(keras_tuner.Tuner):
    """Stands directly above `keras_tuner.Tuner`."""

    def _open_project(self) -> None:
        """Finds the search space, during construction, where there is no tuner to reload."""
        raise NotImplementedError

    def _populate_initial_space(self) -> None:
        self._open_project()

    def _try_build(self, hp: keras_tuner.HyperParameters) -> Any:
        with patched(keras.backend, "clear_session", keras_state.clear_session):
            return super()._try_build(hp)


def deleting_nothing() -> contextlib.AbstractContextManager[None]:
    """Keeps a tuner's constructor from deleting the project for `overwrite=True`."""
    return patched(stock_io, "rmtree", lambda path: None)


@contextlib.contextmanager
def naming_damaged_checkpoints() -> Iterator[None]:
    """Makes a trial's files that cannot be loaded an error that names the file and the remedy."""
    load_weights, load_json = keras.Model.load_weights, utils.load_json
    remedy = "Restore it, or delete the trial's folder to go on without that trial."

    def missing(path: Any) -> MissingFileError:
        return MissingFileError(
            f"{path} is missing: it was deleted, or the trial never saved it. Restore it, or train "
            "the model again from the trial's hyperparameters."
        )

    def load_or_explain(model: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load_weights(model, filepath, *args, **kwargs)
        except OSError as error:
            if Path(filepath).name != CHECKPOINT_FILE:
                raise
            if isinstance(error, FileNotFoundError):
                raise missing(filepath) from error
            raise ProjectError(f"{filepath} is damaged ({error}). {remedy}") from error

    def read_or_explain(path: Any) -> Any:
        if Path(path).name != _BUILD_CONFIG_FILE:
            return load_json(path)
        if not os.path.exists(path):
            raise missing(path)
        with files.reading_json(path, remedy) as config:
            return config

    with (
        patched(keras.Model, "load_weights", load_or_explain),
        patched(utils, "load_json", read_or_explain),
    ):
        yield


def tuner_file(tuner: keras_tuner.Tuner) -> str:
    """Returns the path of a tuner's own state."""
    path: str = tuner._get_tuner_fname()
    return path


def checks_models(tuner: keras_tuner.Tuner) -> bool:
    """Tells whether trials go through keras-tuner's own `run_trial`, which takes only Keras 3."""
    return str(tuner.run_trial.__module__).startswith("keras_tuner.")


def trains_as_stock(tuner: keras_tuner.Tuner) -> bool:
    """Tells whether the arguments of `search` reach `Model.fit` with no user's code between."""
    steps = [tuner.run_trial, tuner._build_and_fit_model, getattr(tuner.hypermodel, "fit", None)]
    return all(getattr(step, "__module__", "").startswith("keras_tuner.") for step in steps)


# What runs in a trial's process.


def explore_space(tuner: keras_tuner.Tuner) -> None:
    """Builds the hypermodel until every conditional scope has been active."""
    keras_tuner.Tuner._populate_initial_space(tuner)


def run_and_report(
    tuner: keras_tuner.Tuner,
    trial: Trial,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    check_results: bool,
) -> None:
    """Calls `run_trial` and gives its results to the oracle. Files are replaced in one step."""
    save_in_place = tuner_utils.SaveBestEpoch._save_model

    def save_checkpoint(callback: Any) -> None:
        if getattr(callback.model.save_weights, "__func__", None) is _SAVE_WEIGHTS:
            with (
                files.replacing(callback.filepath) as partial,
                patched(callback, "filepath", os.fspath(partial)),
            ):
                save_in_place(callback)
            return
        # A model's own method may derive other names from this one, so it gets the real one.
        try:
            save_in_place(callback)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            raise files.cannot_write(callback.filepath, error) from error

    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(tuner_utils.SaveBestEpoch, "_save_model", save_checkpoint))
        stack.enter_context(naming_damaged_checkpoints())
        stack.enter_context(patched(utils, "save_json", files.write_json))
        if not check_results:
            stack.enter_context(patched(tuner_utils, "validate_trial_results", lambda *_: None))
        tuner._run_and_update_trial(trial, *args, **kwargs)


@contextlib.contextmanager
def on_declaration(hp: keras_tuner.HyperParameters, notify: Callable[[], None]) -> Iterator[None]:
    """Calls `notify` each time that a new hyperparameter is declared on `hp`."""
    register = keras_tuner.HyperParameters._register

    def register_and_notify(self: Any, *args: Any, **kwargs: Any) -> Any:
        value = register(self, *args, **kwargs)
        if self is hp:
            notify()
        return value

    with patched(keras_tuner.HyperParameters, "_register", register_and_notify):
        yield
