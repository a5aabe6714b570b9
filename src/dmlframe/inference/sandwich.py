"""The one robust variance: `auto` and HC0 to HC3, with up to two cluster columns, of which the first may be time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Hashes
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError
from dmlframe.core.folds import salt
from dmlframe.core.samples import Keyed
from dmlframe.core.summing import TOGETHER, Summing
from dmlframe.inference import serial

_ONE_CLUSTER, _FEW_CLUSTERS = 0.8, 6
_CORRELATION = 0.2  # assumed within a cluster, only to count effective clusters
# A full score interval on one side and Wald's on the other would cover 98% to 100%, so the slope is taken in part.
_SCORE_SHARE, _SLIGHT_SKEW = 0.65, 0.03
# Whatever was fitted takes part of a persistent error with it: about this many of its slow waves, by simulation.
_PERSISTENT = 3.5


class Influence(NamedTuple):
    """A row moves the estimates by weight · loadings · residual."""

    loadings: Floats  # (estimates, rows)
    residual: Floats  # (1 or estimates, rows)
    leverage: Callable[[Batch], Floats]
    noise: Influence | None = None  # the part that the outcome's own noise causes, where that is not all of it


class Meat(NamedTuple):
    """Sums over rows, from which the sandwich is made."""

    scores: Floats | tuple[Keyed, ...]  # their products, or their sums in each cluster
    loadings: Floats | None  # (3, estimates): the second to fourth powers
    residual: Floats | None  # (2, 1 or estimates): |e| and e·|e|


class Spread(NamedTuple):
    """How uncertain some estimates are."""

    covariance: Floats
    dofs: Floats
    skews: Floats  # how much the variance grows for each unit that the true value lies above the estimate


@dataclass(frozen=True, eq=False)
class Sandwich:
    kind: str
    rows: int
    clusters: tuple[int, ...] = ()  # how many in each cluster column
    inflation: float = 1.0  # of the variance under `auto`, for the dependence between folds
    shrinkage: float = 0.0  # under `auto`, the share of the clusters' shocks that absorbed effects took out
    wild: int | None = None  # the seed of the bootstrap, where that gives the intervals
    stretches: Hashes | None = None  # where the first clusters are periods: the first of each long stretch of them

    @staticmethod
    def named(vcov: str, rows: int, seed: int) -> Sandwich:
        """Under `wild`, standard errors are the default's."""
        return Sandwich("auto", rows, wild=salt(seed)) if vcov == "wild" else Sandwich(vcov, rows)

    def along(self, periods: Hashes) -> Sandwich:
        """The same for errors that are dependent along the first cluster column, whose ids are `periods`."""
        starts = serial.stretch_starts(len(periods), serial.most_cosines(len(periods)) + 1)
        return replace(self, stretches=periods[starts])

    def independent(self, batch: Batch) -> Batch:
        """The batch with clusters that are about independent: long stretches of time in place of its periods."""
        if self.stretches is None:
            return batch
        place = (self.stretches.searchsorted(batch.clusters[:1], side="right") - 1).clip(min=0)
        return replace(batch, clusters=np.concatenate([self.stretches[place], batch.clusters[1:]]), memo={})

    def dof(self, parameters: int) -> float:
        if self.rows - parameters < 2:
            raise InapplicableError(
                f"{self.rows:,} rows leave no degrees of freedom beside {parameters:,} coefficients."
            )
        if self.stretches is not None:
            return min(min(self.clusters) - 1, self.rows - parameters)
        return min(self.clusters) - 1 if self.clusters else self.rows - parameters

    def solved(self, meat: Meat, parameters: int) -> Spread:
        """Each coefficient has its own degrees of freedom: fewer where a few rows or clusters hold its leverage."""
        dof, covariance = self.dof(parameters), self.covariance(meat, parameters)
        dofs = np.full(len(covariance), float(dof))
        for way, keyed in enumerate(meat.scores[: len(self.clusters)] if self.clusters and self._corrects else ()):
            in_time = self.stretches is not None and not way and self.kind == "auto"
            effective = self._effective_stretches(keyed) if in_time else self._effective_clusters(keyed)
            dofs = np.minimum(dofs, np.maximum(effective - 1, 1))
        if meat.loadings is None or meat.residual is None:
            return Spread(covariance, dofs, np.zeros(len(dofs)))
        (squares, cubes, fourths), (size, signed) = meat.loadings, meat.residual
        dofs = np.minimum(dofs, np.maximum(_ratio(squares**2, fourths) - 1, 1))
        # 2·Σe|e|/Σ|e| is the size of an event where events are rare, and zero for symmetric noise.
        skews = _SCORE_SHARE * _ratio(cubes, squares) * 2 * _ratio(signed, size)
        slight = _SLIGHT_SKEW * np.sqrt(covariance.diagonal())
        return Spread(covariance, dofs, skews - skews.clip(-slight, slight))

    def note(self, dof: float) -> str | None:
        """Says why, if `dof` is far fewer than the clusters would give."""
        if not self.clusters or dof + 1 >= min(_FEW_CLUSTERS, min(self.clusters) / 5):
            return None
        if self.stretches is not None and len(self.clusters) == 1:
            return f"The periods count as only about {dof + 1:.0f} independent stretches, so the interval is wide."
        return f"About {dof + 1:.0f} clusters hold most of the variation that this rests on, so the interval is wide."

    def meat(self, batch: Batch, influence: Influence, over: Summing = TOGETHER) -> Meat:
        automatic = self.kind == "auto"
        noise = (influence.noise if automatic else None) or influence
        weighted = influence.loadings * batch.weights
        pulls = weighted if noise is influence else noise.loadings * batch.weights
        each = pulls if batch.counts is None else pulls / batch.counts  # the pull of one of the rows that it stands for
        scores, squares = weighted * influence.residual, pulls * each
        powers = residual = None
        if automatic:
            powers = np.array([over.dots(pulls, each), over.dots(squares, each), over.dots(squares, each * each)])
            errors = np.atleast_2d(noise.residual)
            sizes = np.abs(errors) * batch.weights
            residual = np.array([over.sums(sizes), over.dots(sizes, errors)])
            del sizes
        if self.clusters:
            parts = [scores, pulls * noise.loadings, squares, pulls][: 4 if automatic else 1 + self._corrects]
            values = [row for part in parts for row in part]
            sums = [over.by_cluster(batch, way, values) for way in range(len(self.clusters))]
            if len(sums) == 2:  # pairs may be as many as the rows, and need only their scores and leverage
                sums.append(over.by_cluster(self.independent(batch), 2, values[: 2 * len(scores)]))
            return Meat(tuple(sums), powers, residual)
        if self._corrects:
            leverage = noise.leverage(batch)
            scores = self._inflated(scores, leverage if batch.counts is None else leverage / batch.counts)
        if batch.counts is not None:
            scores = scores / np.sqrt(batch.counts)
        return Meat(over.products(scores, scores), powers, residual)

    def covariance(self, meat: Meat, parameters: int) -> Floats:
        factor = self.inflation / (1 - self.shrinkage) if self.kind == "auto" else 1.0
        if isinstance(meat.scores, np.ndarray):
            return meat.scores * (self.rows / (self.rows - parameters) if self.kind == "HC1" else factor)
        timed = int(self.stretches is not None)
        parts = [self._long_run(keyed) for keyed in meat.scores[:timed]]
        by_way = (self._cluster_scores(keyed, way == 2) for way, keyed in enumerate(meat.scores) if way >= timed)
        parts += [scores @ scores.T for scores in by_way]
        total = parts[0] if len(parts) == 1 else self._two_way(*parts)
        if self.kind == "HC0":
            return total
        if self.kind != "auto":
            factor = min(self.clusters) / (min(self.clusters) - 1)
        return total * factor * (self.rows - 1) / (self.rows - parameters)

    @property
    def _corrects(self) -> bool:
        return self.kind in ("auto", "HC2", "HC3")

    def _inflated(self, scores: Floats, leverage: Floats) -> Floats:
        room = 1 - leverage
        if room.min() < 1e-9:  # such a row is fitted exactly, and its residual is only rounding
            room = np.where(room < 1e-9, np.inf, room)
        return scores / (room if self.kind == "HC3" else np.sqrt(room))

    def _parts(self, keyed: Keyed) -> Floats:
        """Each cluster's scores and leverage; under `auto`, also its sums of squared and of plain loadings."""
        return keyed.sums.reshape(4 if self.kind == "auto" else 2, -1, len(keyed.ids))

    def _cluster_scores(self, keyed: Keyed, of_pairs: bool = False) -> Floats:
        if not self._corrects:
            return keyed.sums
        scores, leverage, *_ = np.split(keyed.sums, 2) if of_pairs else self._parts(keyed)
        return self._inflated(scores, _shares(leverage))

    def _effective_clusters(self, keyed: Keyed) -> Floats:
        """For each coefficient, how many equal clusters would be as concentrated. HC2 and HC3 count only very few."""
        _, leverage, *rest = self._parts(keyed)
        shares = _shares(leverage)
        if shares.max() > _ONE_CLUSTER:
            raise InapplicableError(
                f"One cluster holds {shares.max():.0%} of the variation that the estimate rests on, so a standard "
                "error would mean nothing. The treatment, or its instrument, must vary in more clusters."
            )
        if rest:
            shares = _shares((1 - _CORRELATION) * rest[0] + _CORRELATION * rest[1] ** 2)
        effective = 1 / np.maximum(_dots(shares, shares), 1e-300)
        if rest:
            return effective
        return np.where(effective < min(_FEW_CLUSTERS, len(keyed.ids) / 5), effective.round(), np.inf)

    def _long_run(self, periods: Keyed) -> Floats:
        """The covariance from each period's scores: Newey and West's, or under `auto` that of their slowest waves."""
        if self.kind != "auto":
            return serial.newey_west(self._cluster_scores(periods))
        slow, starts, (_, leverage, *_) = self._stretched(periods)
        # As in HC2, but the waves already make up for the leverage of a mean.
        room = np.maximum(1 - _shares(leverage), 1 - _ONE_CLUSTER) / max(1 - 1 / len(starts), 0.5)
        room = room.repeat(np.diff(starts, append=len(periods.ids)), axis=1)
        waves = serial.cosines(self._parts(periods)[0] / np.sqrt(room), max(len(starts) - 1, 1))
        return waves @ waves.T * (1 + _PERSISTENT / slow)

    def _stretched(self, periods: Keyed) -> tuple[float, np.ndarray, Floats]:
        """How many waves are slow enough, and the start and `_parts` of each stretch of time that they tell apart."""
        parts = self._parts(periods)
        slow, count = serial.slow_waves(parts[0]), len(periods.ids)
        starts = serial.stretch_starts(count, int(min(slow, serial.most_cosines(count))) + 1)
        return slow, starts, np.add.reduceat(parts, starts, axis=2)

    def _effective_stretches(self, periods: Keyed) -> Floats:
        shares = _shares(self._stretched(periods)[2][1])
        if shares.max() > _ONE_CLUSTER:
            raise InapplicableError(
                f"One stretch of time holds {shares.max():.0%} of the variation that the estimate rests on, so a "
                "standard error would mean nothing. The treatment, or its instrument, must vary at more times."
            )
        return 1 / np.maximum(_dots(shares, shares), 1e-300)

    def _two_way(self, first: Floats, second: Floats, both: Floats) -> Floats:
        """Cameron, Gelbach and Miller's sum can fall to zero or below, so a one-way variance may stand in for it."""
        total = first + second - both
        if not self._corrects and np.linalg.eigvalsh(total)[0] > 0:
            return total
        variances = np.maximum.reduce([total.diagonal(), first.diagonal(), second.diagonal()])
        scale = np.sqrt(variances / np.maximum((first + second).diagonal(), 1e-300))
        return (first + second) * np.outer(scale, scale)


def _dots(left: Floats, right: Floats) -> Floats:
    return np.einsum("ki,ki->k", left, right)


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return top / np.maximum(bottom, 1e-300)


def _shares(sizes: Floats) -> Floats:
    return _ratio(sizes, sizes.sum(axis=1, keepdims=True))
