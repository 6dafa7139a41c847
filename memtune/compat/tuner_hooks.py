"""The private names of keras-tuner's tuner that memtune uses to build models and run trials."""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune.compat import keras_2, keras_files, keras_state, tuner_files
from memtune.compat.features import Feature
from memtune.core.patching import patched
from memtune.errors import MemtuneError

# keras-tuner imports this in every trial on TensorFlow. From here, the fork server does it once.
if keras.config.backend() == "tensorflow":
    if _problem := keras_2.why_missing("tensorflow"):
        raise MemtuneError(_problem)
    import tensorboard.plugins.hparams.api  # noqa: F401

_TUNER_UTILS = "keras_tuner.src.engine.tuner_utils"

SPACE = keras_tuner.HyperParameters()  # Only an instance has what its constructor sets.

TRIALS = Feature(
    "build and train a tuner's models under the budget",
    ("keras_tuner:Tuner._populate_initial_space", "keras_tuner:Tuner._run_and_update_trial"),
)
SETTINGS = Feature(
    "keep Keras's settings when keras-tuner builds a model",
    ("keras_tuner:Tuner._try_build",),
    "The dtype policy is reset before each build, as in keras-tuner, so set it inside build.",
)
DATA_CHECK = Feature(
    "check before the search that the training data fits the budget",
    ("keras_tuner:Tuner._build_and_fit_model",),
    "If it does not, each trial is pruned instead.",
)
DECLARATIONS = Feature(
    "learn of each hyperparameter as a trial declares it",
    ("keras_tuner:HyperParameters._register",),
    "Those that only a killed trial declared stay out of the search space.",
)
READINGS = Feature(
    "learn which hyperparameters a trial reads",
    (
        "keras_tuner:HyperParameters._retrieve",
        "keras_tuner:HyperParameters._get_name",
        f"{__name__}:SPACE._hps",
    ),
)
ANY_RESULT = Feature(
    "accept any result from a trial whose only objective is memory",
    (f"{_TUNER_UTILS}:validate_trial_results",),
    "Such a trial must return a number or a History.",
)
SPARSE_HISTORY = Feature(
    "find the best epoch of a fit that does not validate after every epoch",
    (f"{_TUNER_UTILS}:_get_best_value_and_best_epoch_from_history",),
    "A trial that returns the History of such a fit fails, as in keras-tuner.",
)


def check() -> None:
    """Probes the hooks that trials use, so that a warning comes once and not from every trial.

    Raises:
        MemtuneError: If keras-tuner lacks one that a tuner cannot do without.
    """
    for_files = (tuner_files.CHECKPOINTS, tuner_files.BUILD_CONFIGS, keras_files.LOADING)
    for_space = (DECLARATIONS, READINGS)
    for feature in (TRIALS, SETTINGS, *for_space, ANY_RESULT, SPARSE_HISTORY, *for_files):
        feature.is_available()


def is_chief() -> bool:
    """Tells whether this process only serves the oracle to keras-tuner's workers."""
    has_chief = "KERASTUNER_ORACLE_IP" in os.environ
    return has_chief and "chief" in os.environ.get("KERASTUNER_TUNER_ID", "")


def is_worker() -> bool:
    """Tells whether this process runs trials for a chief."""
    return "KERASTUNER_ORACLE_IP" in os.environ and not is_chief()


class TunerHooks(keras_tuner.Tuner):
    """Overrides keras-tuner's private methods, for a subclass that defines `_open_project`."""

    _open_project: Callable[[], None]

    def _populate_initial_space(self) -> None:
        self._open_project()

    def _try_build(self, hp: keras_tuner.HyperParameters) -> Any:
        with patched(keras.backend, "clear_session", keras_state.clear_session):
            return super()._try_build(hp)


@contextlib.contextmanager
def using_project(
    tuner: keras_tuner.Tuner, oracle: keras_tuner.Oracle, directory: str
) -> Iterator[None]:
    """Within the block, a tuner has another oracle and another directory."""
    oracle._set_project_dir(directory, tuner.project_name)
    with patched(tuner, "oracle", oracle), patched(tuner, "directory", directory):
        yield


def checks_models(tuner: keras_tuner.Tuner) -> bool:
    """Tells whether trials go through keras-tuner's own `run_trial`, which takes only Keras 3."""
    return str(tuner.run_trial.__module__).startswith("keras_tuner.")


