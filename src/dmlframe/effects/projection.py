"""The best linear predictor of the effect in a basis, with standard errors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, spans
from dmlframe.core.batches import Batch, Block
from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.core.samples import BATCH_ROWS, Sample, merge
from dmlframe.effects import rebalancing
from dmlframe.effects.basis import Basis, basis_of
from dmlframe.effects.fitted_rows import Rows
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.scored import Scored
from dmlframe.inference import joint_tests, weak
from dmlframe.inference.sandwich import Influence
from dmlframe.inference.scores import Score, Solution, Terms, root_of
from dmlframe.inference.summary import over_repeats
from dmlframe.results.values import Estimate, Evidence

_ROWS_FOR_EACH = 10  # coefficient
_PIECE_ROWS = 2 * BATCH_ROWS


@dataclass(frozen=True, eq=False)
class Projection:
    """One estimate's effect, as a linear function of a basis."""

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
        return effects_at(points, self.estimates, self._covariances(points))

    def predict(self, block: Block) -> Floats:
        """The effect of some rows."""
        return self.at(self.basis.values(block))[0]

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
        tests = [joint_tests.all_zero(b[1:], v[1:, 1:], self.dofs[1:]) for b, v in pairs]
        statistic, p_value = np.median(tests, axis=0)
        note = self.note
        if np.isnan(statistic) and len(self.basis.names) > 1:
            assert self.row.evidence is not None
            units = "clusters" if self.row.evidence.census.whole.clusters else "rows carry the weight"
            note = f"Too few {units} to test {len(self.basis.names) - 1} coefficients at once."
            note += "" if np.isnan(p_value) else " The p-value is Bonferroni's, from each one's own test."
        return self.row.finding({"statistic": statistic, "p_value": p_value}, self.row.n_obs, note)


def effects_at(points: Floats, estimates: Floats, covariances: Floats) -> tuple[Floats, Floats]:
    """The effect and its standard error at each column of `points`, from each repeat's coefficients and covariance."""
    variances = np.array([joint_tests.variances_at(points, covariance) for covariance in covariances])
    return over_repeats(estimates @ points[: estimates.shape[1]], np.sqrt(np.maximum(variances, 0)))


def project(
    row: Estimate, evidence: Evidence, fitted: Sample[Rows], modifiers: Modifiers, knots: int | None, limit: float
) -> Projection:
    """Regress one row's score on a basis of the modifiers, within a memory `limit`."""
    layout, first, resident = modifiers.layout, evidence.repeats[0], fitted.resident is not None
    terms, rows = len(first.solution.estimate), first.sandwich.rows
    needed = 48.0 * terms * (rows if resident else min(rows, BATCH_ROWS))
    needed *= (layout.width + len(layout.names) * (knots or 0)) * (4 if "directions" in evidence.offers else 1)
    if needed > limit:
        raise DMLError(
            f"A projection of {rows:,} rows on {layout.width:,} columns needs about {needed / 1e9:.3g} GB, past the "
            f"memory limit of {limit / 1e9:.3g} GB. For many levels, use group_effects; for many columns, learner=."
        )

    def encoded(rows: Rows) -> tuple[Rows, Block]:
        assert rows.frame is not None
        return rows, modifiers.block if resident else modifiers.of(rows.frame, rows.positions)

    basis = basis_of(row, modifiers, sample := fitted.map(encoded), knots)
    width = len(basis.names)
    if width * terms * _ROWS_FOR_EACH > rows:
        raise DMLError(
            f"{rows:,} rows are too few for {width * terms:,} coefficients: each needs {_ROWS_FOR_EACH}. "
            "Put fewer columns in on=, or use learner=."
        )
    valued = sample.map(lambda pair: (pair[0], basis.values(pair[1])))
    own = slice(evidence.coefficient * width, (evidence.coefficient + 1) * width)
    jobs = (partial(_solved, evidence, number, valued, basis, own) for number in range(len(evidence.repeats)))
    solutions, covariances, tests = zip(*valued.sharing_passes(*jobs), strict=True)
    estimates, dofs = [solution.estimate[own] for solution in solutions], solutions[-1].dofs[own]
    notes = [basis.note, evidence.repeats[-1].sandwich.note(dofs.min())]
    if weak_ones := [each for each in zip(*tests, strict=True) if weak.is_weak(each)]:
        weakest = min(weak_ones, key=lambda each: each[0].first_stage_f)
        notes.append(f"{weak.describe(weakest)} for some coefficient: the intervals may not cover.")
    note = " ".join(filter(None, notes)) or None
    return Projection(row, modifiers, basis, np.array(estimates), np.array(covariances), dofs, note)


