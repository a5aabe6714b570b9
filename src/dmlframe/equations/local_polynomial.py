"""Polynomials under a triangular kernel on one side of a cutoff, and the residuals that measure their noise."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmlframe.core.arrays import Floats, Ints, powers_of

_NEIGHBOURS = 3
_MOST_LEVERAGE = 0.9  # of a cluster. The sum over its rows overstates it, and can pass 1


@dataclass(frozen=True, eq=False)
class Side:
    """The rows on one side of the cutoff, nearest first. Values that go with it are in that order too."""

    name: str
    rows: Ints  # their places among the design's
    distance: Floats
    weights: Floats
    clusters: Ints | None  # numbered from 0 over both sides
    vcov: str

    @cached_property
    def edges(self) -> Ints:
        """The first row of each distinct distance, and then the count of rows."""
        return np.flatnonzero(np.concatenate([[True], self.distance[1:] != self.distance[:-1], [True]]))

    @cached_property
    def distinct(self) -> Floats:
        return self.distance[self.edges[:-1]]

    def count(self, bandwidth: float) -> int:
        """The rows that have any weight. One that only rounding puts inside the bandwidth has none."""
        return int(self.distance.searchsorted(bandwidth * (1 - 1e-10)))

    def count_values(self, bandwidth: float) -> int:
        return int(self.edges.searchsorted(self.count(bandwidth)))

    def count_clusters(self, rows: int) -> int:
        return rows if self.clusters is None else int(np.count_nonzero(np.bincount(self.clusters[:rows])))

    def fit(self, bandwidth: float, order: int) -> Polynomial:
        rows = self.count(bandwidth)
        powers = powers_of(self.distance[:rows] / bandwidth, order)
        weighted = powers * (self.weights[:rows] * (1 - powers[1]))
        products = weighted @ powers.T
        size = np.sqrt(np.outer(products.diagonal(), products.diagonal()))
        return Polynomial(self, bandwidth, powers, (np.linalg.pinv(products / size, hermitian=True) / size) @ weighted)

    def variance(self, pulls: Floats) -> Floats:
        """Of a sum to which the first rows add these errors."""
        if self.clusters is not None:
            clusters, shape = self.clusters[: pulls.shape[-1]], pulls.shape[:-1]
            pulls = np.array([np.bincount(clusters, each) for each in np.atleast_2d(pulls)], float).reshape(*shape, -1)
        return np.einsum("...i,...i->...", pulls, pulls)

    @cached_property
    def _neighbourhoods(self) -> Ints:
        return _neighbourhoods(self.distinct, self.edges)

    def neighbour_residuals(self, values: Floats) -> Floats:
        """Each of the first rows less the mean of its nearest among them, scaled to the variance of its own noise."""
        count = int(self.edges.searchsorted(len(values)))
        spans, start = self._neighbourhoods[:, :count].copy(), max(count - 2 * _NEIGHBOURS, 0)
        # The last few values may have had neighbours further out.
        last = _neighbourhoods(self.distinct[start:count], self.edges[start : count + 1])
        spans[:, -_NEIGHBOURS:] = last[:, -_NEIGHBOURS:]
        low, high = spans if count == len(values) else spans.repeat(np.diff(self.edges[: count + 1]), axis=1)
        centred = values - values[0]
        sums, size = np.concatenate([[0], centred.cumsum()]), high - low
        return (centred - (sums[high] - sums[low]) / size) * np.sqrt(size / (size - 1))


def _neighbourhoods(values: Floats, edges: Ints) -> Ints:
    """For each distinct value, the first row and the end of its neighbourhood. Rows that are as near all count."""
    padded, places = np.concatenate([[-np.inf], values, [np.inf]]), np.arange(len(values))
    low, high = places, places + 1
    for _ in range(_NEIGHBOURS):
        short = edges[high] - edges[low] <= _NEIGHBOURS
        inward, outward = values - padded[low], padded[high + 1] - values
        low = low - (short & (low > 0) & (inward <= outward * (1 + 1e-8)))
        high = high + (short & (high < len(values)) & (outward <= inward * (1 + 1e-8)))
    return np.array([edges[low], edges[high]])


@dataclass(frozen=True, eq=False)
class Polynomial:
    """A weighted regression on the powers of distance / bandwidth."""

    side: Side
    bandwidth: float
    powers: Floats  # (coefficients, rows)
    loadings: Floats  # the same: each coefficient is a weighted sum of the rows' values

    @property
    def rows(self) -> int:
        return self.powers.shape[1]

    def coefficients(self, values: Floats) -> Floats:
        return _coefficients(self.loadings, values)

    def errors(self, values: Floats) -> Floats:
        """What the polynomial leaves of the values, which may reach beyond its own rows."""
        scaled = self.side.distance[: len(values)] / self.bandwidth
        return values - np.polynomial.polynomial.polyval(scaled, self.coefficients(values))

    def omitted(self, coefficient: int) -> float:
        """The bias of a coefficient, for each unit of the first power that is left out."""
        return float(self.loadings[coefficient] @ (self.powers[-1] * self.powers[1]))

    def variance(self, values: Floats, coefficient: int) -> float:
        """For choosing bandwidths, which take the textbook's correction for clusters under every `vcov`."""
        residuals = self.residuals(values[: self.rows], self.side.vcov if self.side.clusters is None else "HC1")
        return float(self.side.variance(self.loadings[coefficient] * residuals))

    def residuals(self, values: Floats, vcov: str) -> Floats:
        """Estimates of the rows' noise, with the correction for small samples that `vcov` names."""
        side, rows = self.side, len(values)
        if vcov == "auto" and side.clusters is None:
            return side.neighbour_residuals(values)
        errors = self.errors(values)
        if vcov == "HC0":
            return errors
        if vcov == "HC1":
            units = side.count_clusters(rows)
            return errors * np.sqrt(units / max(units - 1, 1) * (rows - 1) / max(rows - len(self.powers), 1))
        leverage = np.pad(np.einsum("ki,ki->i", self.powers, self.loadings), (0, rows - self.rows))
        if side.clusters is not None:
            leverage = np.bincount(side.clusters[:rows], leverage).clip(max=_MOST_LEVERAGE)[side.clusters[:rows]]
        return errors / np.maximum(1 - leverage, 1e-8) ** (1 if vcov == "HC3" else 0.5)


