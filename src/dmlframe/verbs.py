"""The public verbs. Each takes a frame first, returns the same kind of frame, and never changes its input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from dmlframe.analysis import Analysis
from dmlframe.core.errors import DMLError, one_of
from dmlframe.design.roles import Columns, Name
from dmlframe.engine.calls import plan_of, run
from dmlframe.engine.fold_columns import fold_columns
from dmlframe.engine.lazy_columns import with_lazy_folds, with_lazy_residuals
from dmlframe.engine.residuals import residual_columns
from dmlframe.results.tidy import tidy
from dmlframe.sources import open_source
from dmlframe.sources.stream import StreamSource

Frame = TypeVar("Frame")
Names = str | Sequence[str]
Missing = Literal["auto", "drop", "indicator", "raise"]
Vcov = Literal["auto", "HC0", "HC1", "HC2", "HC3"]
Adjust = Literal["holm", "bonferroni", "bh", "romano_wolf"]


def fit(
    frame: Frame,
    y: Columns,
    d: Columns,
    x: Columns,
    *,
    z: Columns = None,
    by: Columns = None,
    method: Names = "dml2",
    learner: Any = "auto",
    learner_y: Any = None,
    learner_d: Any = None,
    learner_z: Any = None,
    estimand: Names = "coef",
    score: Literal["auto", "partialling_out", "iv_type"] = "auto",
    folds: int | Columns = 5,
    repeats: int | Literal["auto"] = "auto",
    seed: int = 0,
    key: Name = None,
    cluster: Columns = None,
    weights: Name = None,
    absorb: Columns = None,
    always: Columns = None,
    reference: Any = None,
    propensity: float | str | None = None,
    clip: float = 0.01,
    missing: Missing = "auto",
    vcov: Vcov = "auto",
    level: float = 0.95,
    adjust: Adjust | None = None,
    max_train_rows: int | None = None,
    memory_limit: float | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Frame:
    """Estimate the effect of `d` on `y`, holding `x` fixed, as a tidy frame.

    Args:
        frame: The data: a Polars frame, eager or lazy, or a pandas, DuckDB, Dask or Spark one.
        y: The outcome, or a list. Each outcome keeps its own complete rows.
        d: The treatment, or a list. Each is estimated with the others held fixed.
        x: The controls: names, Polars selectors, or both. A selector passes over columns with another role. `[]` is
            no controls.
        z: Instruments.
        by: Columns whose every observed group gets a fit of its own.
        method: `unadjusted`, `ols`, `partialling_out`, `double_selection`, `debiased_lasso`, `dml1` or `dml2`; a
            list; or `"all"`.
        learner: A name, a `dmlframe.learners` object or a scikit-learn estimator. A list, or a dict of label to
            learner, gives a row for each on the same folds.
        learner_y: Replaces `learner` for the outcome.
        learner_d: Replaces `learner` for the treatment.
        learner_z: Replaces `learner` for the instruments.
        estimand: `coef` (the partially linear coefficient), `ate`, `att` or `late`; or a list.
        score: `auto` is doubly robust, compares arms in pairs, and absorbs levels that are too thin to learn.
            `partialling_out` and `iv_type` are the textbook's.
        folds: A count, a column, or a list of columns (one for each repeat). 1 is no splitting, for linear learners.
        repeats: `auto` averages a noisy learner's predictions over a few splits. A count splits that often, and the
            result is the median.
        seed: Fixes the folds and every learner.
        key: A row id. Folds then depend on it and the seed alone. With it or `cluster`, a lazy frame is streamed;
            with neither, the columns used are collected.
        cluster: One or two columns that govern the folds and the variance. By default an absorbed effect, or
            the units for which the treatment turns out to have been set; `[]` is none.
        weights: Sampling weights, used in every learner and in the score.
        absorb: Fixed effects.
        always: Controls that are never penalised or dropped by selection.
        reference: The untreated level of a categorical treatment, or a dict with one for each treatment.
        propensity: A known chance of treatment (with `z`, of the instrument): a number, a column or `"constant"`.
        clip: Estimated propensities are kept within `clip` and `1 - clip`.
        missing: `drop` the rows, add an `indicator` (controls only), or `raise`. `auto` drops them, unless the
            propensity is known or the learners take missing values.
        vcov: `auto` allows for dependent folds, few effective rows or clusters, and rare events. `HC0` to `HC3` are
            the textbook's.
        level: The intervals' level.
        adjust: `holm`, `bonferroni`, `bh` or `romano_wolf` adds `p_adjusted`, over the rows of one method and learner.
        max_train_rows: A bound on the rows that trees, networks and scikit-learn estimators train on.
        memory_limit: A bound in bytes on what a fit may collect or allocate. By default half the machine's memory.
        n_jobs: Threads. By default all usable cores.
        progress: Whether to show a bar. By default one appears after two seconds, in a terminal or notebook.

    Raises:
        DMLError: The data or the options do not allow an estimate. With `by`, a group that fails gets nulls and a
            note instead.
    """
    return _tidy(locals())


def analyze(
    frame: Frame,
    y: Columns,
    d: Columns,
    x: Columns,
    *,
    z: Columns = None,
    by: Columns = None,
    method: Names = "dml2",
    learner: Any = "auto",
    learner_y: Any = None,
    learner_d: Any = None,
    learner_z: Any = None,
    estimand: Names = "coef",
    score: Literal["auto", "partialling_out", "iv_type"] = "auto",
    folds: int | Columns = 5,
    repeats: int | Literal["auto"] = "auto",
    seed: int = 0,
    key: Name = None,
    cluster: Columns = None,
    weights: Name = None,
    absorb: Columns = None,
    always: Columns = None,
    reference: Any = None,
    propensity: float | str | None = None,
    clip: float = 0.01,
    missing: Missing = "auto",
    vcov: Vcov = "auto",
    level: float = 0.95,
    adjust: Adjust | None = None,
    max_train_rows: int | None = None,
    memory_limit: float | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Analysis[Frame]:
    """Fit as `fit` does, with the same options, and keep the fit for further questions."""
    options = dict(locals())
    source = open_source(frame, held=True)
    return Analysis(run(*plan_of(source, options), keep=True))


def estimate(
    frame: Frame,
    y: Columns = None,
    d: Columns = None,
    *,
    z: Columns = None,
    folds: Columns = None,
    method: Names = "dml2",
    by: Columns = None,
    cluster: Columns = None,
    weights: Name = None,
    vcov: Vcov = "auto",
    level: float = 0.95,
    adjust: Adjust | None = None,
) -> Frame:
    """The tidy result from residual columns, whoever made them. Several treatments enter one regression.

    After `with_residuals` it needs no arguments, and equals `fit`: whatever is left out comes from the `dml_design`
    column. `[]` overrides an inherited `cluster`, `weights` or `by`, and naming `y` leaves out `by` and `z`.
    `folds` names the fold column, which only `dml1` needs. The other options are those of `fit`.
    """
    return _tidy(locals())


def with_residuals(
    frame: Frame,
    y: Columns,
    d: Columns,
    x: Columns,
    *,
    z: Columns = None,
    by: Columns = None,
    learner: Any = "auto",
    learner_y: Any = None,
    learner_d: Any = None,
    learner_z: Any = None,
    score: Literal["auto", "partialling_out"] = "auto",
    folds: int | Name = 5,
    repeats: Literal["auto", 1] = "auto",
    seed: int = 0,
    key: Name = None,
    cluster: Columns = None,
    weights: Name = None,
    absorb: Columns = None,
    always: Columns = None,
    reference: Any = None,
    missing: Missing = "auto",
    max_train_rows: int | None = None,
    memory_limit: float | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Frame:
    """The frame plus `<column>_hat` and `<column>_resid` for each of `y`, `d` and `z`, cross-fitted on `x`.

    It also adds `dml_design`, from which `estimate` learns the clusters, weights and the rest, and `fold` when it makes
    the folds. Rows that are left out get nulls. The options are those of `fit`.
    """
    options = dict(locals())
    source = open_source(frame)
    source, plan = plan_of(source, options)
    if len(plan.requests) > 1 or plan.repeats > 1:
        raise DMLError("with_residuals takes one learner and one fold column. To combine learners, use Stack([...]).")
    one_of("score", score, ("auto", "partialling_out"))
    if isinstance(source, StreamSource):
        return source.kind.returned(with_lazy_residuals(source, plan))
    return source.with_columns(residual_columns(source, plan))


def with_folds(
    frame: Frame,
    folds: int = 5,
    *,
    stratify: Columns = None,
    cluster: Columns = None,
    key: Name = None,
    by: Columns = None,
    repeats: int = 1,
    seed: int = 0,
    name: str = "fold",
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
    """
    source = open_source(frame)
    source, roles = source.resolved({"stratify": stratify, "cluster": cluster, "key": key, "by": by})
    if isinstance(source, StreamSource):
        return source.kind.returned(with_lazy_folds(source, roles, folds, repeats, seed, name))
    return source.with_columns(fold_columns(source, roles, folds, repeats, seed, name))


def _tidy(options: dict[str, Any]) -> Any:
    source = open_source(options["frame"])
    source, plan = plan_of(source, options)
    return tidy(run(source, plan, keep=plan.adjust == "romano_wolf"), plan.level, plan.adjust)
