import time
import types

import pytest


@pytest.fixture
def fast_clock(tmp_path, monkeypatch):
    """Has the clock of every time limit also count the minutes that trials `spend`."""
    spent = tmp_path / "spent"
    spent.touch()

    def monotonic():
        return time.monotonic() + 60 * spent.stat().st_size

    monkeypatch.setattr("memtune.core.clock.time", types.SimpleNamespace(monotonic=monotonic))
