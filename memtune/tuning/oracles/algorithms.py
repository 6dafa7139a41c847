"""What keras-tuner's own algorithms must do differently once trials can be pruned or cut short."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras_tuner
import numpy as np

from memtune.compat.tuner_hooks import HyperbandHooks, Trial, TrialStatus
from memtune.core.patching import patched
from memtune.tuning.oracles import memory_model
from memtune.tuning.oracles.base import Oracle
from memtune.tuning.oracles.grid import GridWalk
from memtune.tuning.oracles.memory_model import MemoryModel
from memtune.tuning.oracles.storage import StoredOracle

Proposal = dict[str, Any]

_CANDIDATES = 512


class HyperbandOracle(Oracle, HyperbandHooks, StoredOracle):
    """Replaces pruned candidates.

    keras-tuner promotes a trial only once the completed ones outnumber those that the round plans
    to discard, so a round with pruned trials in it would promote few or none.
    """

    _cut_to: dict[int, int] | None = None

    def reload(self) -> None:
        super().reload()
        for bracket in self.brackets:
            self._take_out_pruned(bracket["rounds"])

    def populate_space(self, trial_id: str) -> Proposal:
        for bracket in self.brackets:
            self._take_out_pruned(bracket["rounds"])
        proposal: Proposal = super().populate_space(trial_id)
        if proposal["status"] == TrialStatus.STOPPED and self.uncounted_trials():
            # The space has run out of replacements, so the brackets make do with what they have.
            sizes = {one["bracket_num"]: len(one["rounds"][0]) for one in self.brackets}
            with patched(self, "_cut_to", sizes):
                proposal = super().populate_space(trial_id)
        return proposal

    def _take_out_pruned(self, rounds: list[list[dict[str, Any]]]) -> None:
        """Takes out each pruned or lost trial, with those that it was promoted from."""
        unwanted = self.uncounted_trials()
        for entries in reversed(rounds):  # A parent that stayed would be promoted again.
            unwanted |= {entry["past_id"] for entry in entries if entry["id"] in unwanted}
            entries[:] = [entry for entry in entries if entry["id"] not in unwanted]

    def round_size(self, bracket_number: int, planned: int) -> int:
        return min(planned, (self._cut_to or {}).get(bracket_number, planned))

    def is_settled(self, bracket: HyperbandHooks.Bracket) -> bool:
        return all(self._stands(entry["id"]) for entry in bracket["rounds"][-1])

    def _stands(self, trial_id: str) -> bool:
        """Tells whether a trial is over, and will not be replaced."""
        return self.trials[trial_id].status in (TrialStatus.COMPLETED, TrialStatus.FAILED)

    def give_second_chance(self, trial: Trial) -> None:
        self.mark_untried(trial)  # It has lost its place in its bracket, but may be drawn anew.

    def weights_still_needed(self) -> set[str]:
        needed = set()
        for bracket in self.brackets:
            rounds = bracket["rounds"]
            may_grow = len(rounds[0]) < self.planned_size(bracket, 0)
            for number, (earlier, later) in enumerate(itertools.pairwise(rounds), start=1):
                promoted = {one["past_id"] for one in later if self._stands(one["id"])}
                waiting = {one["id"] for one in earlier} - promoted
                statuses = [self.trials[trial_id].status for trial_id in waiting]
                planned = self.planned_size(bracket, number)
                # Failed trials can leave a round short for good.
                has_candidates = statuses.count(TrialStatus.COMPLETED) > (
                    self.planned_size(bracket, number - 1) - planned
                )
                may_grow = len(promoted) < planned and (
                    may_grow or has_candidates or not all(map(self._stands, waiting))
                )
                if may_grow:
                    needed |= waiting
        return needed


class GridSearchOracle(Oracle, GridWalk, StoredOracle):
    """Resumes, and serves several workers without missing or repeating a combination."""


class BayesianOptimizationOracle(
    Oracle, keras_tuner.oracles.BayesianOptimizationOracle, StoredOracle
):
    """Keeps pruned trials out of its model of scores, and its proposals within the budget.

    Having learnt nothing from a pruned trial, that model would propose the same point again.
    """

    def populate_space(self, trial_id: str) -> Proposal:
        pruned = self.pruned_records()
        if getattr(self.gpr, "n_features_in_", len(self._free)) != len(self._free):
            # The space has grown, and keras-tuner asks the old model about the running trials.
            self.gpr: Any = type(self.gpr)(**self.gpr.get_params(deep=False))
        scored = {key: trial for key, trial in self.trials.items() if key not in pruned}
        with patched(self, "trials", scored):
            proposal: Proposal = super().populate_space(trial_id)
        if proposal["values"] is None or (model := MemoryModel.learn(self)) is None:
            return proposal
        values = memory_model.choose(model, self._draws(proposal["values"], model), self)
        return {
            "status": TrialStatus.STOPPED if values is None else TrialStatus.RUNNING,
            "values": values,
        }

    @property
    def _free(self) -> list[Any]:
        return [hp for hp in self.hyperparameters.space if type(hp).__name__ != "Fixed"]

    def _draws(
        self, first: memory_model.Values, model: MemoryModel
    ) -> Iterator[memory_model.Values]:
        """After the best point anywhere, yields the best of some that may fit."""
        yield first
        if not hasattr(self.gpr, "X_train_"):  # It is still drawing its first points at random.
            yield from iter(self.random_values, None)
            return
        space = self.hyperparameters.space
        places = np.random.default_rng([self.seed, len(self.trials)]).random(
            (_CANDIDATES, len(space))
        )
        candidates = [
            *model.retreat(first),
            *(memory_model.values_at(space, one) for one in places),
        ]
        free = self._free
        points = [[memory_model.place_of(hp, values) for hp in free] for values in candidates]
        means, deviations = self.gpr.predict(points, return_std=True)
        order = np.lexsort((means - self.beta * deviations, ~model.may_fit(candidates)))
        yield from (candidates[index] for index in order)


ADAPTED: dict[type, type[Oracle]] = {
    keras_tuner.oracles.HyperbandOracle: HyperbandOracle,
    keras_tuner.oracles.GridSearchOracle: GridSearchOracle,
    keras_tuner.oracles.BayesianOptimizationOracle: BayesianOptimizationOracle,
}
