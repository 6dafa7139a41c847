"""Whether a need fits."""

import pytest

from memtune.budget.limits import Budget
from memtune.meters.gpu import Gpu

GPUS = (Gpu("GPU-a", "T4", 1000), Gpu("GPU-b", "T4", 1000))


@pytest.mark.parametrize(
    ("budget", "needs", "fits"),
    [
        (Budget(ram_bytes=100), {"ram": 100, "model": 100}, True),
        (Budget(ram_bytes=100), {"ram": 101}, False),
        (Budget(ram_bytes=100), {"model": 101}, False),
        (Budget(ram_bytes=100), {"ram": None, "gpus": [10**12]}, True),
        (Budget(ram_bytes=2**50), {"ram": 2**50 + 1}, False),
        (Budget(machine_bytes=100), {"model": 101}, False),
        (Budget(machine_bytes=100), {"ram": 101}, True),
        (Budget(GPUS, (0, 1), (500, 200)), {"gpus": [500, 200], "model": 500}, True),
        (Budget(GPUS, (0, 1), (500, 200)), {"gpus": [1, 201]}, False),
        (Budget(GPUS, (0, 1), ram_bytes=10), {"model": 1000}, True),
        (Budget(GPUS, (0, 1), (5000, 5000)), {"model": 1001}, False),
    ],
)
def test_each_need_is_compared_with_its_own_limit(budget, needs, fits):
    assert budget.fits(**needs) is fits
