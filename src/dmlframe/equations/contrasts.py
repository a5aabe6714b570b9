"""The weights under which each of two arms stands for the rows that an average effect is about."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask, constant_within
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError, listed
from dmlframe.core.samples import ones
from dmlframe.design.absorb import Effects
from dmlframe.equations.base import Own, RowValues
from dmlframe.equations.propensity import Propensity

_RAKINGS = 20
_MOST_ONE_ARMED = 0.6  # of the rows; in levels of two rows, chance alone makes it a half
_FEWEST_STANDING = 10  # levels with both arms, in a class of size
_NO_ACCIDENT = 0.02  # the chance that a level lacks an arm although it could have had it


class Weights(NamedTuple):
    focus: Floats  # the rows that the effect is about
    scale: Floats | float  # how many rows each stands for, where some absorbed levels have only one arm
    arms: Floats  # (2, rows): the reference arm's and the other's, each zero outside its arm
    plenty: Floats  # (2, rows): below 1 where that arm is predicted to have next to no rows like this one


@dataclass(frozen=True, eq=False)
class Contrast:
    """One arm against the reference arm, with the weights that make each stand for the same rows."""

    propensity: Propensity
    arm: int
    treated_only: bool  # whether the effect is about that arm's rows, and not about everybody
    strata: Effects | None = None
    token: object = field(default_factory=object)
    origin: Contrast | None = None  # that this one was made from by balancing
    kept: RowValues | None = None  # the rows that a trim leaves
    own: Own = field(default_factory=Own)  # what its equations say of those

    @property
    def unbalanced(self) -> Contrast:
        """With the weights as the propensity alone gives them."""
        return self.origin or self

    def weights(self, batch: Batch) -> Weights:
        return batch.once(self.token, self._weights)

    def members(self, batch: Batch) -> Mask:
        members = self.propensity.part.members((0, self.arm), batch)
        return members if self.kept is None else members & self.kept(batch)

    def pair(self, batch: Batch) -> Floats:
        """The two arms' clipped propensities."""
        return self.propensity.values(batch)[[0, self.arm]]

    def chances(self, batch: Batch) -> Floats:
        return self.propensity.unclipped(batch)[self.arm]

    def precision(self, batch: Batch) -> Floats:
        """Of a row's doubly robust signal, up to the outcome's variance."""
        return 1 / (1 / self.pair(batch)).sum(axis=0)

    def _weights(self, batch: Batch) -> Weights:
        propensity, pair = self.propensity, [0, self.arm]
        members, chances, unclipped = self.members(batch), self.pair(batch), propensity.unclipped(batch)[pair]
        if self.treated_only:
            focus, arms = members[1].astype(float), members * (chances[1] / chances)
            unclipped = np.array([unclipped[0] / np.maximum(unclipped.sum(axis=0), 1e-300), np.ones(batch.size)])
        else:
            focus, arms = ones(batch.size), members / chances
        weights = Weights(focus, 1.0, arms, unclipped / propensity.slight[pair])
        if self.kept is not None:
            kept = self.kept(batch)
            weights = Weights(focus * kept, 1.0 * kept, arms, np.where(kept, weights.plenty, np.inf))
        return weights if self.strata is None else self._within_levels(self.strata, weights, members)

    def _within_levels(self, strata: Effects, plain: Weights, members: Mask) -> Weights:
        """Scale each arm to stand for each level exactly, so that the levels' effects cancel whatever was learned.

        A level with one arm alone says nothing, as in any regression with fixed effects, so levels of about its size
        stand for it.
        """
        mixed, absent = np.ones(len(plain.focus), bool), np.zeros_like(members)
        while True:
            before = mixed.sum()
            for place in strata.places:
                counts = np.array([np.bincount(place, arm & mixed) for arm in members])
                mixed &= counts.min(axis=0)[place] > 0
            if mixed.sum() == before:
                break
        if (share := float(np.average(~mixed, weights=strata.weights * plain.focus))) > _MOST_ONE_ARMED:
            raise InapplicableError(self._refusal(strata, members, share))
        for place in strata.places:
            counts = np.array([np.bincount(place, arm) for arm in members])
            chances = (1 - members.mean(axis=1, keepdims=True)) ** np.bincount(place)
            absent |= ((counts == 0) & (chances < _NO_ACCIDENT))[:, place]
        arms, focus = plain.arms * mixed, plain.focus * mixed
        for place in strata.places * (_RAKINGS if len(strata.places) > 1 else 1):
            wanted = np.bincount(place, strata.weights * focus)
            for arm in arms:
                arm *= (wanted / np.maximum(np.bincount(place, strata.weights * arm), 1e-300))[place]
        scale = plain.scale * mixed * _standing_for(strata, plain.focus, mixed)
        plenty = np.where(mixed, plain.plenty, np.where(absent & np.isfinite(plain.plenty), 0, np.inf))
        return Weights(plain.focus, scale, arms * scale, plenty)

    def _refusal(self, strata: Effects, members: Mask, share: float) -> str:
        name = self.propensity.part.name
        if any(constant_within(place, members[1]) for place in strata.places):
            return (
                f"{name!r} is constant inside the levels of {listed(strata.names)}: not identified. If it was set for "
                "whole levels, move that column from absorb= to cluster=."
            )
        return (
            f"No overlap in {name!r}: {self.one_armed(share)}. For the effect within the levels where it varies, "
            "use estimand='coef'. For a difference in differences, use estimand=DiD(unit, time)."
        )

    def one_armed(self, share: float) -> str:
        """Says that a share of the rows lie in absorbed levels with one arm."""
        assert self.strata is not None
        return f"{share:.0%} of the {self.whom} lie in levels of {listed(self.strata.names)} that have only one arm"

    @property
    def whom(self) -> str:
        return "treated rows" if self.treated_only else "rows"


def _standing_for(strata: Effects, focus: Floats, mixed: Mask) -> Floats:
    """For each row, its class of level size over the part of that class that has both arms.

    Small levels lack an arm most often, and may have effects unlike the large ones'. Classes double in size, and one
    with too few levels that have both arms joins the next.
    """
    place, weights = strata.places[strata.finest], strata.weights * focus
    octave = np.ceil(np.log2(np.bincount(place))).astype(np.int64)
    standing = np.bincount(octave, np.bincount(place, weights * mixed) > 0)
    classes, count = np.zeros(len(standing), np.int64), 0.0
    for size in range(1, len(standing)):
        count += standing[size - 1]
        closes = count >= _FEWEST_STANDING and standing[size:].any()
        classes[size], count = classes[size - 1] + closes, count * (not closes)
    own = classes[octave][place]
    return (np.bincount(own, weights) / np.maximum(np.bincount(own, weights * mixed), 1e-300))[own]
