"""The Python blocks of the README and the manual run."""

import pytest

from tests.support import ROOT, code_of, run_script

# `on_cluster.py` runs the page that needs a cluster.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text() and page.stem != "cluster"
]
# These only run a trial or two, so starting a new interpreter would take most of their time.
SHORT_PAGES = [page for page in PAGES if page.stem in ("figures", "moving", "project-directory")]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in SHORT_PAGES], ids=lambda page: page.name
)
def test_a_pages_blocks_run_in_order(page):
    source = code_of(page).replace("max_trials=20", "max_trials=2") + "\nprint('The end.')"
    assert run_script(source, env={"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}).endswith(
        "The end.\n"
    )


@pytest.mark.parametrize("page", SHORT_PAGES, ids=lambda page: page.name)
def test_a_short_pages_search_completes(page):
    names = {}
    exec(code_of(page), names)
    tuner = names["tuner"]
    assert list(tuner.memory_table().status) == ["completed"] * tuner.oracle.max_trials
