from tests.support import ROOT, run_script


def test_the_one_line_swap():
    output = run_script((ROOT / "examples" / "one_line_swap.py").read_text())
    assert "2 completed, 1 pruned" in output
    assert "Best: {'units': 256}" in output
