"""The rule that treats the rows with the highest predicted gains, as far as a budget goes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmlframe.core.arrays import Floats, Hashes, Ints, Mask
from dmlframe.effects.policy_budget import ROUNDING
from dmlframe.effects.policy_stored import Rule
from dmlframe.effects.qini import TIED
from dmlframe.effects.sorting import stable_order
from dmlframe.effects.stored import Effect
from dmlframe.kernels.hashing import hash_rows, scramble
from dmlframe.saving.kinds import Stored, require

_LOTS = 0x107  # keeps the lots apart from the folds


@dataclass(frozen=True)
class Cutoff(Stored):
    """Treats a row whose gain passes `gain`. One that is within `margin` of it needs a lot below `lot`."""

    kind = "cutoff"

    gain: float = 0.0
    margin: float = 0.0
    lot: float = 0.0

    def arms(self, gains: Floats, lots: Floats) -> Ints:
        """Each row's arm, from the (treated arms, rows) `gains` net of cost, or -1 where one is unknown."""
        best = gains.max(axis=0)
        treated = np.where(self.ties(best), lots < self.lot, best > self.gain)
        return np.where(np.isnan(best), -1, treated * (1 + gains.argmax(axis=0)))

    def ties(self, best: Floats) -> Mask:
        return np.abs(best - self.gain) <= self.margin


def lots_of(hashes: Hashes) -> Floats:
    """A number from 0 to 1 for each row."""
    return (scramble(hashes, _LOTS) >> np.uint64(11)) / 2.0**53


def cutoff_of(gains: Floats, lots: Floats, weights: Floats, budget: float | None) -> Cutoff:
    """The lowest cutoff, and none below zero, that treats at most `budget` of the weight."""
    best = gains.max(axis=0)
    allowed = np.inf if budget is None else budget * weights.sum() * (1 + ROUNDING)
    if weights[best > 0].sum() <= allowed:
        return Cutoff()
    order = stable_order(-best)
    gain = float(best[order[weights[order].cumsum().searchsorted(allowed, "right")]])
    margin = min(TIED * float(np.abs(best).max()), gain / 2)
    ties = Cutoff(gain, margin).ties(best)
    tied = np.flatnonzero(ties)[lots[ties].argsort(kind="stable")]
    fitting = weights[tied].cumsum().searchsorted(allowed - weights[(best > gain) & ~ties].sum(), "right")
    return Cutoff(gain, margin, float(lots[tied[min(fitting, len(tied) - 1)]]))


@dataclass(frozen=True, eq=False)
class RankingRule(Rule):
    """Each treated arm has a model of its effect, which reads the first inputs, and a cost."""

    kind = "ranking_rule"

    effects: tuple[Effect, ...]
    costs: tuple[float, ...]
    cost_inputs: tuple[int | None, ...]  # the input that holds an arm's cost, where that is not a number
    minimize: bool
    cutoff: Cutoff

    def check(self) -> None:
        super().check()
        sizes = {len(self.effects), len(self.costs), len(self.cost_inputs), len(self.arms) - 1}
        widths = {each.program.width for each in self.effects}
        require(len(sizes) == len(widths) == 1 and max(widths) <= self.program.width, "a ranking's arms do not match")
        require(set(self.cost_inputs) <= {None, *self.program.outputs}, "a cost has no column")

    def predicted(self, values: Floats) -> Floats:
        """(treated arms, rows)."""
        own = values[: self.effects[0].program.width]
        return np.array([each.predict(own)[0].clip(-each.limit, each.limit) for each in self.effects])

    def gains(self, effects: Floats, values: Floats) -> Floats:
        """What those effects are worth, net of cost."""
        pairs = zip(effects, self.costs, self.cost_inputs, strict=True)
        sign = -1 if self.minimize else 1
        return np.array([sign * effect - (cost if place is None else values[place]) for effect, cost, place in pairs])

    def lots(self, values: Floats) -> Floats:
        """Each comes from the row's own values, so it is the same in any frame."""
        return lots_of(hash_rows(np.ascontiguousarray(values), np.empty((0, values.shape[1]), np.int32)))

    def choose(self, values: Floats) -> Ints:
        return self.cutoff.arms(self.gains(self.predicted(values), values), self.lots(values))
