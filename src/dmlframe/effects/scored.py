"""One repeat's score as plain arrays, which a question can narrow to some rows or multiply by a basis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.core.batches import Batch, Block
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Resident
from dmlframe.core.workers import SERIAL
from dmlframe.engine.rows import Evidence, Trial
from dmlframe.inference import weak
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Noise, Score, Solution, Terms, solve


def joined(evidence: Evidence, values: Callable[[Batch], Any]) -> Any:
    """One array over all the fitted rows, which lie on its last axis."""
    parts = [values(batch) for batch in evidence.prepared.design.sample.resident or ()]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def bare_batch(weights: Floats, ids: Any, clusters: Any, positions: Ints) -> Batch:
    """Rows with only what variances and folds need."""
    nothing, empty = Block.of(np.empty((0, len(weights)))), np.empty((0, len(weights)))
    return Batch(nothing, nothing, empty, weights, ids, clusters, clusters[:0], nothing.codes, None, positions)


@dataclass(frozen=True, eq=False)
class Scored:
    batch: Batch
    terms: Terms
    leverage: Floats | None  # of the coefficients that were partialled out
    others: float  # how many of those, for each row
    block: Codes  # of the fit's folds
    rank: Codes  # whose remainder is the inner fold
    vcov: str
    inflation: float  # beyond 1, for each row: a part of the rows has fewer pairs that depend on each other
    shrinkage: float
    noise: Noise | None

    @staticmethod
    def of(evidence: Evidence, trial: Trial) -> Scored:
        score, noise, split = trial.equation.score, trial.equation.score.noise, trial.equation.folds.split
        names = ("weights", "ids", "clusters", "positions")
        batch = bare_batch(*(joined(evidence, lambda batch, name=name: getattr(batch, name)) for name in names))  # type: ignore[misc]
        return Scored(
            batch,
            Terms(*(joined(evidence, lambda batch, i=i: score.terms(batch)[i]) for i in range(3))),  # type: ignore[misc]
            None if score.leverage is None else joined(evidence, score.leverage),
            score.others / batch.size,
            joined(evidence, split.block),
            joined(evidence, lambda batch: split.place(batch)[1]),
            trial.sandwich.kind,
            (trial.sandwich.inflation - 1) / batch.size,
            trial.sandwich.shrinkage,
            noise and Noise(*(joined(evidence, lambda batch, i=i: noise(batch)[i]) for i in range(2))),  # type: ignore[misc]
        )

    def take(self, rows: Ints) -> Scored:
        batch = self.batch
        return replace(
            self,
            batch=bare_batch(batch.weights[rows], batch.ids[rows], batch.clusters[:, rows], batch.positions[rows]),
            terms=Terms(*(part.take(rows, axis=-1) for part in self.terms)),
            leverage=None if self.leverage is None else self.leverage[rows],
            block=self.block[rows],
            rank=self.rank[rows],
            noise=self.noise and Noise(*(part.take(rows, axis=-1) for part in self.noise)),
        )

    def times(self, basis: Floats, instruments: Floats | None = None) -> Scored:
        """Each coefficient becomes one for each row of `basis`, in a run."""

        def spread(values: Floats, by: Floats) -> Floats:
            return (values[:, None] * by).reshape(-1, self.batch.size)

        outcome, regressors, own = self.terms
        instruments = basis if instruments is None else instruments
        noise = self.noise and self.noise._replace(representer=spread(self.noise.representer, instruments))
        return replace(self, terms=Terms(outcome, spread(regressors, basis), spread(own, instruments)), noise=noise)

    def folds(self, like: Folds) -> Folds:
        return Folds(Split.of_rows(like.split.blocks, self.block, self.rank), like.training)

    def forward_steps(self, folds: Folds) -> Iterator[tuple[int, Ints, Ints]]:
        """Each fold that has any before it, their rows, and its own. Two-way folds come before it in both ways."""
        side, before = round(folds.count**0.5), np.tri(folds.count, k=-1, dtype=bool)
        if side**2 == folds.count and (folds.training.sum(axis=1) == (side - 1) ** 2).all():
            before = np.kron(before[:side, :side], before[:side, :side]).astype(bool)
        for fold, blocks in enumerate(before):
            training, test = np.flatnonzero(blocks[self.block]), np.flatnonzero(self.block == fold)
            if len(training) and len(test):
                yield fold, training, test

    @property
    def sandwich(self) -> Sandwich:
        """The fit's own kind, with the counts of these rows."""
        batch = self.batch
        clusters = tuple(len(batch.cluster_places(way)[0]) for way in range(len(batch.clusters)))
        return Sandwich(
            self.vcov, batch.size, clusters, 1 + self.inflation * batch.size, self.shrinkage if clusters else 0.0
        )

    def unclustered(self) -> Scored:
        return replace(self, batch=replace(self.batch, clusters=self.batch.clusters[:0], memo={}))

    @property
    def score(self) -> Score:
        terms, leverage, noise = self.terms, self.leverage, self.noise
        others = round(self.others * self.batch.size)
        return Score(
            lambda batch: terms,
            others,
            None if leverage is None else lambda batch: leverage,
            noise and (lambda batch: noise),
        )

    def solve(self) -> Solution:
        return solve(Resident([self.batch], SERIAL), self.score, self.sandwich)

    def first_stage(self, solution: Solution, instrument: weak.Instrument) -> list[weak.AndersonRubin]:
        sandwich, root = self.sandwich, solution.root
        covariance = sandwich.covariance(
            sandwich.meat(self.batch, weak.reduced_form(root, self.batch)), root.parameters
        )
        return weak.AndersonRubin.each(root, covariance, solution.dofs, instrument)
