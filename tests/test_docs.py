"""The manual's code runs."""

import pytest

from tests.support import ROOT, code_of, run_script

# `on_cluster.py` runs the page that needs a cluster.
PAGES = [
    p
    for p in sorted(ROOT.glob("docs/*.md"))
    if "```python" in p.read_text() and p.stem != "cluster"
]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page):
    source = code_of(page).replace("max_trials=20", "max_trials=2") + "\nprint('The end.')"
    assert run_script(source, env={"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}).endswith(
        "The end.\n"
    )
