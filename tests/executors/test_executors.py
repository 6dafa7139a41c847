"""The executors of this machine keep the contract. `on_cluster.py` holds Ray's to it."""

import pytest

from memtune import backends
from memtune.budget.request import BudgetRequest
from memtune.executors.inline import InlineExecutor
from memtune.executors.local import LocalExecutor
from tests.executors.contract import ExecutorContract


class TestOnThisMachine(ExecutorContract):
    @pytest.fixture(params=["inline", "one slot", "two slots"])
    def make_executor(self, request):
        def make(**sizes):
            backend = backends.current()
            budget = BudgetRequest.parse(**sizes).resolve(backend)
            if request.param == "inline":
                return InlineExecutor(backend, budget)
            return LocalExecutor(backend, budget, slots=1 if request.param == "one slot" else 2)

        return make
