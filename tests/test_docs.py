"""The manual's code runs."""

import re

import keras_tuner
import pytest

import memtune
from tests.support import ROOT, build_small, classifier, digits

PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page):
    x, y = digits()
    names = {"memtune": memtune, "keras_tuner": keras_tuner, "x": x, "y": y}
    names |= {"build_model": build_small, "build": classifier}
    before = set(names)
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
    assert set(names) - before - {"__builtins__"}
