"""A report holds an error's type and message, and nothing else of the user's machine or code."""

import base64
import html
import json
import os
import re
import shutil
import sys
import traceback
from pathlib import Path

import keras
import keras_tuner
import pytest

from memtune.cli import main
from memtune.reporting.sharing import clean, only_the_error
from tests.support import ROOT, only_on, scoring, tuner_for


def report_of(directory):
    """Returns the page's text, and that of its charts."""
    assert main(["report", os.path.abspath(directory), "-o", "shared.html"]) == 0
    page = Path("shared.html").read_text()
    picture = r"base64,([^\"]+)"
    charts = [base64.b64decode(one).decode() for one in re.findall(picture, page)]
    return html.unescape("\n".join([re.sub(picture, "", page), *charts]))


def assert_is_fit_to_share(page):
    for private in ("MADEUP", "Traceback", 'File "', os.getcwd(), str(ROOT), sys.prefix):
        assert private not in page
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]|\[\d*m", page)


def log_in(password):
    raise OSError(f"no entry\nto {os.path.abspath('vault.db')}")


def fail(case):
    if case == "chained":
        try:
            log_in(password="MADEUP1")
        except OSError as error:
            raise KeyError("no such user") from error
    elif case == "lines":
        log_in(
            password="MADEUP2",
        )
    elif case == "bold":
        keras.layers.Dense(2).build((None, 3)) or keras.layers.Reshape((5,))(keras.ops.ones((1, 3)))
    elif case == "url":
        raise ConnectionError("postgresql://me:MADEUP3@localhost/runs refused \x1b[1mus\x1b[0m\a")
    elif case == "crash":
        print("MADEUP4", flush=True)
        os.abort()
    return 1.0


def test_of_each_failure_only_the_error_is_shared():
    cases = ["chained", "lines", "bold", "url", "crash", os.path.abspath("data/train.csv")]
    tuner = tuner_for(fail, cases, oracle={"max_consecutive_failed_trials": 9})
    tuner.search(verbose=0)
    Path(tuner.project_dir, "trial_0005", "memtune.json").write_text("{")
    page = report_of(tuner.project_dir)
    assert_is_fit_to_share(page)
    for kept in (
        "<pre>KeyError: 'no such user'</pre>",
        "<pre>OSError: no entry\nto …vault.db</pre>",
        "<pre>ValueError: ",
        "<pre>ConnectionError: postgresql://***@localhost/runs refused us\\x07</pre>",
        "<pre>The process was ended by SIGABRT.</pre>",
        "<td>…train.csv</td>",
        "Warning: trial_0005/memtune.json is damaged",
    ):
        assert kept in page
    table = tuner.memory_table()
    assert "MADEUP4" in table.message[4]  # The user's own table keeps all of it.
    assert "\x1b" not in table.to_html()


def test_so_it_is_for_keras_tuners_projects_and_for_older_ones():
    plain = scoring(lambda hp: fail(hp.Fixed("case", "lines")), keras_tuner.RandomSearch)
    plain(max_trials=1, project_name="plain").search(verbose=0)
    message = json.loads(Path("plain/trial_0/trial.json").read_text())["message"]
    for name in ("format-1", "format-2"):
        shutil.copytree(ROOT / "tests" / "projects" / name, name)
        for file in ("trial.json", "memtune.json"):
            path = Path(name, "trial_0000", file)
            path.write_text(json.dumps({**json.loads(path.read_text()), "message": message}))
    for name in ("plain", "format-1", "format-2"):
        page = report_of(name)
        assert_is_fit_to_share(page)
        assert "<pre>OSError: no entry\nto …vault.db</pre>" in page


def in_a_group():
    try:
        log_in("MADEUP")
    except OSError as error:
        raise ExceptionGroup("all failed", [error]) from None


def in_a_worker():
    try:
        log_in("MADEUP")
    except OSError:
        raise RuntimeError(f"Caught it in worker 0.\nOriginal {traceback.format_exc()}") from None


def in_source():
    compile("key = 'MADEUP' +", "settings.py", "exec")


def in_a_graph():
    import tensorflow as tf

    tf.function(lambda: tf.gather([1.0], tf.random.uniform([], 5, 9, "int32"), name="x"))()


def while_tracing():
    import tensorflow as tf

    @tf.function
    def step():
        log_in("MADEUP")

    step()


@pytest.mark.parametrize(
    ("raise_it", "first", "last"),
    [
        (in_a_group, "ExceptionGroup: all failed", "to …vault.db"),
        (in_a_worker, "RuntimeError: Caught it in worker 0.", "to …vault.db"),
        (in_source, "SyntaxError: invalid syntax", "invalid syntax"),
        pytest.param(in_a_graph, "tensorflow.", "]", marks=only_on("tensorflow")),
        pytest.param(while_tracing, "tensorflow.", "to …vault.db", marks=only_on("tensorflow")),
    ],
)
def test_source_lines_within_an_errors_own_message_go_too(raise_it, first, last):
    with pytest.raises(Exception, match=r"\w") as caught:
        raise_it()
    shown = clean(only_the_error("".join(traceback.format_exception(caught.value))))
    assert_is_fit_to_share(shown)
    assert shown.startswith(first)
    assert shown.endswith(last)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("No such file: '/home/Ann Lee/my data (1)/a b.csv'", "No such file: '…a b.csv'"),
        ("in /home/Ann Lee/runs/a.h5 and train/val", "in …a.h5 and train/val"),
        ("cannot list /home/ann", "cannot list ~"),
        ("PATH=/usr/bin:/opt/bin, at /a/b.py:12", "PATH=…bin:…bin, at …b.py:12"),
        (r"C:\Users\ann\a.csv or 'D:\\b\\c.csv' or \\host\d\e", "…a.csv or '…c.csv' or …e"),
        ("sqlite:////home/ann/a.db, file:///tmp/b", "sqlite:…a.db, file:…b"),
        ("mysql://ann:p@ss/w0rd@host/db", "mysql://***@host/db"),
        (
            "https://token@host/a.git https://host/a?key=1",
            "https://***@host/a.git https://host/a?***",
        ),
        ("{'password': 'abc'} Password: abc", "{'password': ***} Password: ***"),
        ("host=db password=abc user=ann", "host=db password=*** user=ann"),
        ("\x1b[38;5;1mred\x1b[0m \x1b]8;;file:///a\x1b\\link\r", "red link\\r"),
    ],
)
def test_paths_passwords_and_colours_go(text, shown):
    assert clean(text) == shown


@pytest.mark.parametrize(
    "text",
    ["1/2 a / b (a)/b ./a/b ../a ~/a </b>", "/job:localhost/device:GPU:0 dense/kernel gs://a/b"],
)
def test_other_slashes_stay(text):
    assert clean(text) == text
