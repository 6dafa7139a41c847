"""`cluster="ray"`, where no cluster is needed. `on_cluster.py` has the tests that need one."""

import importlib.util
import subprocess
import sys

import pytest

import memtune
from memtune.budget.request import BudgetRequest
from tests import private_network
from tests.support import MIB, ROOT, build_small, digits

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra ray")
GIB = 1024 * MIB


@needs_ray
@pytest.mark.timeout(900)
def test_on_a_real_cluster_of_two_nodes():
    if reason := private_network.why_not():
        pytest.skip(f"Ray needs a network namespace of its own, and none can be made: {reason}")
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--durations=8",
        "tests/executors/on_cluster.py",
    ]
    subprocess.run([sys.executable, private_network.__file__, *inner], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "slurm"}, 'cluster takes "ray" or None'),
        ({"cluster": "ray", "isolation": "inline"}, 'needs isolation="process"'),
        ({"cluster": "ray", "gpus": [0]}, "Ray chooses the GPUs"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        memtune.Tuner(build_small, "loss", **options)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match='extra "ray"'):
        memtune.Tuner(build_small, "loss", cluster="ray")


@needs_ray
def test_a_search_never_starts_a_cluster_by_itself():
    tuner = memtune.Tuner(build_small, "loss", cluster="ray")
    with pytest.raises(memtune.MemtuneError, match=r"ray\.init"):
        tuner.search(*digits())


@needs_ray
@pytest.mark.parametrize(
    ("options", "most", "cpus", "share", "memory_mib", "at_once"),
    [
        ({}, None, 8, 1.0, 0, 3),
        ({"max_gpu_mb": 4352}, None, 2, 0.3125, 0, 9),
        ({"max_gpu_mb": 4352}, 2, 8, 0.3125, 0, 2),
        ({"max_gpu_mb": 1, "max_ram_mb": "15GB"}, None, 4, 0.125, 15 * 1024 + 128, 4),
        ({"max_gpu_mb": 896, "gpus": []}, None, 1, 0.0, 1024, 28),
    ],
)
def test_what_ray_is_asked_for(options, most, cpus, share, memory_mib, at_once):
    from memtune.executors.ray.resources import Node, Resources

    nodes = [
        Node(16, 2, 32 * GIB, 48 * GIB, 16 * GIB),
        Node(8, 1, 32 * GIB, 48 * GIB, 24 * GIB),
        Node(4, 0, 8 * GIB, 12 * GIB, None),
    ]
    claim = Resources.of(BudgetRequest.parse(**options), nodes, most)
    smallest_node = 8 if share else 4
    assert claim == Resources(cpus, share, memory_mib * MIB, at_once, smallest_node)
    assert claim.for_timing().as_options() == {
        "num_cpus": smallest_node,
        "num_gpus": 1 if share else 0,
        "memory": memory_mib * MIB,
    }
    with pytest.raises(memtune.BudgetError, match="smallest GPU has 16384 MiB"):
        Resources.of(BudgetRequest.parse(max_gpu_mb="20GB"), nodes, most)
