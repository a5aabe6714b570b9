"""A CATE without its rows: what a model file holds, and what every prediction runs on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.projection import Projection, effects_at
from dmlframe.effects.scorers import ModelToStore
from dmlframe.inference import joint_tests
from dmlframe.saving import export
from dmlframe.saving.export import Columns
from dmlframe.saving.kinds import Stored, require
from dmlframe.saving.scoring import Answer, Predictor, Scorer
from dmlframe.saving.steps import Median
from dmlframe.sources.memory import MemorySource

_VALUES = 250_000  # of a basis, at once


@dataclass(frozen=True, eq=False)
class Effect(Predictor):
    """A predictor of the effect, which cannot be larger in size than `limit`."""

    limit: float

    def check(self) -> None:
        require(self.limit > 0 and self.program.outputs, "a model gives no effect")

    def predict(self, values: Floats) -> tuple[Floats, Floats | None]:
        """The effect, not yet within its limit, and any standard error."""
        raise NotImplementedError

    @property
    def degrees(self) -> float:
        """The degrees of freedom of its intervals."""
        return np.inf


@dataclass(frozen=True, eq=False)
class Learned(Effect):
    """A stored learner, whose program gives the effect itself."""

    kind = "learned"

    def predict(self, values: Floats) -> tuple[Floats, None]:
        return self.program(values)[0], None


@dataclass(frozen=True, eq=False)
class Projected(Effect):
    """A stored projection: a program for its basis, and each repeat's coefficients and their covariance."""

    kind = "projected"

    estimates: Floats
    covariances: Floats
    dof: float

    def check(self) -> None:
        super().check()
        width, repeats = len(self.program.outputs), len(self.estimates)
        fits = self.estimates.shape == (repeats, width) and self.covariances.shape == (repeats, width, width)
        require(fits and repeats, "the coefficients do not match the basis")

    @property
    def degrees(self) -> float:
        return self.dof

    def _points(self, values: Floats) -> Iterable[Floats]:
        size = max(_VALUES // len(self.program.outputs), 1024)
        return (self.program(values[:, start : start + size]) for start in range(0, values.shape[1], size))

    def predict(self, values: Floats) -> tuple[Floats, Floats]:
        parts = [effects_at(points, self.estimates, self.covariances) for points in self._points(values)]
        effect, error = np.hstack(parts)
        return effect, error

    def with_points(self, known: Floats, values: Floats) -> Floats:
        """The distinct values of the basis, with those of more rows, until there are too many to matter."""
        for points in self._points(values) if known.shape[1] <= joint_tests.MOST_POINTS else ():
            known = np.unique(np.hstack([known, points]), axis=1)[:, : joint_tests.MOST_POINTS + 1]
        return known

    def band_level(self, points: Floats | None, level: float, seed: int) -> float:
        """The level at which the intervals at all `points` cover together, or without them those of any row."""
        if points is None:
            return joint_tests.scheffe_level(self.estimates.shape[1], level)
        return joint_tests.band_level(points, self.covariances.mean(axis=0), level, seed)


@dataclass(frozen=True, eq=False)
class StoredCate(Stored):
    """A CATE as a model file holds it."""

    kind = "cate"

    scorer: Scorer
    has_bands: bool
    level: float
    seed: int
    summary: str

    def check(self) -> None:
        predictors = [part.predictor for part in self.scorer.parts]
        fit = all(isinstance(each, Effect) and isinstance(each, Learned) != self.has_bands for each in predictors)
        require(fit and 0 < self.level < 1, "its models are not those of a CATE")

    @property
    def has_intervals(self) -> bool:
        return self.has_bands

    def answer(self, level: float, levels: Mapping[Predictor, float]) -> Answer:
        """The columns of `predict`. A predictor's intervals may have a level of their own."""

        def numbers(predictor: Effect, values: Floats) -> list[Floats]:
            effect, error = predictor.predict(values)
            ends = -predictor.limit, predictor.limit
            if error is None:
                return [effect.clip(*ends)]
            reach = -special.stdtrit(predictor.degrees, (1 - levels.get(predictor, level)) / 2) * error
            return [effect.clip(*ends), error, (effect - reach).clip(*ends), (effect + reach).clip(*ends)]

        return Answer(("", "_std_error", "_low", "_high") if self.has_intervals else ("",), numbers)

    def band_levels(self, source: Any, level: float) -> dict[Predictor, float]:
        """The level at which each projection's intervals cover all its rows at once. A lazy frame's are unknown."""
        scorer, models = self.scorer, [part.predictor for part in self.scorer.parts]
        projections = [each for each in models if isinstance(each, Projected)]
        if not isinstance(source, MemorySource):
            return {each: each.band_level(None, level, self.seed) for each in projections}
        points: dict[Any, Floats] = {}
        for columns in scorer.batches(source):
            values = scorer.read(columns)
            for part, rows in scorer.split(columns):
                model = part.predictor
                assert isinstance(model, Projected)
                known = points.get(model, np.empty((len(model.program.outputs), 0)))
                points[model] = model.with_points(known, values[:, rows])
        return {model: model.band_level(known, level, self.seed) for model, known in points.items()}

    @staticmethod
    def to_store(model: Any, stem: str, limit: float) -> ModelToStore:
        """One fitted model of this kind of CATE, ready to be written into a scorer."""
        write = _learned if isinstance(model, MetaLearner) else _projected
        return ModelToStore(
            model.row.group, stem, model.modifiers, lambda columns: write(model, columns, limit), model.predict
        )


def _learned(model: MetaLearner, columns: Columns, limit: float) -> Learned:
    means = tuple(export.mean_of_folds(columns, fit, model.learner.label) for fit in model.fits)
    effect = means[0] if len(means) == 1 else columns.builder.add(Median(means))
    return Learned(columns.builder.program([effect]), limit)


def _projected(model: Projection, columns: Columns, limit: float) -> Projected:
    program, width = columns.builder.program(model.basis.steps(columns)), len(model.basis.names)
    return Projected(program, limit, model.estimates, model.covariances[:, :width, :width], model.dof)
