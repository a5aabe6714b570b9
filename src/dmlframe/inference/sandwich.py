"""The one robust variance: `auto` and HC0 to HC3, with no, one or two cluster columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError
from dmlframe.core.samples import Keyed

_ONE_CLUSTER, _FEW_CLUSTERS = 0.8, 6
_CORRELATION = 0.2  # assumed within a cluster, only to count effective clusters
# A full score interval on one side and Wald's on the other would cover 98% to 100%, so the slope is taken in part.
_SCORE_SHARE, _SLIGHT_SKEW = 0.65, 0.03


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


@dataclass(frozen=True)
class Sandwich:
    kind: str
    rows: int
    clusters: tuple[int, ...] = ()  # how many in each cluster column
    inflation: float = 1.0  # of the variance under `auto`, for the dependence between folds
    shrinkage: float = 0.0  # under `auto`, the share of the clusters' shocks that absorbed effects took out

    def dof(self, parameters: int) -> float:
        if self.rows - parameters < 2:
            raise InapplicableError(
                f"{self.rows:,} rows leave no degrees of freedom beside {parameters:,} coefficients."
            )
        return min(self.clusters) - 1 if self.clusters else self.rows - parameters

    def solved(self, meat: Meat, parameters: int) -> Spread:
        """Each coefficient has its own degrees of freedom: fewer where a few rows or clusters hold its leverage."""
        dof, covariance = self.dof(parameters), self.covariance(meat, parameters)
        dofs = np.full(len(covariance), float(dof))
        for keyed in meat.scores[: len(self.clusters)] if self.clusters and self._corrects else ():
            dofs = np.minimum(dofs, np.maximum(self._effective_clusters(keyed) - 1, 1))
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
        return f"About {dof + 1:.0f} clusters hold most of the variation that this rests on, so the interval is wide."

    def meat(self, batch: Batch, influence: Influence) -> Meat:
        automatic = self.kind == "auto"
        noise = (influence.noise if automatic else None) or influence
        weighted = influence.loadings * batch.weights
        pulls = weighted if noise is influence else noise.loadings * batch.weights
        scores, squares = weighted * influence.residual, pulls * pulls
        powers = residual = None
        if automatic:
            powers = np.array([_dots(pulls, pulls), _dots(squares, pulls), _dots(squares, squares)])
            errors = np.atleast_2d(noise.residual)
            sizes = np.abs(errors) * batch.weights
            residual = np.array([sizes.sum(axis=1), _dots(sizes, errors)])
        if self.clusters:
            parts = [scores, pulls * noise.loadings, squares, pulls][: 4 if automatic else 1 + self._corrects]
            values = np.concatenate(parts)
            return Meat(
                tuple(batch.by_cluster(way, values) for way in range(2 * len(self.clusters) - 1)), powers, residual
            )
        if self._corrects:
            scores = self._inflated(scores, noise.leverage(batch))
        return Meat(scores @ scores.T, powers, residual)

    def covariance(self, meat: Meat, parameters: int) -> Floats:
        factor = self.inflation / (1 - self.shrinkage) if self.kind == "auto" else 1.0
        if isinstance(meat.scores, np.ndarray):
            return meat.scores * (self.rows / (self.rows - parameters) if self.kind == "HC1" else factor)
        parts = [scores @ scores.T for scores in map(self._cluster_scores, meat.scores)]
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

    def _cluster_scores(self, keyed: Keyed) -> Floats:
        if not self._corrects:
            return keyed.sums
        scores, leverage, *_ = self._parts(keyed)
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
