"""The best linear predictor of the effect in a basis, with standard errors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.effects import joint_tests
from dmlframe.effects.basis import Basis, basis_of
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.scored import Scored
from dmlframe.effects.support import Support
from dmlframe.inference import weak
from dmlframe.inference.sandwich import Influence
from dmlframe.inference.scores import Solution, Terms
from dmlframe.inference.summary import over_repeats
from dmlframe.results.values import Estimate, Evidence

_ROWS_FOR_EACH = 10  # coefficient


@dataclass(frozen=True, eq=False)
class Projection:
    row: Estimate
    modifiers: Modifiers
    basis: Basis
    estimates: Floats  # (repeats, coefficients)
    covariances: Floats  # for each repeat: of the coefficients, and then of each of `basis.columns`' mean part
    dofs: Floats
    note: str | None

    @property
    def dof(self) -> float:
        """The degrees of freedom of anything that mixes the coefficients."""
        return float(self.dofs.min())

    def at(self, points: Floats) -> tuple[Floats, Floats]:
        """The effect and its standard error at each column of `points`, values of the basis, or `averaged` ones."""
        covariances = self._covariances(points)
        variances = np.array([((covariance @ points) * points).sum(axis=0) for covariance in covariances])
        return over_repeats(self.estimates @ points[: len(self.basis.names)], np.sqrt(np.maximum(variances, 0)))

    def averaged(self, points: Floats, over: Sequence[Hashable]) -> Floats:
        """`points`, averaged over some columns. The basis is additive and centred, so their terms become zero.

        It is centred at the sample's means, and further rows count those means' errors wherever the constant counts.
        """
        kept = np.array([source not in over for source in self.basis.sources[1:]], bool)
        means = np.outer([column in over for column in self.basis.columns], points[0])
        return np.concatenate([points[:1], points[1:] * kept[:, None], means])

    @property
    def coefficient_points(self) -> Floats:
        """The points whose effects are the coefficients, of which the first is the average over every column."""
        points = np.diag(1 / self.basis.scale)
        return np.concatenate([points, np.tile(points[0], (len(self.basis.columns), 1))])

    def _covariances(self, points: Floats) -> Floats:
        return self.covariances[:, : len(points), : len(points)]

    def band_level(self, points: Floats, level: float, seed: int) -> float:
        return joint_tests.band_level(points, self._covariances(points).mean(axis=0), level, seed)

    def coefficients(self) -> list[Estimate]:
        each = zip(self.basis.names, *self.at(self.coefficient_points), self.dofs, strict=True)
        return [self.row.finding({"coefficient": name}, self.row.n_obs, self.note, *rest) for name, *rest in each]

    def test(self) -> Estimate:
        """The F `statistic` and `p_value` for a constant effect: their medians over repeats."""
        pairs = zip(self.estimates, self._covariances(self.estimates.T), strict=True)
        statistic, p_value = np.median([joint_tests.wald(b[1:], v[1:, 1:], self.dof) for b, v in pairs], axis=0)
        note = self.note
        if np.isnan(p_value) and len(self.basis.names) > 1:
            note = f"Too few clusters to test {len(self.basis.names) - 1} coefficients at once."
        return self.row.finding({"statistic": statistic, "p_value": p_value}, self.row.n_obs, note)


def project(row: Estimate, evidence: Evidence, modifiers: Modifiers, knots: int | None, limit: float) -> Projection:
    """Regress one row's score on a basis of the modifiers, within a memory `limit`."""
    layout, block = modifiers.layout, modifiers.block
    repeats = Scored.each(evidence)
    terms, rows = repeats[0].terms.regressors.shape
    needed = 48.0 * terms * rows * (layout.width + len(layout.names) * (knots or 0))
    if needed > limit:
        raise DMLError(
            f"A projection of {rows:,} rows on {layout.width:,} columns needs about {needed / 1e9:.3g} GB, past the "
            f"memory limit of {limit / 1e9:.3g} GB. For many levels, use group_effects; for many columns, learner=."
        )
    basis = basis_of(layout, block, Support(row, evidence), knots)
    width = len(basis.names)
    if width * terms * _ROWS_FOR_EACH > rows:
        raise DMLError(
            f"{rows:,} rows are too few for {width * terms:,} coefficients: each needs {_ROWS_FOR_EACH}. "
            "Put fewer columns in on=, or use learner=."
        )
    values, own = basis.values(block), slice(evidence.coefficient * width, (evidence.coefficient + 1) * width)
    estimates, covariances, tests = [], [], []
    for scored in repeats:
        expanded = scored.times(values)
        # A residual's product with the basis is no longer free of the absorbed effects.
        if evidence.effects and evidence.offers.get("partialled"):
            outcome, *products = expanded.terms
            expanded = replace(expanded, terms=Terms(outcome, *map(evidence.effects.sweep_all, products)))
        try:
            solution = expanded.solve()
        except InapplicableError as error:
            raise DMLError(f"{error} Here that may be a column of on= with a wild value in one cluster.") from None
        except DMLError:
            raise DMLError(
                "The treatment, less what the controls and any absorbed effects explain, does not vary along all of "
                "on=: not identified. Put fewer columns in on=."
            ) from None
        estimates.append(solution.estimate[own])
        covariances.append(_with_means(expanded, solution, own, basis, values))
        tests.append(expanded.first_stage(solution)[own])
    notes = [basis.note, expanded.sandwich.note(solution.dofs[own].min())]
    if weak_ones := [each for each in zip(*tests, strict=True) if weak.is_weak(each)]:
        weakest = min(weak_ones, key=lambda each: each[0].first_stage_f)
        notes.append(f"{weak.describe(weakest)} for some coefficient: the intervals may not cover.")
    note = " ".join(filter(None, notes)) or None
    return Projection(row, modifiers, basis, np.array(estimates), np.array(covariances), solution.dofs[own], note)


def _with_means(scored: Scored, solution: Solution, own: slice, basis: Basis, values: Floats) -> Floats:
    """The covariance of the coefficients `own`, and then of each column's mean part in the projection."""
    batch, sandwich, width = scored.batch, scored.sandwich, len(values)
    if not basis.columns:
        return solution.covariance[own, own]
    loadings, residual, leverage, _ = solution.root.influence(batch)
    members = np.array([[source == column for source in basis.sources] for column in basis.columns])
    parts = (members * solution.estimate[own]) @ values
    influence = Influence(
        np.concatenate([loadings[own], np.full(parts.shape, 1 / batch.weights.sum())]),
        np.concatenate([np.broadcast_to(residual, values.shape), parts]),
        leverage,
    )
    covariance = sandwich.covariance(sandwich.meat(batch, influence), solution.root.parameters)
    covariance[:width, :width] = solution.covariance[own, own]
    return covariance
