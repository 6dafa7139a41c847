"""The Python blocks of the README and the manual run as they are printed."""

import re

import pytest

from tests.support import ROOT, run_script

# `on_cluster.py` runs the page that needs a cluster.
CLUSTER_PAGE = ROOT / "docs" / "cluster.md"
# It calls `configure`, which needs a process whose backend has not started.
SCRIPTS_PAGE = ROOT / "docs" / "scripts.md"


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if code_of(page) and page not in (CLUSTER_PAGE, SCRIPTS_PAGE)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page):
    names = {"__name__": "__main__"}
    exec(code_of(page), names)
    if tuner := names.get("tuner"):  # A search returns even if some of its trials have failed.
        assert list(tuner.memory_table().score.notna()) == [True] * tuner.oracle.max_trials


def test_the_page_on_scripts_runs_as_a_script():
    output = run_script(code_of(SCRIPTS_PAGE), env={"PYTHONPATH": str(ROOT)})
    assert output.splitlines()[-1].startswith("{'loss': [")