@dataclass(frozen=True, eq=False)
class Limit:
    """A side's value at the cutoff."""

    local: Polynomial  # the fit before any correction
    noisy: Polynomial  # the fit whose residuals measure the noise
    curve: Floats  # (coefficients, rows): the loadings of the corrected fit, in powers of distance / bandwidth

    @staticmethod
    def of_line(side: Side, bandwidth: float, bias_bandwidth: float) -> Limit:
        """A local line's, less the bias that a local parabola implies."""
        line, parabola = side.fit(bandwidth, 1), side.fit(bias_bandwidth, 2)
        curve, bend = np.zeros((3, max(line.rows, parabola.rows))), parabola.loadings[2]
        curve[:2, : line.rows] = line.loadings
        shares = np.array([-line.omitted(0), -line.omitted(1), 1]) * (bandwidth / bias_bandwidth) ** 2
        curve[:, : parabola.rows] += np.outer(shares, bend)
        return Limit(line, parabola, curve)

    @staticmethod
    def of_polynomial(side: Side, bandwidth: float, order: int) -> Limit:
        fit = side.fit(bandwidth, order)
        return Limit(fit, fit, fit.loadings)

    @property
    def side(self) -> Side:
        return self.local.side

    @property
    def rows(self) -> int:
        return self.curve.shape[1]

    @property
    def loadings(self) -> Floats:
        """The limit is the sum of the first rows' values times these."""
        return self.curve[0]

    def coefficients(self, values: Floats) -> Floats:
        """Of the corrected fit. The first is the limit."""
        return _coefficients(self.curve, values)

    def residuals(self, values: Floats) -> Floats:
        return self.noisy.residuals(values[: self.rows], self.side.vcov)


def _coefficients(loadings: Floats, values: Floats) -> Floats:
    """The level is taken out first, so that a high one costs no precision."""
    found = loadings @ (values[: loadings.shape[1]] - values[0])
    found[0] += values[0]
    return found
