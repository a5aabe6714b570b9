"""The options of the verbs. Each is declared once, here, with its type, its default and its meaning."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from dmlframe.design.roles import Columns
from dmlframe.estimands import Estimand, EstimandName

P = ParamSpec("P")
Frame = TypeVar("Frame")
Options = TypeVar("Options")
Result = TypeVar("Result")

Method = Literal["unadjusted", "ols", "partialling_out", "double_selection", "debiased_lasso", "dml1", "dml2"]
Missing = Literal["auto", "drop", "indicator", "weight", "raise"]
Score = Literal["auto", "partialling_out", "iv_type"]
Vcov = Literal["auto", "HC0", "HC1", "HC2", "HC3", "wild"]
Adjust = Literal["holm", "bonferroni", "bh", "romano_wolf"]


@dataclass(frozen=True, eq=False)
class LearningOptions:
    """What every verb that learns takes.

    Args:
        frame: The data: a Polars, pandas, pyarrow, Ibis, DuckDB, Dask or Spark frame, or any that narwhals knows.
        y: The outcome, or a list. Each outcome keeps its own complete rows.
        d: The treatment, or a list. Each is estimated with the others held fixed.
        x: The controls: names, selectors, expressions or a `formula`. A selector passes over columns with another
            role. `[]` is no controls.
        by: Columns whose every observed group gets a fit of its own.
        learner: A name, a `dmlframe.learners` object or a scikit-learn estimator. In `fit`, a list, or a dict of label
            to learner, gives a row for each on the same folds.
        learner_y: Replaces `learner` for the outcome.
        learner_d: Replaces `learner` for the treatment.
        folds: A count, a column, or a list of columns (one for each repeat). 1 is no splitting, for linear learners.
        repeats: `auto` averages a noisy learner's predictions over a few splits. A count splits that often, and the
            result is the median.
        seed: Fixes the folds and every learner.
        key: A row id. Folds then depend on it and the seed alone. With it, `cluster` or `serial`, a lazy frame is
            streamed; with none, the columns used are collected.
        cluster: One or two columns that govern the folds and the variance. By default an absorbed effect, or
            the units for which the treatment turns out to have been set; `[]` is none.
        serial: A time column along which errors are dependent. Folds are then blocks of time, and the variance is
            Newey-West's, or Driscoll-Kraay's with several rows at a time.
        weights: Sampling weights, used in every learner and in the score.
        absorb: Fixed effects.
        always: Controls that are never penalised or dropped by selection.
        reference: The untreated level of a categorical treatment, or a dict with one for each treatment.
        missing: `drop` the rows, add an `indicator` (controls only), or `raise`. `auto` drops them, unless the
            propensity is known or the learners take missing values. `weight` is `auto`, except that rows with a missing
            outcome stay, and are adjusted for as missing at random.
        max_train_rows: A bound on the rows that trees, networks and scikit-learn estimators train on.
        memory_limit: A bound in bytes on what a fit may collect or allocate. By default half the usable memory.
        n_jobs: Threads. By default all usable cores.
        progress: Whether to show a bar. By default one appears after two seconds, in a terminal or notebook.
    """

    y: Columns
    d: Columns
    x: Columns = None
    _: KW_ONLY
    by: Columns = None
    learner: Any = "auto"
    learner_y: Any = None
    learner_d: Any = None
    folds: int | Columns = 5
    repeats: int | Literal["auto"] = "auto"
    seed: int = 0
    key: Columns = None
    cluster: Columns = None
    serial: Columns = None
    weights: Columns = None
    absorb: Columns = None
    always: Columns = None
    reference: Any = None
    missing: Missing = "auto"
    max_train_rows: int | None = None
    memory_limit: float | None = None
    n_jobs: int | None = None
    progress: bool | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualOptions(LearningOptions):
    """What `with_residuals` takes besides.

    Args:
        z: Instruments.
        learner_z: Replaces `learner` for the instruments.
        score: `auto` is doubly robust, compares arms in pairs, and absorbs levels that are too thin to learn.
            `partialling_out` and, in `fit`, `iv_type` are the textbook's.
    """

    z: Columns = None
    learner_z: Any = None
    score: Score = "auto"


@dataclass(frozen=True, eq=False, kw_only=True)
class PropensityOptions(LearningOptions):
    """What the verbs that weight by a propensity take besides.

    Args:
        propensity: A known chance of treatment (in a fit with `z`, of the instrument): a number, a column,
            `"constant"`, or a dict with a number or a column for each arm.
        clip: Estimated propensities are kept within `clip` and `1 - clip`.
    """

    propensity: float | Columns | Mapping[Any, float | Columns] = None
    clip: float = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class FitOptions(PropensityOptions, ResidualOptions):
    """What `fit` and `analyze` take besides.

    Args:
        estimand: What to estimate: a name such as `coef` (the partially linear coefficient) or `ate`, an object of
            `dmlframe.estimands`, or a list of them.
        method: `unadjusted`, `ols`, `partialling_out`, `double_selection`, `debiased_lasso`, `dml1` or `dml2`; a
            list; or `"all"`.
        frequencies: A column of counts: each row stands for that many equal rows.
        vcov: `auto` allows for dependent folds, few effective rows or clusters, and rare events. `HC0` to `HC3` are
            the textbook's. `wild` is the wild cluster bootstrap, for few clusters.
        level: The intervals' level.
        adjust: `holm`, `bonferroni`, `bh` or `romano_wolf` adds `p_adjusted`, over the rows of one method and learner.
    """

    estimand: EstimandName | Estimand | Sequence[EstimandName | Estimand] = "coef"
    method: Method | Literal["all"] | Sequence[Method] = "dml2"
    frequencies: Columns = None
    vcov: Vcov = "auto"
    level: float = 0.95
    adjust: Adjust | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectOptions(PropensityOptions):
    """What `with_effects` takes besides.

    Args:
        on: The columns that the effect may vary with. By default the controls.
        learner_effect: The learner of the effect itself.
        estimand: `ate` is the DR-learner, and the default for a treatment with arms. `coef` is the R-learner, and the
            default for a continuous treatment or with `absorb`.
    """

    on: Columns = None
    learner_effect: Any = "auto"
    estimand: Literal["coef", "ate"] | Estimand | None = None


def takes(
    options: Callable[P, Options],
) -> Callable[[Callable[[Frame, Options], Result]], Callable[Concatenate[Frame, P], Result]]:
    """Turn a function of a frame and an options object into a verb whose parameters are that object's fields.

    Type checkers and editors read the parameters from `P`, and `help` from the signature and docstring made here.
    """
    parents: Any = reversed(inspect.getmro(options)[:-1])  # type: ignore[arg-type]
    meanings = "".join(inspect.cleandoc(each.__doc__).partition("Args:")[2] for each in parents)

    def decorate(function: Callable[[Frame, Options], Result]) -> Callable[Concatenate[Frame, P], Result]:
        @functools.wraps(function)
        def verb(frame: Frame, *args: P.args, **kwargs: P.kwargs) -> Result:
            try:
                given = options(*args, **kwargs)
            except TypeError as error:  # it would name the options' class, which the caller never saw
                raise TypeError(f"{function.__name__}(){str(error).partition('()')[2]}") from None
            return function(frame, given)

        own = inspect.signature(function)
        signature = own.replace(parameters=[own.parameters["frame"], *inspect.signature(options).parameters.values()])
        verb.__dict__["__signature__"] = signature
        verb.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:{meanings}"
        return verb

    return decorate
