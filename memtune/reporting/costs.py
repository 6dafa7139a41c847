"""How deployment costs are written, in lines, tables and charts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memtune.budget.deployment import COSTS, OF_A_PASS, Deployment, format_cost
from memtune.core.result import TrialResult
from memtune.core.units import format_number

COLUMNS = tuple(COSTS)


@dataclass(frozen=True)
class Axis:
    """One of the `COLUMNS`, under the budgets and the batch size of a project's latest trial."""

    column: str
    deployment: Deployment

    @property
    def name(self) -> str:
        """The cost in words."""
        return COSTS[self.column]

    @property
    def label(self) -> str:
        """The same, with the batch size if the cost depends on it."""
        rows = self.deployment.inference_batch_size
        return self.name + f" at batch size {rows}" * (self.column in OF_A_PASS)

    @property
    def budget(self) -> float | None:
        """Its limit."""
        return self.deployment.limits.get(self.column)

    def read(self, record: TrialResult) -> float | None:
        """Returns a trial's figure, if it has one that can be compared."""
        return self.deployment.cost(self.column, record)


def axis(column: str | None, records: Sequence[TrialResult]) -> Axis | None:
    """Returns that of a column, unless the column is no cost."""
    return Axis(column, _latest(records) or Deployment()) if column in COSTS else None


def _latest(records: Sequence[TrialResult]) -> Deployment | None:
    return next((Deployment.of(one) for one in reversed(records) if one.inference_batch_size), None)


def is_within_budgets(record: TrialResult) -> bool:
    """Tells whether a trial is known to be within the budgets that its record names."""
    return Deployment.of(record).allows(record)


def cells(records: Sequence[TrialResult]) -> dict[str, list[str]]:
    """Returns the cells of each cost's column, if the search asked for any cost."""
    if not (deployment := _latest(records)):
        return {}
    figures = {name: [deployment.cost(name, one) for one in records] for name in COSTS}
    return {
        name: ["" if one is None else format_number(one) for one in own]
        for name, own in figures.items()
    }


def note(records: Sequence[TrialResult]) -> str | None:
    """Says what those cells hold for."""
    if not (deployment := _latest(records)):
        return None
    title = f"Deployment costs are for batch size {deployment.inference_batch_size}"
    return "; ".join([title, *map(deployment.describe, deployment.limits)]) + "."


def in_words(record: TrialResult) -> list[str]:
    """Writes a trial's costs, each after its name, if its search asked for any."""
    known = {name: getattr(record, name) for name in COSTS if record.inference_batch_size}
    return [
        f"{COSTS[name]} {format_cost(name, one)}" for name, one in known.items() if one is not None
    ]


def least(records: Mapping[str, TrialResult], deployment: Deployment) -> list[str]:
    """Says, for each deployment budget that some trials are over, how near they came."""
    lines = []
    for name in deployment.limits:
        over = {
            key: getattr(one, name)
            for key, one in records.items()
            if deployment.exceeded(one) == name
        }
        if over:
            trial_id = min(over, key=over.__getitem__)
            lines.append(
                f"Of the {len(over)} over max_{name}, the least {COSTS[name]} was "
                f"{format_cost(name, over[trial_id])}, in trial {trial_id}."
            )
    return lines
