"""The one robust variance: HC0 to HC3, with no, one or two cluster columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Batch
from dmlframe.errors import InapplicableError
from dmlframe.samples import Keyed

KINDS = ("HC0", "HC1", "HC2", "HC3")

_ONE_CLUSTER, _FEW_CLUSTERS = 0.8, 6

Meat = Floats | tuple[Keyed, ...]


class Influence(NamedTuple):
    """A row moves the estimates by weight · loadings · residual."""

    loadings: Floats  # (estimates, rows)
    residual: Floats  # (1 or estimates, rows)
    leverage: Callable[[Batch], Floats]


@dataclass(frozen=True)
class Sandwich:
    kind: str
    rows: int
    clusters: tuple[int, ...] = ()  # how many in each cluster column

    def dof(self, parameters: int) -> float:
        if self.rows - parameters < 2:
            raise InapplicableError(
                f"{self.rows:,} rows leave no degrees of freedom beside {parameters:,} coefficients."
            )
        return min(self.clusters) - 1 if self.clusters else self.rows - parameters

    def solved(self, meat: Meat, parameters: int) -> tuple[Floats, Floats]:
        """The covariance, and each coefficient's degrees of freedom: fewer where a few clusters hold its leverage."""
        dof, covariance = self.dof(parameters), self.covariance(meat, parameters)
        dofs = np.full(len(covariance), float(dof))
        for keyed in meat[: len(self.clusters)] if self.clusters and self._corrects else ():
            shares = _shares(keyed)
            if shares.max() > _ONE_CLUSTER:
                raise InapplicableError(
                    f"One cluster holds {shares.max():.0%} of the variation that the estimate rests on, so its "
                    "standard error would mean nothing. The treatment, or its instrument, must vary in more clusters."
                )
            effective = 1 / np.maximum(np.square(shares).sum(axis=1), 1e-300)
            few = effective < min(_FEW_CLUSTERS, len(keyed.ids) / 5)
            dofs[few] = np.minimum(dofs, np.maximum(effective.round() - 1, 1))[few]
        return covariance, dofs

    def note(self, dof: float) -> str | None:
        """Says why, if `dof` is fewer than the clusters would give."""
        if not self.clusters or dof >= min(self.clusters) - 1:
            return None
        return f"About {dof + 1:.0f} clusters hold most of the variation that this rests on, so the interval is wide."

    def meat(self, batch: Batch, influence: Influence) -> Meat:
        weighted = influence.loadings * batch.weights
        scores = weighted * influence.residual
        if self.clusters:
            values = np.concatenate([scores, weighted * influence.loadings]) if self._corrects else scores
            return tuple(batch.by_cluster(way, values) for way in range(2 * len(self.clusters) - 1))
        if self._corrects:
            scores = self._inflated(scores, influence.leverage(batch))
        return scores @ scores.T

    def covariance(self, meat: Meat, parameters: int) -> Floats:
        if isinstance(meat, np.ndarray):
            return meat * self.rows / (self.rows - parameters) if self.kind == "HC1" else meat
        parts = [scores @ scores.T for scores in map(self._cluster_scores, meat)]
        total = parts[0] if len(parts) == 1 else self._two_way(*parts)
        if self.kind == "HC0":
            return total
        fewest = min(self.clusters)
        return total * fewest / (fewest - 1) * (self.rows - 1) / (self.rows - parameters)

    @property
    def _corrects(self) -> bool:
        return self.kind in ("HC2", "HC3")

    def _inflated(self, scores: Floats, leverage: Floats) -> Floats:
        room = 1 - leverage
        if room.min() < 1e-9:  # such a row is fitted exactly, and its residual is only rounding
            room = np.where(room < 1e-9, np.inf, room)
        return scores / (room if self.kind == "HC3" else np.sqrt(room))

    def _cluster_scores(self, keyed: Keyed) -> Floats:
        return self._inflated(keyed.sums[: len(keyed.sums) // 2], _shares(keyed)) if self._corrects else keyed.sums

    def _two_way(self, first: Floats, second: Floats, both: Floats) -> Floats:
        """Cameron, Gelbach and Miller's sum can fall to zero or below, so a one-way variance may stand in for it."""
        total = first + second - both
        if not self._corrects and np.linalg.eigvalsh(total)[0] > 0:
            return total
        variances = np.maximum.reduce([total.diagonal(), first.diagonal(), second.diagonal()])
        scale = np.sqrt(variances / np.maximum((first + second).diagonal(), 1e-300))
        return (first + second) * np.outer(scale, scale)


def _shares(keyed: Keyed) -> Floats:
    """A cluster's leverage on a coefficient is its share of the squared loadings."""
    squares = keyed.sums[len(keyed.sums) // 2 :]
    return squares / np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)
