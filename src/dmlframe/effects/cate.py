"""The effect as a function of some columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np
import polars as pl
from scipy import special

from dmlframe.core.errors import DMLError, check_number, one_of
from dmlframe.core.workers import single_threaded_blas, threads_for
from dmlframe.design.roles import Columns, Name
from dmlframe.effects import calibration, causal_forest, curves, importance, meta_learners, uplift
from dmlframe.effects.averages import average
from dmlframe.effects.cate_text import describe
from dmlframe.effects.columns import further_columns
from dmlframe.effects.groups import unadjusted
from dmlframe.effects.limits import limits_of
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.modifiers import beside_modifiers, column_stems, encoder
from dmlframe.effects.projection import Projection, project
from dmlframe.effects.questions import (
    answer,
    answer_each,
    applicable,
    check_not_wild,
    findings_of_models,
    in_memory,
    level_of,
    warn_of,
)
from dmlframe.effects.scorers import scorer_of
from dmlframe.effects.stored import StoredCate
from dmlframe.effects.stored_forest import StoredForestCate
from dmlframe.estimands.base import Question
from dmlframe.inference.summary import t_columns
from dmlframe.learners.base import Learner
from dmlframe.learners.causal_forest import CausalForest
from dmlframe.learners.names import as_effect_learner
from dmlframe.planning.plan import check_report
from dmlframe.results.tidy import counts, floats, frame, text
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.saving import files
from dmlframe.saving.scoring import check_columns, extended
from dmlframe.sources import open_source

Frame = TypeVar("Frame")
Other = TypeVar("Other")
Model = Projection | MetaLearner | str  # or the cause that there is none


@dataclass(frozen=True, eq=False, repr=False)
class Cate(files.PicklesAsFile, Generic[Frame]):
    """What `Analysis.cate` returns: a model of the effect for each row of the result.

    One that was loaded or unpickled holds no rows, so it can only `predict` and `save`.

    Attributes:
        on: The columns that the effect varies with.
        has_bands: True for a projection, and False for a learner, which has no simultaneous intervals.
    """

    on: tuple[Name, ...]
    has_bands: bool
    _source: Results | StoredCate  # the fit, or for a loaded model its stored form
    _rows: Sequence[Estimate] = ()
    _models: Sequence[Model] = ()
    _limits: Mapping[Estimate, float] = field(default_factory=dict)  # on the size of each row's effects
    _stored_as: type[StoredCate] = StoredCate  # which decides the columns of `predict`, even if every fit failed
    _fit_again: uplift.FitAgain | None = None  # on other rows, which takes the engine

    @classmethod
    def _opened(cls, stored: StoredCate) -> Self:
        return cls(tuple(each.name for each in stored.scorer.inputs), stored.has_bands, stored)

    def _fit(self, question: str) -> Results:
        """The fit, which every question but `predict` needs."""
        if isinstance(self._source, StoredCate):
            raise DMLError(
                f"{question}() needs the fitted rows, and a model that was saved or pickled holds none: it can only "
                "predict. Ask before saving, or pickle the Analysis, which keeps its rows."
            )
        return self._source

    @cached_property
    def _stored(self) -> StoredCate:
        if isinstance(results := self._source, StoredCate):
            return results
        stems = column_stems(self._rows, "effect")
        pairs = ((model, stem) for model, stem in zip(self._models, stems, strict=True) if not isinstance(model, str))
        with single_threaded_blas():
            fits = [self._stored_as.to_store(model, stem, self._limits[model.row]) for model, stem in pairs]
            scorer = scorer_of(results, self.on, stems, fits)
        return self._stored_as(scorer, self.has_bands, float(results.plan.level), int(results.plan.seed), repr(self))

    def __repr__(self) -> str:
        if isinstance(self._source, StoredCate):
            return self._source.summary
        return describe(self._source, self.on, self._models, column_stems(self._rows, "effect"), self._limits)

    def save(self, path: files.Location) -> None:
        """Write a model file for `dmlframe.load`. It holds no rows and no code.

        Args:
            path: A local file. An old one is replaced only once the new one is whole.
        """
        files.save(self._stored, path)

    def predict(
        self, frame: Other, level: float | None = None, joint: bool = False, *, n_jobs: int | None = None
    ) -> Other:
        """`frame` plus `effect`; for a projection or a causal forest, also `effect_std_error`, `_low` and `_high`.

        Unseen levels and missing values count as average, and a row of a group with no model gets nulls. With several
        outcomes, contrasts or methods, each gets columns that end in its label.

        Args:
            frame: Any kind of frame, with the `on` and `by` columns. A lazy one is scored when the result is read.
            level: The intervals' level. By default the fit's.
            joint: Whether the intervals of one group's rows cover all at once.
            n_jobs: The threads for a frame in memory. By default the fit's, or for a loaded model all usable cores.
        """
        source, stored = open_source(frame), self._stored
        fit = None if isinstance(self._source, StoredCate) else self._source
        check_report(level := stored.level if level is None else level, None)
        if joint and not self.has_bands:
            which = "intervals that hold for all rows at once" if stored.has_intervals else "intervals"
            raise DMLError(f"A learner's effects have no {which}. For a band, use cate(on, basis='spline').")
        check_columns(stored.scorer, source, None if fit is None else fit.source)
        threads = fit.plan.threads if fit is not None and n_jobs is None else threads_for(n_jobs)
        levels = stored.band_levels(source, level) if joint else {}
        return extended(stored.scorer, source, stored.answer(level, levels), threads)

    def tidy(self, level: float | None = None, quantiles: int = 5, joint: bool = False) -> Frame:
        """A projection's coefficients; or for a learner, the effect in each `quantile` of what it `predicted`.

        Args:
            level: The intervals' level. By default the fit's.
            quantiles: How many groups a learner's predictions are cut into.
            joint: Whether the intervals of one fit cover all at once.
        """
        level = level_of(results := self._fit("tidy"), level)
        check_number("quantiles", quantiles, 2, 100, whole=True)

        def coefficients(model: Projection) -> list[Estimate]:
            own = model.band_level(model.coefficient_points, level, results.plan.seed) if joint else None
            return [replace(each, joint_level=own) for each in model.coefficients()]

        if self.has_bands:
            return answer(results, self._each(coefficients), {"coefficient": pl.String}, level)
        findings = self._each(lambda model: calibration.quantile_effects(model, quantiles, level if joint else None))
        warn_of([each.note for each in findings if each.details])
        return answer(results, findings, {"quantile": pl.Int64, "predicted": pl.Float64, "p_equal": pl.Float64}, level)

    def test(self, level: float | None = None) -> Frame:
        """Whether the effect varies at all.

        For a projection it is an F test that every coefficient but the first is zero. For a learner, `estimate` is
        the calibration slope, 0 for noise and 1 for predictions that are to scale, and `p_value` is one-sided.
        """
        level = level_of(results := self._fit("test"), level)
        if self.has_bands:
            findings = self._each(lambda model: [model.test()])
            numbers: dict[str, Any] = {
                name: [each.details.get(name, np.nan) for each in findings] for name in ("statistic", "p_value")
            }
        else:
            findings = self._each(lambda model: [calibration.calibration(model)])
            slope, error, dof = np.array([(each.estimate, each.std_error, each.dof) for each in findings]).T.copy()
            numbers = t_columns(slope, error, dof, level)
            constant = [each.n_obs is not None and each.note is not None for each in findings]
            numbers["p_value"] = np.where(constant, 1.0, special.stdtr(dof, -numbers["statistic"]))
        columns = [counts("n_obs", (each.n_obs for each in findings)), text("note", (each.note for each in findings))]
        return frame(results, self._rows, [*columns, *map(floats, numbers, numbers.values())])

    def curve(self, column: Name = None, points: int = 50, level: float | None = None) -> Frame:
        """The effect along one column of `on`, averaged over the others, in the shape that a chart needs.

        `conf_low` and `conf_high` hold at each point, and `band_low` and `band_high` at all of them at once. They are
        null for a learner, except that a causal forest has the first two.

        Args:
            column: By default the first of `on`. All the terms that are computed from it move with it.
            points: The most values of a number. They are observed ones, from its 1st to its 99th percentile.
            level: The intervals' level. By default the fit's.
        """
        results, column = self._fit("curve"), curves.axis(self.on, column)
        check_number("points", points, 2, 500, whole=True)
        return curves.curve(results, self._models, self._limits, self.on, column, points, level_of(results, level))

    def qini(self, frame: Any = None, points: int = 20, level: float | None = None) -> Frame:
        """The gain for each row, as `estimate`, from treating the top `share` by predicted effect and not none.

        `random` is the gain from treating as many at random. `area` lies between the two curves, from `area_low` to
        `area_high`, and `p_area` is the one-sided p-value that the ranking does no better than chance.

        Args:
            frame: New rows in memory, with every column that the fit used. By default each fold of the fitted rows is
                ranked by a model of the folds before it.
            points: How many evenly spaced shares.
            level: The intervals' level. By default the fit's.
        """
        results, models = self._fit("qini"), dict(zip(self._rows, self._models, strict=True))
        if frame is None:
            return uplift.qini_out_of_fold(results, models, points, level_of(results, level))
        assert self._fit_again is not None
        level = level_of(results, level)
        return uplift.qini_on_new_rows(results, models, self._stored, frame, self._fit_again, points, level)

    def average(self, level: float | None = None) -> Frame:
        """The average effect with the fit's doubly robust error, beside the mean of what this model `predicted`.

        Args:
            level: The interval's level. By default the fit's.
        """
        results = self._fit("average")
        return average(results, self._rows, self._models, self._limits, level_of(results, level))

    def importance(self) -> Frame:
        """Each `column`'s `importance`, largest first: the variance of the effect that the model explains through it.

        It is measured so that a column of noise gets about zero, on either side, however many values it has.
        `std_error` says how much of it may be chance.
        """
        return importance.importance(self._fit("importance"), self._rows, self._models, self.on)

    def _each(self, work: Callable[[Any], list[Estimate]]) -> list[Estimate]:
        models = dict(zip(self._rows, self._models, strict=True))

        return findings_of_models(self._fit("This question"), models, lambda model, _: work(model))


def cate(results: Results, on: Columns, basis: str | None, knots: int | None, learner: Any) -> Cate[Any]:
    """The model of `Analysis.cate`: a projection, or with `learner` a flexible fit."""
    if learner is not None:
        in_memory(results, "cate with learner=")
    names = further_columns(results, on, "on")
    if learner is not None and (basis is not None or knots is not None):
        raise DMLError("basis= and knots= describe a projection, and learner= a flexible fit. Pass one or the other.")
    check_number("knots", knots, 3, 50, whole=True, optional=True)
    if basis is not None and one_of("basis", basis, ("linear", "spline")) == "linear" and knots:
        raise DMLError("knots= belongs to basis='spline', not 'linear'.")
    check_not_wild(results, "cate")
    results = replace(results, asked=(*names, *(curves.axis(names, name) for name in names)))
    if learner is not None:
        rows, learners = learned(results, names, chosen := as_effect_learner(learner))
        stored_as = StoredForestCate if isinstance(chosen, CausalForest) else StoredCate
        return Cate(names, False, results, rows, learners, limits_of(results, rows), stored_as)
    rows, further = applicable(results, "projection", unadjusted), beside_modifiers(results, names)
    results, encode = replace(results, source=further.source), encoder(results, names, further)
    options = knots or (5 if basis == "spline" else None), results.plan.bytes_allowed

    def work(row: Estimate, evidence: Evidence) -> Projection:
        return project(row, evidence, further.rows(row, evidence), encode(row, evidence), *options)

    models = answer_each(results, rows, work, further.each)
    warn_of([model.note for model in models if not isinstance(model, str)])
    return Cate(names, True, results, rows, models, limits_of(results, rows))


def learned(
    results: Results, on: tuple[Name, ...], learner: Learner | CausalForest
) -> tuple[list[Estimate], list[MetaLearner | str]]:
    """The rows whose effects can be learned, each with its model or the cause that it has none."""
    plan, is_forest = results.plan, isinstance(learner, CausalForest)
    # With instruments no row has a signal of its own, and a forest solves the score nearby, as a projection does.
    question: Question = "projection" if plan.roles.z and is_forest else "signal"
    rows = applicable(results, question, lambda each: meta_learners.objection(plan, each, is_forest))
    encode = encoder(results, on)

    def work(row: Estimate, evidence: Evidence) -> MetaLearner:
        if isinstance(learner, CausalForest):
            return causal_forest.learn(plan, row, evidence, encode(row, evidence), learner)
        return meta_learners.learn(plan, row, evidence, encode(row, evidence), learner)

    models = answer_each(results, rows, work)
    warn_of([model.note for model in models if not isinstance(model, str)])
    return rows, models
