"""What a trial does to plain data comes back, if trials run one at a time."""

import collections
import dataclasses
import itertools
import os
import signal
import time
import types
import warnings
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

import memtune
from tests.support import MIB, Scripted, build_small, digits, run_cases, tuner_for

BEST, GONE = 0.0, 1


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    case: int


class Tracker:
    __slots__ = ("best",)
    made = 0


def make_state():
    """Returns a function that changes every kind of variable, and one that reads them."""
    calls, counter, seeds = 0, itertools.count(10, 5), iter([7, 8, 9])
    rows, tally, last = [], collections.Counter(), collections.deque(maxlen=1)
    nested = {"alias": rows, "seen": set(), "old": 1, "by": collections.defaultdict(lambda: [0])}
    notes, tracker = types.SimpleNamespace(), Tracker()
    small, large = np.zeros(3), np.zeros(100_000)
    frame, scaler = pd.DataFrame({"a": [0]}), StandardScaler()

    class Counted:
        total = 0

    def count(seen=[]):  # noqa: B006
        nonlocal calls
        calls += 1
        seen.append(calls)
        count.runs = getattr(count, "runs", 0) + 1

    def change(case):
        count()
        Counted.total += case
        rows.append(Row(case))
        tally[case % 2] += next(counter) + next(seeds)
        last.append(calls)
        nested.pop("old", None)
        nested["seen"].add(case)
        nested["by"]["a"].append(case)
        notes.rows = rows
        notes.first = notes.second = [case]
        tracker.best = case
        small[case] = large[case] = calls
        frame.loc[len(frame)] = case
        scaler.partial_fit([[case]])
        return 0.0

    def read():
        aliases = nested["alias"] is notes.rows is rows, notes.first is notes.second
        arrays = small.tolist(), large.sum(), frame.a.tolist(), scaler.mean_.tolist()
        of_code = calls, count.__defaults__, count.runs, Counted.total
        return (
            aliases,
            arrays,
            of_code,
            next(counter),
            list(seeds),
            tally,
            last,
            nested,
            tracker.best,
        )

    return change, read


def test_every_kind_of_variable_ends_as_it_would_in_one_process():
    (change, read), (change_here, read_here) = make_state(), make_state()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert set(run_cases(change, [1, 2]).status) == {"completed"}
    change_here(1)
    change_here(2)
    assert read() == read_here()


def test_globals_come_back_from_trials_that_complete_raise_or_are_killed(monkeypatch):
    for name, value in {"BEST": 0.0, "GONE": 1, "NEW": None}.items():
        monkeypatch.setitem(globals(), name, value)
    del globals()["NEW"]
    saved = []

    def trial(score):
        global BEST, NEW, GONE
        if score > BEST:
            BEST, NEW = score, keras.ops.ones(2)
            saved.append(score)
        if score == 0.5:
            del GONE
            raise ValueError
        if score == 0.9:
            time.sleep(2)
            os.kill(os.getpid(), signal.SIGKILL)
        return score

    table = run_cases(trial, [0.5, 0.4, 0.9, 0.8])
    assert list(table.status) == ["failed", "completed"] * 2
    assert (BEST, saved, "GONE" in globals(), list(NEW)) == (0.9, [0.5, 0.9], False, [1, 1])


