"""One repeat's score as plain arrays, which a question can narrow to some rows or multiply by a basis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Resident
from dmlframe.core.workers import SERIAL
from dmlframe.equations.scales import Levels, Scale, Sums
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Noise, Score, Solution, Terms, solve
from dmlframe.results.values import Evidence, Repeat


def sandwich_among(whole: Sandwich, rows: int, clusters: tuple[int, ...]) -> Sandwich:
    """The fit's sandwich for some of its rows. Fewer rows have fewer pairs that depend on each other."""
    inflation = 1 + (whole.inflation - 1) * rows / whole.rows
    shrinkage = whole.shrinkage if clusters else 0.0
    return replace(whole, rows=rows, clusters=clusters, inflation=inflation, shrinkage=shrinkage)


def others_among(repeat: Repeat, rows: int) -> int:
    """The share of the coefficients that were partialled out which falls to so many rows."""
    return round(repeat.solution.root.score.others / repeat.sandwich.rows * rows)


@dataclass(frozen=True, eq=False)
class Scored:
    """Some rows with their score in one repeat, and all that it takes to solve it on them alone."""

    repeat: Repeat
    batch: Batch
    terms: Terms
    leverage: Floats | None  # of the coefficients that were partialled out
    block: Codes  # of the fit's folds
    rank: Codes  # whose remainder is the inner fold
    noise: Noise | None
    levels: Levels | None = None  # of a score that is linear only near its root, and so must be made afresh

    @staticmethod
    def each(evidence: Evidence) -> list[Scored]:
        """A fit's score in each repeat."""
        return [Scored.of(repeat, evidence.batch) for repeat in evidence.repeats]

    @staticmethod
    def of(repeat: Repeat, batch: Batch) -> Scored:
        """One repeat's score on a batch of the fit's own sample."""
        score, places = repeat.solution.root.score, repeat.folds.split.place(batch)
        leverage, noise = (None if each is None else each(batch) for each in (score.leverage, score.noise))
        levels = repeat.offers[0]["levels"](batch) if "levels" in repeat.offers[0] else None
        return Scored(repeat, batch, score.terms(batch), leverage, *places, noise, levels)  # type: ignore[arg-type]

    def take(self, rows: Ints, batch: Batch | None = None) -> Scored:
        """Some of the rows, whose `batch` may be at hand already."""
        return replace(
            self,
            batch=batch or self.batch.take(rows),
            terms=Terms(*(part.take(rows, axis=-1) for part in self.terms)),
            leverage=None if self.leverage is None else self.leverage[rows],
            block=self.block[rows],
            rank=self.rank[rows],
            noise=self.noise and Noise(*(part.take(rows, axis=-1) for part in self.noise)),
            levels=self.levels and Levels(*(part.take(rows, axis=-1) for part in self.levels)),
        )

    def times(self, basis: Floats, instruments: Floats | None = None) -> Scored:
        """Interact the score with a basis: each coefficient becomes one for each row of `basis`, in a run."""

        def spread(values: Floats, by: Floats) -> Floats:
            return (values[:, None] * by).reshape(-1, self.batch.size)

        outcome, regressors, own = self.terms
        instruments = basis if instruments is None else instruments
        noise = self.noise and self.noise._replace(representer=spread(self.noise.representer, instruments))
        return replace(self, terms=Terms(outcome, spread(regressors, basis), spread(own, instruments)), noise=noise)

    @property
    def folds(self) -> Folds:
        """The fit's folds, on these rows."""
        return Folds(Split.of_rows(self.repeat.folds.split.blocks, self.block, self.rank), self.repeat.folds.training)

    def forward_steps(self) -> Iterator[tuple[int, Ints, Ints]]:
        """Each fold that has any before it, their rows, and its own. Two-way folds come before it in both ways."""
        folds = self.repeat.folds
        side, before = round(folds.count**0.5), np.tri(folds.count, k=-1, dtype=bool)
        if side**2 == folds.count and (folds.training.sum(axis=1) == (side - 1) ** 2).all():
            before = np.kron(before[:side, :side], before[:side, :side]).astype(bool)
        for fold, blocks in enumerate(before):
            training, test = np.flatnonzero(blocks[self.block]), np.flatnonzero(self.block == fold)
            if len(training) and len(test):
                yield fold, training, test

    @property
    def sandwich(self) -> Sandwich:
        """The fit's sandwich, with the counts of these rows."""
        batch = self.batch
        clusters = tuple(len(batch.cluster_places(way)[0]) for way in range(len(batch.clusters)))
        return sandwich_among(self.repeat.sandwich, batch.size, clusters)

    @property
    def score(self) -> Score:
        terms, leverage, noise = self.terms, self.leverage, self.noise
        if self.levels is not None:
            line = self._scale.linearised(self._level_sums(self._scale.why_not))
            terms, noise = line.terms(self.levels), line.noise(self.levels)
        return self._score(terms, leverage, noise)

    def score_in(self, span: slice) -> Score:
        """The linear score of a run of the rows. It copies nothing."""
        (outcome, regressors, instruments), noise = self.terms, self.noise
        terms = Terms(outcome[span], regressors[:, span], instruments[:, span])
        noise = noise and Noise(noise.representer[:, span], noise.residual[span])
        return self._score(terms, None if self.leverage is None else self.leverage[span], noise)

    def _score(self, terms: Terms, leverage: Floats | None, noise: Noise | None) -> Score:
        others, conditional = others_among(self.repeat, len(terms.outcome)), self.repeat.solution.root.score.conditional
        held = None if leverage is None else lambda batch: leverage
        return Score(lambda batch: terms, others, held, noise and (lambda batch: noise), conditional)

    @property
    def _scale(self) -> Scale:
        return self.repeat.offers[0]["scale"]

    def _level_sums(self, objection: Callable[[Sums], str | None]) -> Sums:
        assert self.levels is not None
        if cause := objection(sums := Sums.of(self.levels, self.batch)):
            raise DMLError(cause)
        return sums

    def solve(self) -> Solution:
        if self.levels is not None:
            self._level_sums(self._scale.why_no_interval)
        return solve(Resident([self.batch], SERIAL), self.score, self.sandwich)
