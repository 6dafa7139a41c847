"""Every score is a measured one, and one rule ranks them wherever a best trial is named."""

import json
import shutil
from pathlib import Path

import keras_tuner
import optuna
import pytest

import memtune
from memtune.reporting.project import Project
from memtune.reporting.view import View
from tests.support import Scripted, run_cases, touch, tuner_for
from tests.tuning.curves import QUALITY, Curves, Loop, endings, hang_if, spend, tuner_of

PROJECT = Path("untitled_project")


def playing(trials, base=memtune.Tuner, score=max):
    """Returns a tuner class whose trials report these folds' epochs. At a `None`, one stalls."""

    class Playing(base):
        def run_trial(self, trial, **kwargs):
            folds = trials[trial.hyperparameters["case"]]
            for fold in folds:
                model = keras_tuner.HyperParameters()  # Any object tells the folds apart.
                for epoch, one in enumerate(fold):
                    hang_if(one is None)
                    self.on_epoch_end(trial, model, epoch, {"val_quality": one})
            return sum(map(score, folds)) / len(folds)

    return Playing


def play(trials, score=max, isolation="inline", **options):
    oracle = Scripted(range(len(trials)), objective=QUALITY)
    tuner = playing(trials, score=score)(oracle, predict=False, isolation=isolation, **options)
    tuner.search(verbose=0)
    return tuner


class Above(optuna.pruners.BasePruner):
    """Stops a trial as soon as it scores so much."""

    def __init__(self, score):
        self.score = score

    def prune(self, study, trial):
        return trial.intermediate_values[trial.last_step] >= self.score


def order(tuner):
    return [hp["case"] for hp in tuner.get_best_hyperparameters(9)]


FOLDS = [[[0.5, 0.8], [0.6, 0.6]], [[0.9, 0.9, 0.9], [0.1, 0.1]], [[0.4, 0.4], [0.4, 0.4]]]


def test_one_easy_fold_ranks_last_everywhere_and_keeps_its_own_score(capsys):
    play(FOLDS, isolation="process", stop_early=Above(0.9))
    tuner = play(FOLDS)
    assert list(tuner.memory_table().score) == [0.7, 0.9, 0.4]
    assert order(tuner) == [0, 2, 1]
    project = Project.read(PROJECT)
    assert project.best_id == "0000"
    assert "0000" in list(tuner.pareto_front().trial_id)
    assert "0000" in View.of(project.trials, project.objective).front()
    tuner.memory_summary()
    assert "0000*" in capsys.readouterr().out

    (PROJECT / "trial_0001/memtune.json").unlink()
    assert order(play(FOLDS)) == [0, 2, 1]
    assert Project.read(PROJECT).best_id == "0000"


def test_no_algorithm_takes_such_a_trial_for_the_best():
    class Reading(Scripted):
        def populate_space(self, trial_id):
            self.seen = sorted(self.trials, key=lambda one: self.trials[one].score)
            return super().populate_space(trial_id)

    oracle = Reading(range(3), objective=QUALITY)
    playing(FOLDS)(oracle, stop_early=Above(0.9), isolation="inline").search(verbose=0)
    assert oracle.seen == ["0001", "0002", "0000"]

    hp = keras_tuner.HyperParameters()
    hp.Choice("case", [0, 1])
    options = {"hyperparameters": hp, "max_trials": 2, "overwrite": True, "stop_early": Above(0.9)}
    tuner = playing(FOLDS, memtune.OptunaSearch)(objective=QUALITY, isolation="inline", **options)
    for case in (0, 1):
        tuner.study.enqueue_trial({"case": case})
    tuner.search(verbose=0)
    assert tuner.study.best_value == 0.7


def test_a_score_that_format_2_shifted_is_put_back_as_it_was_measured():
    play(FOLDS[:2], stop_early=Above(0.9))
    for path in PROJECT.glob("trial_*/memtune.json"):
        record = json.loads(path.read_text())
        del record["score_formulas"], record["scored_fits"]
        if record["status"] == "stopped":
            record["scored_executions"] = None
            record["message"] += (
                " That was 0.9, and is corrected by -0.1, since the same executions of trial 0000 "
                "gave 0.8 and it returned 0.7."
            )
        path.write_text(json.dumps(record | {"format": 2}))
    saved = PROJECT / "trial_0001/trial.json"
    saved.write_text(saved.read_text().replace("0.9", "0.8"))
    assert list(memtune.load_table(PROJECT).score) == [0.7, 0.9]
    tuner = play(FOLDS[:2])
    assert order(tuner) == [0, 1]
    assert json.loads(saved.read_text())["score"] == 0.9
    assert "corrected" not in tuner.memory_table().message[1]