def test_a_search_with_keras_counts_as_keras_tuners_does_and_a_preview_changes_nothing():
    def search(kind, **options):
        builds, chosen = [], []

        class Epochs(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                self._count = getattr(self, "_count", 0) + 1

        epochs = Epochs()

        class Model(keras_tuner.HyperModel):
            def build(self, hp):
                builds.append(len(builds))
                return build_small(hp)

            def fit(self, hp, model, x, y, callbacks, **kwargs):
                chosen.append(hp)
                return model.fit(x, y, callbacks=[*callbacks, epochs], **kwargs)

        tuner = kind(Model(), "loss", max_trials=2, seed=1, overwrite=True)
        if kind is memtune.Tuner:
            tuner.preview(*digits(), num_samples=1, verbose=0)
        tuner.search(*digits(), verbose=0)
        return builds, [hp.values for hp in chosen], vars(epochs)["_count"]

    with warnings.catch_warnings(action="error", category=UserWarning):
        ours = search(memtune.Tuner)
    assert ours == search(keras_tuner.RandomSearch)


def test_a_best_score_comes_back_although_its_model_does_not():
    best, scores, model, kept = None, [], None, {}

    def trial(score):
        nonlocal best, model
        scores.append(score)
        if score == max(scores):
            model, kept["by the list"] = keras.Sequential(), score
        if best is None:
            best = 0
        if np.greater(score, best):
            best, model, kept["by a call"] = score, keras.Sequential(), score
        return 0.0

    with pytest.warns(UserWarning, match="is not plain data"):
        run_cases(trial, [0.5, 0.9, 0.1])
    assert kept == {"by the list": 0.9, "by a call": 0.9}


def test_a_variable_that_guards_work_comes_back_only_with_that_work():
    scale, words = keras.layers.Normalization(), keras.layers.TextVectorization()
    ready, mean, done, best, best_model, model, log = False, None, set(), None, None, None, None

    has_header = False

    def adapt_words():
        if "words" in done:
            return
        words.adapt(["a b"])
        done.add("words")

    def trial(score):
        nonlocal ready, mean, best, best_model, model, log, has_header
        if not has_header:
            Path("log.csv").write_text("score\n")
            has_header = True
        if not ready:
            keras.config.set_dtype_policy("mixed_bfloat16")
            ready = True
        if mean is None:
            mean = np.full((4, 1), 1000.0)
            scale.adapt(mean)
        adapt_words()
        if log is None:
            log = []
        if model is None:
            model = keras.Sequential()
        if best is None or score > best:
            best, best_model = score, model
        log.append((model.dtype_policy.name, float(scale(mean)[0, 0]), words.vocabulary_size()))
        return 0.0

    with pytest.warns(UserWarning, match="stays") as caught:
        run_cases(trial, [0.9, 0.1])
    assert log == [("mixed_bfloat16", 0, 4)] * 2
    assert (ready, mean, done, best, has_header) == (False, None, set(), 0.9, True)
    assert len([one for one in caught if "stays" in str(one.message)]) == 5


def test_data_past_the_limit_stays_together_with_its_labels():
    x, y = np.zeros((2, 130 * MIB), np.uint8), np.zeros(2)
    count, is_scaled = 0, False

    def trial(_):
        nonlocal count, is_scaled
        if not is_scaled:
            x[0, 0] = y[0] = is_scaled = True
        count += 1
        return float(x[0, 0] + y[0])

    with pytest.warns(UserWarning, match="stays") as caught:
        assert list(run_cases(trial, [0, 1]).score) == [2, 2]
    assert (x[0, 0], y[0], is_scaled, count) == (0, 0, False, 2)
    assert any("at most 256" in str(one.message) for one in caught)


def test_the_data_of_search_stays_as_it_was_passed_but_results_come_back():
    x, results = np.zeros(4), {}

    def trial(case, x, results):
        x += 1
        results[case] = x.sum()
        return 0.0

    with pytest.warns(UserWarning, match=r"changed args\[0\] in a separate process"):
        tuner_for(trial, [0, 1]).search(x, results=results, verbose=0)
    assert (x.sum(), results) == (0, {0: 4, 1: 4})


def test_parallel_trials_name_each_variable_that_they_change_once():
    rows, calls = [], 0

    class Keeping(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            nonlocal calls
            calls += 1
            rows.append(1)
            self.last = 1
            return 0.0

    with pytest.warns(UserWarning, match="one at a time") as caught:
        Keeping(Scripted([0, 1]), parallel=2).search(verbose=0)
    [text] = [str(one.message) for one in caught if "one at a time" in str(one.message)]
    assert (rows, calls) == ([], 0)
    assert [name in text for name in ("tuner.last", "rows (", "calls (")] == [True] * 3
