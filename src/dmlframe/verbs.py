"""The public verbs. Each takes a frame first, returns the same kind of frame, and never changes its input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from dmlframe.analysis import Analysis
from dmlframe.columns.folds import fold_columns
from dmlframe.columns.lazy import with_lazy_folds, with_lazy_residuals
from dmlframe.columns.residuals import residual_columns
from dmlframe.core.errors import DMLError, check_free, one_of
from dmlframe.core.memory import hand_back
from dmlframe.core.workers import threads_for
from dmlframe.design.roles import Columns
from dmlframe.effects.columns import further_columns
from dmlframe.effects.meta_learners import offers_read
from dmlframe.effects.with_effects import default_estimand, held_out_columns
from dmlframe.engine import fit as engine
from dmlframe.learners.names import as_effect_learner
from dmlframe.planning.options import Adjust, EffectOptions, FitOptions, ResidualOptions, Vcov, takes
from dmlframe.planning.plan import Plan, plan_of, plan_of_residuals
from dmlframe.results.tidy import tidy
from dmlframe.results.values import Results
from dmlframe.sources import open_memory, open_source
from dmlframe.sources.base import Source
from dmlframe.sources.stream import StreamSource

Frame = TypeVar("Frame")


@takes(FitOptions)
def fit(frame: Frame, options: FitOptions) -> Frame:
    """Estimate the effect of `d` on `y`, holding `x` fixed, as a tidy frame of the same kind as `frame`.

    If the data or the options do not allow an estimate, it raises `DMLError`. With `by`, a group that fails gets nulls
    and a note instead.
    """
    return _tidy(*plan_of(open_source(frame), options))


@takes(FitOptions)
def analyze(frame: Frame, options: FitOptions) -> Analysis[Frame]:
    """Fit as `fit` does, with the same options, and keep the fit for further questions."""
    return Analysis(engine.fit(*plan_of(open_source(frame, held=True), options), keep=True))


def estimate(
    frame: Frame,
    y: Columns = None,
    d: Columns = None,
    *,
    z: Columns = None,
    folds: Columns = None,
    method: Literal["dml1", "dml2"] | Sequence[Literal["dml1", "dml2"]] = "dml2",
    by: Columns = None,
    cluster: Columns = None,
    serial: Columns = None,
    weights: Columns = None,
    vcov: Vcov = "auto",
    level: float = 0.95,
    adjust: Adjust | None = None,
) -> Frame:
    """The tidy result from residual columns, whoever made them. Several treatments enter one regression.

    After `with_residuals` it needs no arguments, and equals `fit`: whatever is left out comes from the `dml_design`
    column. `[]` overrides an inherited `cluster`, `serial`, `weights` or `by`, and naming `y` leaves out `by` and
    `z`. `folds` names the fold column, which only `dml1` needs. The other options are those of `fit`.
    """
    columns = {"y": y, "d": d, "z": z, "folds": folds, "by": by, "cluster": cluster, "serial": serial}
    return _tidy(
        *plan_of_residuals(
            open_source(frame), **columns, weights=weights, method=method, vcov=vcov, level=level, adjust=adjust
        )
    )


@takes(ResidualOptions)
def with_residuals(frame: Frame, options: ResidualOptions) -> Frame:
    """The frame plus `<column>_hat` and `<column>_resid` for each of `y`, `d` and `z`, cross-fitted on `x`.

    It also adds `dml_design`, from which `estimate` learns the clusters, weights and the rest, and `fold` when it makes
    the folds. An expression that `estimate` will need gets a column too. Rows that are left out get nulls.
    """
    source, plan = plan_of(open_source(frame), FitOptions(**vars(options)))
    if len(plan.requests) > 1 or plan.repeats > 1:
        raise DMLError("with_residuals takes one learner and one fold column. To combine learners, use Stack([...]).")
    if plan.missing == "weight":
        raise DMLError("A missing outcome has no residual, so with_residuals cannot take missing='weight'. Use fit.")
    one_of("score", plan.score, ("auto", "partialling_out"))
    if isinstance(source, StreamSource):
        return source.kind.returned(with_lazy_residuals(source, plan))
    return source.with_columns(residual_columns(source, plan))


@takes(EffectOptions)
def with_effects(frame: Frame, options: EffectOptions) -> Frame:
    """The frame plus `effect`: each row's effect of `d` on `y`, from a model that did not train on its fold.

    Rows that are left out get nulls. With several outcomes, treatments or arms, each gets a column that ends in its
    label. To check that the variation is real, use `analyze(...).cate(on, learner="auto").test()`.
    """
    shared = {name: value for name, value in vars(options).items() if name not in ("on", "learner_effect")}
    shared["estimand"] = options.estimand or "coef"
    source, plan = plan_of(open_memory(frame), FitOptions(**shared))
    if len(plan.requests) > 1:
        raise DMLError("with_effects takes one learner. To combine learners, use Stack([...]).")
    estimand = default_estimand(source, plan) if options.estimand is None else plan.requests[0].estimand
    plan = replace(plan, requests=(plan.requests[0]._replace(estimand=estimand),))
    # Everything that can be refused is, before any learner runs.
    if refusal := estimand.refusal("signal"):
        raise DMLError(refusal)
    unfitted = Results(source, plan, source.groups(()), ())
    names = further_columns(unfitted, plan.roles.x if options.on is None else options.on, "on")
    learner = as_effect_learner(options.learner_effect)
    check_free(["effect"], source.names)
    plan = replace(plan, only_offers=offers_read(plan, names))
    results = engine.fit(source, plan, keep=True)
    hand_back(source.height)
    columns = held_out_columns(results, names, learner)
    check_free(columns, source.names)
    return source.with_columns(columns)


def with_folds(
    frame: Frame,
    folds: int = 5,
    *,
    stratify: Columns = None,
    cluster: Columns = None,
    key: Columns = None,
    by: Columns = None,
    repeats: int = 1,
    seed: int = 0,
    name: str = "fold",
    n_jobs: int | None = None,
) -> Frame:
    """The frame plus a column of folds, 0 to `folds` - 1, that does not depend on the order of the rows.

    Args:
        frame: The data. Without `key` or `cluster`, every column of a plain type is hashed.
        folds: How many.
        stratify: Columns whose every combination is spread evenly over the folds.
        cluster: A column whose every level stays in one fold.
        key: A row id. A row's fold then depends on it and the seed alone.
        by: Columns whose every group gets even folds of its own.
        repeats: With more than one, the columns are `fold_0`, `fold_1`, and so on.
        seed: Fixes the folds.
        name: Of the new column.
        n_jobs: Threads. By default all usable cores.
    """
    source, roles = open_source(frame).resolved({"stratify": stratify, "cluster": cluster, "key": key, "by": by})
    if isinstance(source, StreamSource):
        return source.kind.returned(with_lazy_folds(source, roles, folds, repeats, seed, name, threads_for(n_jobs)))
    return source.with_columns(fold_columns(source, roles, folds, repeats, seed, name, threads_for(n_jobs)))


def _tidy(source: Source, plan: Plan) -> Any:
    return tidy(engine.fit(source, plan, keep=plan.adjust == "romano_wolf"), plan.level, plan.adjust)