def passes_arguments_to_fit(tuner: keras_tuner.Tuner) -> bool:
    """Tells whether the arguments of `search` reach `Model.fit` with no user's code between."""
    if not DATA_CHECK.is_available():
        return False
    steps = [tuner.run_trial, tuner._build_and_fit_model, getattr(tuner.hypermodel, "fit", None)]
    return all(getattr(step, "__module__", "").startswith("keras_tuner.") for step in steps)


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
    with (
        tuner_files.replacing_files(),
        tuner_files.naming_damaged_files(),
        contextlib.nullcontext() if check_results else _accepting_any_result(),
    ):
        tuner._run_and_update_trial(trial, *args, **kwargs)


def _accepting_any_result() -> contextlib.AbstractContextManager[None]:
    if ANY_RESULT.missing:
        return contextlib.nullcontext()
    return patched(pkgutil.resolve_name(_TUNER_UTILS), "validate_trial_results", lambda *_: None)


def reading_histories(
    epochs_of: Callable[[Any], dict[int, dict[str, Any]]],
) -> contextlib.AbstractContextManager[None]:
    """Has keras-tuner take a `History`'s best epoch from among those that have the objective.

    A `History` has no gaps where a metric was missing, so keras-tuner would match its values with
    the wrong epochs, and then fail.

    Args:
        epochs_of: Returns the logs of each epoch of a `History`, by their place in it.
    """
    if SPARSE_HISTORY.missing:
        return contextlib.nullcontext()
    utils = pkgutil.resolve_name(_TUNER_UTILS)
    find_best = utils._get_best_value_and_best_epoch_from_history

    def find_best_of_scored(history: Any, objective: keras_tuner.Objective) -> Any:
        epochs = epochs_of(history)
        scored = {place: logs for place, logs in epochs.items() if objective.has_value(logs)}
        if len(scored) in (0, len(epochs)):
            return find_best(history, objective)
        names = set.intersection(*map(set, scored.values()))
        dense = keras.callbacks.History()
        dense.history = {name: [logs[name] for logs in scored.values()] for name in sorted(names)}
        metrics, index = find_best(dense, objective)
        return metrics, list(scored)[index]

    return patched(utils, "_get_best_value_and_best_epoch_from_history", find_best_of_scored)


def on_declaration(
    hp: keras_tuner.HyperParameters, notify: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Within the block, calls `notify` each time that a new hyperparameter is declared on `hp`."""
    if DECLARATIONS.missing:
        return contextlib.nullcontext()
    register = keras_tuner.HyperParameters._register

    def register_and_notify(self: Any, *args: Any, **kwargs: Any) -> Any:
        value = register(self, *args, **kwargs)
        if self is hp:
            notify()
        return value

    return patched(keras_tuner.HyperParameters, "_register", register_and_notify)


def before_declaring(
    hp: keras_tuner.HyperParameters, notify: Callable[[Any], None]
) -> contextlib.AbstractContextManager[None]:
    """Within the block, calls `notify` with each declaration on `hp`, even a repeated one."""
    retrieve = keras_tuner.HyperParameters._retrieve

    def notify_and_retrieve(self: Any, declared: Any) -> Any:
        if self is hp:
            notify(declared)
        return retrieve(self, declared)

    return patched(keras_tuner.HyperParameters, "_retrieve", notify_and_retrieve)


@contextlib.contextmanager
def on_reading(hp: keras_tuner.HyperParameters, notify: Callable[[str], None]) -> Iterator[None]:
    """Within the block, calls `notify` with the name of each value that `hp` hands out."""

    def notifying(method: str, name_of: Callable[[Any], str]) -> Any:
        read = getattr(keras_tuner.HyperParameters, method)

        def read_and_notify(self: Any, name: Any) -> Any:
            value = read(self, name)
            if self is hp and value is not None:
                notify(name_of(name))
            return value

        return patched(keras_tuner.HyperParameters, method, read_and_notify)

    with notifying("_retrieve", lambda declared: declared.name), notifying("get", hp._get_name):
        yield


def replace_space(hp: keras_tuner.HyperParameters, declarations: list[Any]) -> None:
    """Gives `hp` other declarations, and leaves its values and its open scopes as they are."""
    hp.space[:] = [type(one).from_config(one.get_config()) for one in declarations]
    hp._hps.clear()
    for one in hp.space:
        hp._hps[one.name].append(one)
