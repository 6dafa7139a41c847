"""Timing a call."""

import time

import pytest

from memtune.meters import latency


class FakeClock:
    """Each call takes 13 ms in the first second, and 10 ms afterwards."""

    def __init__(self, monkeypatch, busy_until=0):
        self.now = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(time, "process_time", lambda: 0)
        monkeypatch.setattr(time, "sleep", self.advance)
        monkeypatch.setattr(latency.psutil, "cpu_percent", lambda: 90 * (self.now < busy_until))

    def advance(self, seconds):
        self.now += seconds

    def call(self):
        self.advance(0.013 if self.now < 1 else 0.010)


@pytest.mark.parametrize(("limit", "expected"), [(None, 13), (20, 13), (12, 10), (5, 13)])
def test_only_a_result_just_over_the_limit_is_measured_again(monkeypatch, limit, expected):
    result = latency.measure(FakeClock(monkeypatch).call, limit)
    assert result.milliseconds == pytest.approx(expected)


@pytest.mark.parametrize(("busy_until", "was_busy"), [(1, False), (100, True)])
def test_it_waits_for_a_busy_machine_but_not_for_ever(monkeypatch, busy_until, was_busy):
    result = latency.measure(FakeClock(monkeypatch, busy_until).call)
    assert (result.milliseconds, result.was_busy) == (pytest.approx(10), was_busy)