def test_where_the_last_epoch_counts_a_slow_winner_finishes_and_a_hopeless_trial_does_not():
    overfits = [0.7, 0.9, 0.9, 0.8, 0.7, 0.6, 0.5, 0.5]
    slow, hopeless = [epoch / 10 for epoch in range(8)], [0.1] * 8
    tuner = play([[overfits], [slow], [hopeless]], lambda fold: fold[-1], stop_early=True)
    assert list(tuner.memory_table().epochs_trained) == [8, 8, 3]
    assert order(tuner) == [1, 0, 2]


def test_a_first_fold_that_beats_the_leaders_score_is_not_stopped():
    folds = [(0.9, 0.5), (0.1, 0.1), (0.8, 0.8)]
    tuner = play([[[one] * 4 for one in trial] for trial in folds], stop_early=True)
    assert list(tuner.memory_table().epochs_trained) == [8, 3, 8]
    assert list(tuner.memory_table().score) == [0.7, 0.1, 0.8]


def test_keep_checkpoints_keeps_the_weights_of_the_trial_that_ranks_first():
    hypermodel = Loop(lambda level, epoch: level)
    options = {"stop_early": Above(0.9), "executions_per_trial": 2, "keep_checkpoints": 1}
    tuner = tuner_of([0.9, 0.5], hypermodel, isolation="inline", **options)
    tuner.search(epochs=2, verbose=0)
    assert order(tuner) == [0.5, 0.9]
    assert tuner.get_best_models()[0].mark == 1


@pytest.mark.usefixtures("fast_clock")
def test_an_unfinished_execution_counts_if_the_saved_weights_are_its_own():
    def curve(level, epoch):
        is_second = Path("first").exists()
        if epoch == 2:
            Path("first").touch()
            hang_if(is_second)
        return (epoch + 5) if is_second else 2 - epoch

    tuner = tuner_of([0.5], Loop(curve), trial_timeout="1h", executions_per_trial=2)
    tuner.search(epochs=3, verbose=0)
    assert endings(tuner) == [("stopped", "timeout", 5)]
    assert (tuner.memory_table().score[0], tuner.get_best_models()[0].mark) == ((2 + 6) / 2, 2)


@pytest.mark.usefixtures("fast_clock")
def test_trial_timeout_keeps_finished_epochs_and_fails_a_trial_without_any():
    tuner = play(
        [[[0.8, 0.5]], [[0.9, 0.2, None]], [[None]]], trial_timeout="1h", isolation="process"
    )
    assert endings(tuner)[1:] == [("stopped", "timeout", 2), ("failed", "timeout", 0)]
    assert list(tuner.memory_table().score[:2]) == [0.8, 0.9]
    assert tuner.oracle.best_trial_id == "0001"


@pytest.mark.parametrize("isolation", ["process", "inline"])
@pytest.mark.usefixtures("fast_clock")
def test_a_fit_that_would_pass_trial_timeout_ends_with_its_best_weights(isolation):
    slow = Curves(lambda level, epoch: level - abs(epoch - 1), lambda level, epoch: spend(16))
    tuner = tuner_of([0.5], slow, trial_timeout="1h", isolation=isolation)
    tuner.search(epochs=1000, verbose=0)
    assert endings(tuner)[0][:2] == ("stopped", "timeout")
    assert (tuner.memory_table().score[0], tuner.get_best_models()[0].mark) == (0.5, 2)


@pytest.mark.usefixtures("fast_clock")
def test_hyperband_gives_another_trial_the_place_of_one_that_the_search_had_no_time_for():
    class Brackets(memtune.Hyperband):
        def run_trial(self, trial, **kwargs):
            values = trial.hyperparameters.values
            self.on_epoch_end(trial, None, 0, {"val_quality": values["x"]})
            hang_if(values["tuner/round"] == 1 and not Path("resumed").exists())
            return values["x"]

    def search(**options):
        hp = keras_tuner.HyperParameters()
        hp.Float("x", 0, 1)
        tuner = Brackets(None, QUALITY, 2, 2, hyperparameters=hp, seed=1, **options)
        tuner.search(verbose=0)
        return tuner.memory_table()

    search(search_timeout="1h")
    Path("resumed").touch()
    table = search(isolation="inline")
    promoted = table[table["hp_tuner/round"] == 1]
    assert list(promoted.status) == ["stopped", "completed"]
    assert promoted["hp_tuner/trial_id"].nunique() == 1


@pytest.mark.filterwarnings("ignore:.*memtune.json is damaged")
def test_a_trial_whose_record_is_lost_is_still_held_to_the_budget():
    def use(mib):
        return float(-mib * touch(mib)[0].item())

    run_cases(use, [200, 1], project_name="whole")
    for spoil in (Path.unlink, *(lambda path, x=x: path.write_text(x) for x in ("", "{}"))):
        shutil.copytree("whole", PROJECT, dirs_exist_ok=True)
        spoil(PROJECT / "trial_0000/memtune.json")
        assert order(tuner_for(use, [200, 1], max_ram_mb=100)) == [1]
        assert order(tuner_for(use, [200, 1], max_ram_mb=300)) == [200, 1]
