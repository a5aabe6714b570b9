"""The rule that treats the rows with the highest predicted gains, as far as a budget goes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.effects.policy_budget import ROUNDING
from dmlframe.effects.qini import TIED
from dmlframe.kernels.hashing import hash_rows, scramble

_LOTS = 0x107  # keeps the lots apart from the folds


@dataclass(frozen=True)
class Cutoff:
    """Treats a row whose gain passes `gain`. One that is within `margin` of it needs a lot below `lot`."""

    gain: float = 0.0
    margin: float = 0.0
    lot: float = 0.0

    def arms(self, gains: Floats, lots: Floats) -> Ints:
        """Each row's arm, from the (treated arms, rows) `gains` net of cost, or -1 where one is unknown."""
        best = gains.max(axis=0)
        treated = np.where(np.abs(best - self.gain) <= self.margin, lots < self.lot, best > self.gain)
        return np.where(np.isnan(best), -1, treated * (1 + gains.argmax(axis=0)))


def lots_of(block: Block) -> Floats:
    """A number from 0 to 1 for each row. It comes from the row's own values, so it is the same in any frame."""
    hashes = hash_rows(np.ascontiguousarray(block.numbers), np.ascontiguousarray(block.codes))
    return (scramble(hashes, _LOTS) >> np.uint64(11)) / 2.0**53


def cutoff_of(gains: Floats, lots: Floats, weights: Floats, budget: float | None) -> Cutoff:
    """The lowest cutoff, and none below zero, that treats at most `budget` of the weight."""
    best = gains.max(axis=0)
    allowed = np.inf if budget is None else budget * weights.sum() * (1 + ROUNDING)
    if weights[best > 0].sum() <= allowed:
        return Cutoff()
    order = (-best).argsort(kind="stable")
    gain = float(best[order[weights[order].cumsum().searchsorted(allowed, "right")]])
    margin = min(TIED * float(np.abs(best).max()), gain / 2)
    at_cutoff = np.abs(best - gain) <= margin
    tied = np.flatnonzero(at_cutoff)[lots[at_cutoff].argsort(kind="stable")]
    fitting = weights[tied].cumsum().searchsorted(allowed - weights[(best > gain) & ~at_cutoff].sum(), "right")
    return Cutoff(gain, margin, float(lots[tied[min(fitting, len(tied) - 1)]]))
