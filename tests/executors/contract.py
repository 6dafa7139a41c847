"""What every executor must do. A subclass gives the fixture `make_executor(**budget)`."""

import contextlib

import numpy as np
import pytest

from memtune.core.result import PrunedBeforeTraining, Reason, Status
from memtune.executors.retry import Attempt
from memtune.process.channel import Remote
from memtune.process.task import Task
from tests.support import MIB, touch


def fail(error):
    raise error


class ExecutorContract:
    def test_a_task_completes_with_its_value_and_its_peak(self, make_executor):
        task = Task(lambda x: float(x.sum() + touch(100).size), {"x": np.ones(2**17)})
        with make_executor(max_ram_mb=500) as executor:
            outcome = executor.run(task)
        result = outcome.result
        assert (outcome.value, outcome.error) == (2**17 + 100 * MIB, None)
        assert (result.status, result.reason, result.counts) == (Status.COMPLETED, None, True)
        assert result.peak_ram_bytes == pytest.approx(100 * MIB, abs=20 * MIB)

    def test_an_exception_is_an_outcome(self, make_executor):
        with make_executor() as executor:
            outcome = executor.run(Task(fail, {"error": KeyError("units")}))
        result = outcome.result
        assert (type(outcome.error), outcome.error.args) == (KeyError, ("units",))
        assert (result.status, result.reason, result.counts) == (Status.FAILED, Reason.ERROR, True)

    def test_a_task_over_the_budget_is_pruned(self, make_executor):
        with make_executor(max_ram_mb=100) as executor:
            result = executor.run(Task(lambda: touch(300).size, {})).result
        assert (result.status, result.reason) == (Status.PRUNED, Reason.OVER_BUDGET)
        assert (result.counts, result.ram_budget_bytes) == (False, 100 * MIB)

    def test_a_prediction_prunes_like_any_other_cause(self, make_executor):
        with make_executor() as executor:
            outcome = executor.run(Task(fail, {"error": PrunedBeforeTraining("Too large.")}))
        result = outcome.result
        assert (result.status, result.reason) == (Status.PRUNED, Reason.PREDICTED)
        assert (result.counts, result.message, outcome.error) == (False, "Too large.", None)

    def test_the_start_is_announced_with_its_budget_before_the_task_calls(self, make_executor):
        events = []
        task = Task(lambda caller: caller.call("append", "called"), {"caller": Remote(events)})
        with make_executor(max_ram_mb=400) as executor:
            run = executor.submit(task, Attempt(), lambda budget: events.append(budget.ram_bytes))
            assert events == []
            while run.outcome is None:
                executor.wait()
        assert events == [400 * MIB, "called"]

    def test_a_closed_run_has_no_outcome_and_holds_no_other_up(self, make_executor):
        with make_executor() as executor:
            with contextlib.closing(executor.submit(Task(int, {}), Attempt(), print)) as run:
                pass
            assert executor.run(Task(int, {})).value == 0
        assert run.outcome is None
