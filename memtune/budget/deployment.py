"""What a model may cost once it is deployed, and whether a trial's model is within that."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from memtune.core.arguments import parse_count, parse_milliseconds
from memtune.core.result import Reason, TrialResult
from memtune.core.units import format_mib, format_number, parse_mib

COSTS = {"model_mb": "model size", "inference_mb": "inference memory", "latency_ms": "latency"}
"""Each cost's column and its name in words, in the order in which they are found."""
OF_A_PASS = ("inference_mb", "latency_ms")
"""The costs that hold only for the batch size and the machine that they were found with."""


def name_machine(backend: str, device: str, host: str) -> str:
    """Writes where costs are found. A latency depends on all three, and memory not on the host."""
    return f"{backend} on {device} at {host}"


def _relevant_part(column: str, machine: str) -> str:
    return machine if column == "latency_ms" else machine.rpartition(" at ")[0]


def format_cost(column: str, value: float) -> str:
    """Writes a figure of one of the `COSTS`, with its unit."""
    return f"{format_number(value)} ms" if column == "latency_ms" else format_mib(value)


@dataclass(frozen=True)
class Deployment:
    """The budgets of the deployed model. Unlike a `Budget`, they are the same on every machine.

    Attributes:
        objectives: The costs that the search is to make small.
        machine: Where a search finds costs, as `name_machine` writes it. Those that were found
            elsewhere are then unknown. `None` takes the saved ones as they are.
    """

    max_model_mb: float | None = None
    max_inference_mb: float | None = None
    max_latency_ms: float | None = None
    inference_batch_size: int = 1
    objectives: tuple[str, ...] = ()
    machine: str | None = None

    @classmethod
    def parse(
        cls,
        max_model_mb: object,
        max_inference_mb: object,
        max_latency_ms: object,
        inference_batch_size: object,
    ) -> Self:
        """Checks the arguments of the same names.

        Raises:
            ArgumentError: Naming the argument and what it takes.
        """
        return cls(
            parse_mib("max_model_mb", max_model_mb),
            parse_mib("max_inference_mb", max_inference_mb),
            parse_milliseconds("max_latency_ms", max_latency_ms),
            parse_count("inference_batch_size", inference_batch_size),
        )

    @classmethod
    def of(cls, record: TrialResult) -> Self:
        """Returns the budgets that a trial ran under."""
        limits = record.max_model_mb, record.max_inference_mb, record.max_latency_ms
        return cls(*limits, record.inference_batch_size or 1)

    def minimizing(self, names: Iterable[str]) -> Self:
        """Returns the same budgets, with the costs among some names as objectives."""
        return dataclasses.replace(self, objectives=tuple(one for one in names if one in COSTS))

    @property
    def limits(self) -> dict[str, float]:
        """The budgets that are set, by column."""
        return {name: limit for name in COSTS if (limit := getattr(self, f"max_{name}"))}

    @property
    def wanted(self) -> list[str]:
        """The costs that must be found before a candidate trains."""
        return [name for name in COSTS if name in self.limits or name in self.objectives]

    def cost(self, column: str, record: TrialResult) -> float | None:
        """Returns one of a trial's costs, unless it is for another batch size or machine."""
        figure: float | None = getattr(record, column)
        if column not in OF_A_PASS:
            return figure
        there = record.latency_machine or ""
        is_here = _relevant_part(column, there) == _relevant_part(column, self.machine or there)
        applies = is_here and record.inference_batch_size == self.inference_batch_size
        return figure if applies else None

    def shares_used(self, record: TrialResult) -> dict[str, float]:
        """Returns each known cost as a share of its budget."""
        costs = {name: self.cost(name, record) for name in self.limits}
        return {name: cost / self.limits[name] for name, cost in costs.items() if cost is not None}

    def exceeded(self, record: TrialResult) -> str | None:
        """Returns the first cost that is known to be over its budget."""
        return next((name for name, share in self.shares_used(record).items() if share > 1), None)

    def lacks_costs(self, record: TrialResult) -> bool:
        """Tells whether a wanted cost is unknown, and no other has ruled the trial out."""
        is_unknown = any(self.cost(name, record) is None for name in self.wanted)
        return is_unknown and not self.exceeded(record)

    def allows(self, record: TrialResult) -> bool:
        """Tells whether a trial is known to be within every budget."""
        shares = self.shares_used(record).values()
        return len(shares) == len(self.limits) and all(share <= 1 for share in shares)

    def with_costs(self, record: TrialResult, costs: dict[str, float | None]) -> TrialResult:
        """Returns a record with some costs that were found under these budgets."""
        known: dict[str, Any] = {name: self.cost(name, record) for name in COSTS} | costs
        has_pass = any(known[name] is not None for name in OF_A_PASS)
        known["latency_machine"] = self.machine or record.latency_machine if has_pass else None
        rows = self.inference_batch_size
        return self.with_limits(dataclasses.replace(record, inference_batch_size=rows, **known))

    def with_limits(self, record: TrialResult) -> TrialResult:
        """Returns a record that names these budgets, for those who read it without a tuner."""
        limits: dict[str, Any] = {f"max_{name}": self.limits.get(name) for name in COSTS}
        rows = record.inference_batch_size or (self.inference_batch_size if self.limits else None)
        return dataclasses.replace(record, inference_batch_size=rows, **limits)

    def judged(self, record: TrialResult) -> TrialResult:
        """Prunes a candidate that is over a budget. It never trained, so it has no peaks."""
        if (name := self.exceeded(record)) is None:
            return record
        figure = format_cost(name, getattr(record, name))
        limit = format_cost(name, self.limits[name])
        batch = f" at batch size {self.inference_batch_size}" * (name != "model_mb")
        message = (
            f"Its {COSTS[name]} is {figure}{batch}, {'just ' * (figure == limit)}more than the "
            f"{limit} that max_{name} allows."
        )
        bare = dataclasses.replace(
            record, peak_gpu_bytes=None, peak_ram_bytes=None, gpu_process_bytes=None, timeline=()
        )
        return bare.ended_by(Reason.DEPLOYMENT, message)

    def describe(self, column: str) -> str:
        """Writes one of the `limits`, as in "max_model_mb of 2 MiB"."""
        return f"max_{column} of {format_cost(column, self.limits[column])}"
