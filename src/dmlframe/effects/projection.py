"""The best linear predictor of the effect in a basis, with standard errors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Block
from dmlframe.effects import together
from dmlframe.effects.basis import Basis, basis_of
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.questions import Finding
from dmlframe.effects.scored import Scored
from dmlframe.effects.support import Support
from dmlframe.engine.rows import Evidence, Row
from dmlframe.errors import DMLError, InapplicableError
from dmlframe.inference.scores import Terms
from dmlframe.inference.summary import over_repeats
from dmlframe.inference.weak import STRONG

_ROWS_FOR_EACH = 10  # coefficient


@dataclass(frozen=True, eq=False)
class Projection:
    row: Row
    modifiers: Modifiers
    basis: Basis
    estimates: Floats  # (repeats, coefficients)
    covariances: Floats  # (repeats, coefficients, coefficients)
    dofs: Floats
    note: str | None

    @property
    def dof(self) -> float:
        """For anything that mixes the coefficients."""
        return float(self.dofs.min())

    def at(self, points: Floats) -> tuple[Floats, Floats]:
        """The effect and its standard error at each column of `points`, which are values of the basis."""
        variances = np.array([((covariance @ points) * points).sum(axis=0) for covariance in self.covariances])
        return over_repeats(self.estimates @ points, np.sqrt(np.maximum(variances, 0)))

    def predict(self, block: Block) -> Floats:
        return np.median(self.estimates @ self.basis.values(block), axis=0)

    def band_level(self, points: Floats, level: float, seed: int) -> float:
        return together.band_level(points, self.covariances.mean(axis=0), level, seed)

    def coefficients(self) -> list[Finding]:
        each = zip(self.basis.names, *self.at(np.diag(1 / self.basis.scale)), self.dofs, strict=True)
        return [Finding(self.row, {"coefficient": name}, self.row.n_obs, self.note, *rest) for name, *rest in each]

    def test(self) -> Finding:
        """The F `statistic` and `p_value` for a constant effect: their medians over repeats."""
        pairs = zip(self.estimates, self.covariances, strict=True)
        statistic, p_value = np.median([together.wald(b[1:], v[1:, 1:], self.dof) for b, v in pairs], axis=0)
        note = self.note
        if np.isnan(p_value) and len(self.basis.names) > 1:
            note = f"Too few clusters to test {len(self.basis.names) - 1} coefficients at once."
        return Finding(self.row, {"statistic": statistic, "p_value": p_value}, self.row.n_obs, note)


def project(row: Row, evidence: Evidence, modifiers: Modifiers, knots: int | None) -> Projection:
    layout, block = modifiers.layout, modifiers.block
    repeats = [Scored.of(evidence, trial) for trial in evidence.trials]
    terms, rows = repeats[0].terms.regressors.shape
    needed = 48.0 * terms * rows * (layout.width + len(layout.names) * (knots or 0))
    if needed > (limit := evidence.prepared.plan.bytes_allowed):
        raise DMLError(
            f"A projection of {rows:,} rows on {layout.width:,} columns needs about {needed / 1e9:.3g} GB, past the "
            f"memory limit of {limit / 1e9:.3g} GB. For many levels, use group_effects; for many columns, learner=."
        )
    basis = basis_of(layout, block, Support(row, evidence, repeats[0].batch), knots)
    width = len(basis.names)
    if width * terms * _ROWS_FOR_EACH > rows:
        raise DMLError(
            f"{rows:,} rows are too few for {width * terms:,} coefficients: each needs {_ROWS_FOR_EACH}. "
            "Put fewer columns in on=, or use learner=."
        )
    values, own = basis.values(block), slice(evidence.coefficient * width, (evidence.coefficient + 1) * width)
    estimates, covariances, strengths = [], [], []
    for scored, trial in zip(repeats, evidence.trials, strict=True):
        expanded = scored.times(values)
        if within := evidence.prepared.within:  # a product with the basis is no longer free of the absorbed effects
            outcome, *products = expanded.terms
            expanded = replace(expanded, terms=Terms(outcome, *map(within.effects.sweep_all, products)))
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
        covariances.append(solution.covariance[own, own])
        if instrument := trial.equation.instrument:
            strengths.append(min(test.first_stage_f for test in expanded.first_stage(solution, instrument)[own]))
    notes = [basis.note, expanded.sandwich.note(solution.dofs[own].min())]
    if strengths and median(strengths) < STRONG:
        notes.append(f"Weak instrument (least first-stage F = {median(strengths):.3g}): the intervals may not cover.")
    note = " ".join(filter(None, notes)) or None
    return Projection(row, modifiers, basis, np.array(estimates), np.array(covariances), solution.dofs[own], note)
