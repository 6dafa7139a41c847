"""What to ask Ray for, for each run."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import memtune
from memtune.budget.request import BudgetRequest
from memtune.core import overheads
from memtune.core.units import format_size
from memtune.errors import BudgetError, MemtuneError
from memtune.meters import devices
from memtune.meters.machine import Machine

_RAY_PRECISION = 10_000
_MOST_RUNS_A_GPU = 8
# Older versions of Ray would hide every GPU from a task that asks for none.
_SEE_THE_NODES_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


class Node(NamedTuple):
    """What Ray has to give on one node, and the real sizes that shares are of."""

    cpus: float
    gpus: float
    memory: float
    host_bytes: int
    gpu_bytes: int | None


def survey() -> list[Node]:
    """Looks at each living node that can run anything.

    Raises:
        MemtuneError: If there is none, or one has no memtune or another version of it.
    """
    listed = [one for one in ray.nodes() if one["Alive"] and one["Resources"].get("CPU")]
    look = ray.remote(num_cpus=0, max_retries=0)(_look)
    answers = []
    for one in listed:
        gpus = int(one["Resources"].get("GPU", 0))
        place = NodeAffinitySchedulingStrategy(one["NodeID"], soft=False)
        environment = _SEE_THE_NODES_GPUS if gpus else None
        answers.append(
            look.options(scheduling_strategy=place, runtime_env=environment).remote(gpus)
        )
    nodes = []
    for one, answer in zip(listed, answers, strict=True):
        try:
            version, *sizes = ray.get(answer)
        except (ray.exceptions.RayTaskError, ray.exceptions.RaySystemError) as error:
            version = f"none that works ({str(error).strip().splitlines()[-1]})"
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise MemtuneError(
                f"Ray cannot set up a task's environment on node {one['NodeManagerAddress']}. "
                f"Repair that node, or stop it. Ray says: {error}"
            ) from error
        except ray.exceptions.RayError:  # It has just been lost.
            continue
        if version != memtune.__version__:
            raise MemtuneError(
                other_version(one["NodeManagerAddress"], version, memtune.__version__)
            )
        has = (one["Resources"].get(name, 0) for name in ("CPU", "GPU", "memory"))
        nodes.append(Node(*has, *sizes))
    if not nodes:
        raise MemtuneError("The Ray cluster has no node with a CPU to give. Start a worker node.")
    return nodes


def other_version(address: str, theirs: str, callers: str) -> str:
    """Says that a node has another memtune than the caller."""
    return (
        f"The caller has memtune {callers}, and node {address} has {theirs}. Install the same "
        "packages on every node."
    )


def _look(gpus: int) -> tuple[str, int, int | None]:
    """Ray gives out the first `gpus` of those that the node's ``CUDA_VISIBLE_DEVICES`` names."""
    return memtune.__version__, Machine().total_bytes, devices.smallest_size(gpus) if gpus else None


@dataclass(frozen=True)
class Resources:
    """One run's resources, which are enough on whichever node Ray chooses.

    Attributes:
        gpu_share: Of one GPU; zero to run on the CPU.
        at_once: How many runs the cluster has room for.
        node_cpus: All the cores of the smallest node that can take a run.
    """

    cpus: int
    gpu_share: float
    memory_bytes: int
    at_once: int
    node_cpus: int

    @classmethod
    def of(cls, request: BudgetRequest, nodes: list[Node], most_at_once: int | None) -> Self:
        """Works a claim out, sharing the cores among as many runs as there will be.

        Raises:
            BudgetError: If no node could ever meet it, since Ray would wait for ever.
        """
        with_gpus = [node for node in nodes if node.gpus and request.gpus != ()]
        nodes = with_gpus or nodes
        share = _share_of_gpu(request, nodes) if with_gpus else 0.0
        sizes = [size for size in (request.max_ram, None if share else request.max_gpu) if size]
        largest_host = max(node.host_bytes for node in nodes)
        memory = min(
            (size.bytes_of(largest_host) + overheads.IDLE_PROCESS for size in sizes), default=0
        )
        rooms = {node: room for node in nodes if (room := _room(node, share, memory))}
        if not rooms:
            raise BudgetError(
                f"A trial needs {format_size(memory)} of a node's memory, and Ray gives out "
                f"at most {format_size(int(max(node.memory for node in nodes)))} on one. "
                "Lower the budget."
            )
        at_once = min(sum(rooms.get(node, 0) for node in nodes), most_at_once or math.inf)
        cores = min(sum(node.cpus for node in nodes) // at_once, *(node.cpus for node in rooms))
        while cores > 1 and sum(min(rooms.get(n, 0), n.cpus // cores) for n in nodes) < at_once:
            cores -= 1
        whole = int(min(node.cpus for node in rooms))
        return cls(max(1, int(cores)), share, memory, int(at_once), max(1, whole))

    def for_timing(self) -> Self:
        """Returns the claim of a run that needs a node's cores and a GPU to itself."""
        return dataclasses.replace(self, cpus=self.node_cpus, gpu_share=math.ceil(self.gpu_share))

    def as_options(self) -> dict[str, Any]:
        """Returns it as Ray takes it."""
        return {"num_cpus": self.cpus, "num_gpus": self.gpu_share, "memory": self.memory_bytes}


def _share_of_gpu(request: BudgetRequest, nodes: list[Node]) -> float:
    sizes = [node.gpu_bytes or 0 for node in nodes]
    if request.max_gpu is None or not (smallest := min(sizes)):
        return 1.0
    if (limit := request.max_gpu.bytes_of(smallest)) > smallest:
        raise BudgetError(
            f"max_gpu_mb is {format_size(limit)}, and the cluster's smallest GPU has "
            f'{format_size(smallest)}. Lower it, or give a share such as "90%".'
        )
    share = max((limit + overheads.LARGE_GPU_CONTEXT) / smallest, 1 / _MOST_RUNS_A_GPU)
    return min(1.0, math.ceil(share * _RAY_PRECISION) / _RAY_PRECISION)


def _room(node: Node, gpu_share: float, memory: int) -> int:
    by_gpus = int(node.gpus) * int(1 / gpu_share) if gpu_share else math.inf
    return int(min(node.cpus, by_gpus, node.memory // memory if memory else math.inf))
