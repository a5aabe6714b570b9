"""The weights under which each of two arms stands for the rows that an average effect is about."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Floats, Mask
from dmlframe.batches import Batch
from dmlframe.design.absorb import Effects
from dmlframe.errors import InapplicableError, listed
from dmlframe.models.propensity import Propensity

_RAKINGS = 20
_NO_ACCIDENT = 0.02  # the chance that a level lacks an arm although it could have had it


class Weights(NamedTuple):
    focus: Floats  # the rows that the effect is about
    arms: Floats  # (2, rows): the reference arm's and the other's, each zero outside its arm
    plenty: Floats  # (2, rows): below 1 where that arm is predicted to have next to no rows like this one
    reached: Floats  # as `arms`, before the absorbed levels that have both arms were made to stand for the others


@dataclass(frozen=True, eq=False)
class Contrast:
    propensity: Propensity
    arm: int
    treated_only: bool  # whether the effect is about that arm's rows, and not about everybody
    strata: Effects | None = None
    token: object = field(default_factory=object)

    def weights(self, batch: Batch) -> Weights:
        return batch.once(self.token, self._weights)

    def _weights(self, batch: Batch) -> Weights:
        propensity, pair = self.propensity, [0, self.arm]
        members = propensity.part.arm(batch) == np.array(pair)[:, None]
        chances, unclipped = propensity.values(batch)[pair], propensity.unclipped(batch)[pair]
        if self.treated_only:
            focus, arms = members[1].astype(float), members * (chances[1] / chances)
            unclipped = np.array([unclipped[0] / np.maximum(unclipped.sum(axis=0), 1e-300), np.ones(batch.size)])
        else:
            focus, arms = np.ones(batch.size), members / chances
        weights = Weights(focus, arms, unclipped / propensity.slight[pair], arms)
        return weights if self.strata is None else self._within_levels(self.strata, weights, members)

    def _within_levels(self, strata: Effects, plain: Weights, members: Mask) -> Weights:
        """Scale each arm to stand for each level exactly, so that the levels' effects cancel whatever was learned.

        A level with one arm alone says nothing, as in any regression with fixed effects, so the others stand for it.
        """
        mixed, absent = np.ones(len(plain.focus), bool), np.zeros_like(members)
        while True:
            before = mixed.sum()
            for place in strata.places:
                counts = np.array([np.bincount(place, arm & mixed) for arm in members])
                mixed &= counts.min(axis=0)[place] > 0
            if mixed.sum() == before:
                break
        if not mixed.any():
            raise InapplicableError(
                f"No level of {listed(strata.names)} has rows in both arms of {self.propensity.part.name!r}: no effect "
                "is identified. If it was set for whole levels, pass them as cluster= and do not absorb them."
            )
        for place in strata.places:
            counts = np.array([np.bincount(place, arm) for arm in members])
            chances = (1 - members.mean(axis=1, keepdims=True)) ** np.bincount(place)
            absent |= ((counts == 0) & (chances < _NO_ACCIDENT))[:, place]
        arms, focus = plain.arms * mixed, plain.focus * mixed
        for place in strata.places * (_RAKINGS if len(strata.places) > 1 else 1):
            wanted = np.bincount(place, strata.weights * focus)
            for arm in arms:
                arm *= (wanted / np.maximum(np.bincount(place, strata.weights * arm), 1e-300))[place]
        scale = (strata.weights @ plain.focus) / (strata.weights @ focus)
        plenty = np.where(mixed, plain.plenty, np.where(absent, 0, np.inf))
        return Weights(plain.focus, arms * scale, plenty, arms)