def _solved(
    evidence: Evidence, number: int, valued: Sample[tuple[Rows, Floats]], basis: Basis, own: slice
) -> tuple[Solution, Floats, list[weak.AndersonRubin]]:
    """One repeat's solution; the covariance of its coefficients `own` and of each column's mean part; and any tests."""
    repeat, effects = evidence.repeats[number], evidence.effects if evidence.offers.get("partialled") else None
    sandwich, instrument = repeat.sandwich, repeat.instrument

    def expand(pair: tuple[Scored, Floats]) -> tuple[Scored, Floats]:
        scored = pair[0].times(pair[1])
        if effects:  # a residual's product with the basis is no longer free of the absorbed effects
            outcome, *products = scored.terms
            scored = replace(scored, terms=Terms(outcome, *map(effects.sweep_all, products)))
        return scored, pair[1]

    if "directions" in evidence.offers:
        sample = rebalancing.along(valued, number, evidence.effects).map(expand)
    else:
        sample = valued.map(lambda pair: expand((pair[0].repeats[number], pair[1])))
    sums, mass = sample.reduce(lambda pair: (pair[0].score.sums(pair[0].batch), pair[0].batch.weights.sum()))
    try:
        root = root_of(repeat.solution.root.score, sums)
    except DMLError:
        raise DMLError(
            "The treatment, less what the controls and any absorbed effects explain, does not vary along all of "
            "on=: not identified. Put fewer columns in on=."
        ) from None
    members = np.array([[source == column for source in basis.sources] for column in basis.columns])

    def meats(batch: Batch, score: Score, values: Floats) -> tuple[Any, ...]:
        here = root._replace(score=score)
        influence, with_means = here.influence(batch), None
        if len(members):
            parts = (members * root.estimate[own]) @ values
            loadings = np.concatenate([influence.loadings[own], np.full(parts.shape, 1 / mass)])
            residual = np.concatenate([np.broadcast_to(influence.residual, values.shape), parts])
            with_means = Influence(loadings, residual, influence.leverage)
        every = influence, with_means, instrument and weak.reduced_form(here, batch)
        return tuple(each and sandwich.meat(batch, each) for each in every)

    meat, of_means, reduced = sample.reduce(lambda pair: merge([meats(*each) for each in _pieces(*pair)]))
    try:
        solution = Solution(root, *sandwich.solved(meat, root.parameters))
    except InapplicableError as error:
        raise DMLError(f"{error} Here that may be a column of on= with a wild value in one cluster.") from None
    covariance, width, tests = solution.covariance[own, own], len(basis.names), []
    if of_means is not None:
        covariance = sandwich.covariance(of_means, root.parameters)
        covariance[:width, :width] = solution.covariance[own, own]
    if instrument is not None:
        tests = weak.AndersonRubin.each(root, sandwich.covariance(reduced, root.parameters), solution.dofs, instrument)
    return solution, covariance, tests[own]


def _pieces(scored: Scored, values: Floats) -> Iterator[tuple[Batch, Score, Floats]]:
    """Runs of the rows, with their score and basis. A variance needs many arrays as large as the basis at once."""
    batch = scored.batch
    if batch.size <= _PIECE_ROWS or len(batch.clusters) > 1:  # pairs of clusters may be as many as the rows
        yield batch, scored.score, values
        return
    for span in spans(batch.size, _PIECE_ROWS):
        yield batch.take(np.arange(span.start, span.stop)), scored.score_in(span), values[:, span]
