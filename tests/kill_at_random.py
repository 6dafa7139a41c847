"""Kills whole searches at random moments, and checks that each resumes with nothing lost.

Usage: python -m tests.kill_at_random [KILLS] [SEED] [ISOLATION]

Each life of a search is a fork of this process, so that it costs no import. Its trials run inline
and do nothing but save a checkpoint, so that nearly every moment falls in the writing of a file.
"""

import gc
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import h5py
import keras
import keras_tuner

import memtune
from memtune.meters import heap

ALGORITHMS = {
    memtune.RandomSearch: {"max_trials": 16},
    memtune.GridSearch: {"max_trials": 16},
    memtune.Hyperband: {"max_epochs": 4, "factor": 2},
}


class Quick(keras_tuner.HyperModel):
    def build(self, hp):
        hp.Int("x", 0, 9999)
        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])

    def fit(self, hp, model, callbacks, **kwargs):
        for callback in callbacks:
            callback.set_model(model)
            callback.on_epoch_end(0, {})
        if hp["x"] % 4 == 0:
            raise MemoryError
        return float(hp["x"])


def search(algorithm, project, started, isolation):
    class Logging(algorithm):
        def on_trial_begin(self, trial):
            with open(f"{project}.starts", "a") as file:
                print(trial.trial_id, file=file)
            os.write(started, b"!")

    options = {"seed": 1, "project_name": project, "isolation": isolation}
    Logging(Quick(), **ALGORITHMS[algorithm], **options).search(verbose=0)


def live(algorithm, project, seconds, isolation):
    """Searches in a fork, which is killed that long after it starts a trial. True if it was."""
    heard, started = os.pipe()
    if not (pid := os.fork()):
        try:
            search(algorithm, project, started, isolation)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(started)
    if os.read(heard, 1) and seconds is not None:
        time.sleep(seconds)
        os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.close(heard)
    assert code in (0, -signal.SIGKILL), f"{project} did not resume"
    return code != 0


def finished_trials(project):
    """Reads every file, and returns the trials that are over."""
    for path in Path(project).rglob("[!.]*.json"):
        json.loads(path.read_text())
    for path in Path(project).rglob("[!.]*.h5"):
        h5py.File(path).close()
    trials = (json.loads(path.read_text()) for path in Path(project).glob("*/trial.json"))
    return {trial["trial_id"]: trial for trial in trials if trial["status"] != "RUNNING"}


def outcomes(project):
    trials = finished_trials(project)
    return {key: (one["status"], one["hyperparameters"]["values"]) for key, one in trials.items()}


def torment(algorithm, project, chance, most_kills, isolation):
    """Kills one search until it ends or `most_kills` are spent, and returns how often."""
    kills, finished, starts_file = 0, {}, Path(f"{project}.starts")
    while True:
        starts_file.write_text("")
        longest = 0.25 if isolation == "inline" else 1.5
        was_killed = live(
            algorithm,
            project,
            chance.uniform(0, longest) if kills < most_kills else None,
            isolation,
        )
        assert not finished.keys() & set(starts_file.read_text().split()), "a trial ran again"
        now = finished_trials(project)
        assert all(now.get(key) == trial for key, trial in finished.items()), "a trial was lost"
        kills, finished = kills + was_killed, now
        if not was_killed:
            assert not list(Path(project).rglob(".partial*")), "a partial file stayed"
            return kills


def main(kills=100, seed=0, isolation="inline"):
    # Or cleaning up between trials would take most of the time, and catch most of the kills.
    gc.freeze()
    heap.trim = lambda: None
    chance, done, searches = random.Random(int(seed)), 0, 0
    while done < int(kills):
        algorithm = list(ALGORITHMS)[searches % len(ALGORITHMS)]
        undisturbed, project = algorithm.__name__, f"killed{searches}"
        if not os.path.exists(undisturbed):
            live(algorithm, undisturbed, None, isolation)
        done += torment(algorithm, project, chance, min(4, int(kills) - done), isolation)
        searches += 1
        ours, expected = outcomes(project), outcomes(undisturbed)
        if all(status != "FAILED" for status, _ in ours.values()):  # Three kills in one trial.
            assert ours == expected, f"{project} took another course"
    print(f"{done} kills in {searches} searches: each resumed, and no trial was lost or run again")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*sys.argv[1:])
