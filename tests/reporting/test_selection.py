"""`--where`, `--sort` and `--csv`, on a table of known figures."""

import csv
import io
import re

import pandas as pd
import pytest

from memtune.core.result import Reason, Status, TrialResult
from memtune.core.units import MIB
from memtune.reporting import selection, summary
from memtune.reporting.table import memory_table
from memtune.storage.records import SavedTrial


def on_gpu(gpu, ram, predicted, seconds, **more):
    sizes = {"peak_gpu_bytes": gpu, "peak_ram_bytes": ram, "predicted_gpu_bytes": predicted}
    sizes = {name: mib * MIB for name, mib in sizes.items()}
    return TrialResult(device="H100", predicted_ram_bytes=MIB, seconds=seconds, **sizes, **more)


PRUNED_EARLY = on_gpu(900, 20, 2000, 1.0, peak_is_lower_bound=True).ended_by(
    Reason.OVER_BUDGET, None
)
ON_CPU = TrialResult(
    device="cpu", peak_ram_bytes=2000 * MIB, predicted_ram_bytes=90 * MIB, seconds=9.0
)
TRIALS = [
    SavedTrial("8", Status.COMPLETED, 0.3, {"units": 16, "rate": 1 / 3}, on_gpu(300, 50, 400, 200)),
    SavedTrial("9", Status.PRUNED, None, {"units": 128, "rate": 0.1}, PRUNED_EARLY),
    SavedTrial("10", Status.COMPLETED, 0.1, {"units": 8, "rate": 0.1}, ON_CPU),
]


def chosen(*conditions, sort=None, trials=TRIALS):
    return " ".join(selection.select(memory_table(trials), conditions, sort, False).trial_id)


@pytest.mark.parametrize("spell", [str, str.upper, str.lower, str.title])
def test_every_printed_heading_sorts_in_any_letter_case(spell, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    summary.print_summary(TRIALS, "loss", None)
    headings = re.search(r"^trial .*", capsys.readouterr().out, re.MULTILINE)[0]
    headings = re.split(r"(?<!est\.) +", headings.strip())
    assert {heading: chosen(sort=spell(heading), trials=TRIALS[::-1]) for heading in headings} == {
        "trial": "8 9 10",
        "status": "10 8 9",
        "score": "10 8 9",
        "GPU": "8 9 10",
        "RAM": "9 8 10",
        "est. GPU": "8 9 10",
        "est. RAM": "9 8 10",
        "time": "9 10 8",
        "units": "10 8 9",
        "rate": "10 9 8",
    }


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("RAM<100", "8"),  # Trial 9 was pruned, and may need more.
        (" ram >= 1.5 GB", "10"),
        ("Gpu>500", "9"),
        ("pred.<500", "8 10"),
        ("PRED>100", "8 9"),
        ("time>5", "8 10"),
        ("Time>3m", "8"),
        ("trial>8", "9 10"),
        ("STATUS=Completed", "8 10"),
        ("status=pruned: over budget", "9"),
        ("reason = Over Budget", "9"),
        ("Score<0.2", "10"),
        ("Peak_RAM_MB<100", "8"),
        ("UNITS>8", "8 9"),
        ("hyperparameters=units=16 rate=0.3333", "8"),
        ("hyperparameters!=rate=0.1", "8"),
    ],
)
def test_a_condition_may_be_written_as_the_table_prints_it(condition, ids):
    assert chosen(condition) == ids
    assert chosen("score>9", condition, sort="trial") == ""


def test_a_hyperparameter_keeps_its_name():
    values = {"time": 1, "ram": 1, "Score": 1, "lr": 1, "LR": 2}
    trials = [SavedTrial("0", Status.COMPLETED, 0.5, values, ON_CPU)]
    with pytest.warns(UserWarning, match="'time' is taken to mean your hyperparameter.*seconds"):
        assert chosen("time=1", trials=trials) == "0"
    conditions = ["seconds=9", "ram=1", "Ram=1", "RAM=2000", "Score=1", "score=0.5", "LR=2"]
    assert chosen(*conditions, trials=trials) == "0"
    with pytest.raises(ValueError, match=r"could mean any of \['hp_lr', 'hp_LR'\]"):
        chosen("Lr=1", trials=trials)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("hyperparameters<units=8", "only by = or !="),
        ("hyperparameters=width=8", "no hyperparameter 'width'"),
        ("RAM<40%", "'40%' is not one"),
        ("tiem<1", "Did you mean 'time'"),
    ],
)
def test_a_condition_that_makes_no_sense_is_refused(condition, message):
    with pytest.raises(ValueError, match=message):
        chosen(condition)


def test_csv_spells_out_what_a_terminal_would_act_on_and_keeps_the_rest():
    values = {"a\x1b[2J": "\x1b]0;title\x07", "b": "\r\x9b\0\u202e", "c": "naïve\u00a0½"}
    record = TrialResult().ended_by(Reason.ERROR, "\x1b[1mError\n\tin line 1")
    text = selection.to_csv(memory_table([SavedTrial("0", Status.FAILED, None, values, record)]))
    [row] = csv.DictReader(io.StringIO(text))
    assert row["message"] == "Error\n\tin line 1"
    assert list(row.items())[-3:] == [
        ("hp_a\\x1b[2J", "\\x1b]0;title\\x07"),
        ("hp_b", "'\\r\\x9b\\x00\\u202e"),
        ("hp_c", values["c"]),
    ]


@pytest.mark.parametrize("name", ["plan", "score", "model_mb"])
def test_a_column_wins_over_a_hyperparameter_of_its_name_and_says_so(name):
    table = pd.DataFrame({"trial_id": ["0", "1"], name: [1, 2], f"hp_{name}": [2, 1]})
    with pytest.warns(UserWarning, match=f"mean the table's column.*write hp_{name}"):
        assert list(selection.select(table, [f"{name}=1"], None, False).trial_id) == ["0"]
    assert list(selection.select(table, [f"hp_{name}=1"], None, False).trial_id) == ["1"]


def test_a_cost_is_compared_in_its_units():
    table = pd.DataFrame({"trial_id": ["0", "1"], "model_mb": [0.1, 0.6], "latency_ms": [900, 3]})
    for condition, trial in (("model_mb<500KB", "0"), ("latency_ms<0.5s", "1")):
        assert list(selection.select(table, [condition], None, False).trial_id) == [trial]
