"""The verb that adds each row's effect to a frame."""

from __future__ import annotations

from typing import Any, Literal, TypeVar

from dmlframe.core.errors import DMLError, one_of
from dmlframe.design.columns import is_text
from dmlframe.design.roles import Columns, Name
from dmlframe.effects.cate import held_out_columns
from dmlframe.effects.columns import further_columns
from dmlframe.engine.calls import Results, plan_of, run
from dmlframe.engine.plan import Plan
from dmlframe.engine.residuals import check_free
from dmlframe.learners.names import as_learner
from dmlframe.sources import open_memory
from dmlframe.sources.memory import MemorySource, blank_to_null

Frame = TypeVar("Frame")


def with_effects(
    frame: Frame,
    y: Columns,
    d: Columns,
    x: Columns,
    *,
    on: Columns = None,
    by: Columns = None,
    learner: Any = "auto",
    learner_y: Any = None,
    learner_d: Any = None,
    learner_effect: Any = "auto",
    estimand: Literal["coef", "ate"] | None = None,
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
    missing: Literal["auto", "drop", "indicator", "raise"] = "auto",
    max_train_rows: int | None = None,
    memory_limit: float | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Frame:
    """The frame plus `effect`: each row's effect of `d` on `y`, from a model that did not train on its fold.

    Rows that are left out get nulls. With several outcomes, treatments or arms, each gets a column that ends in its
    label. To check that the variation is real, use `analyze(...).cate(on, learner="auto").test()`.

    Args:
        on: The columns that the effect may vary with. By default the controls.
        learner_effect: The learner of the effect itself.
        estimand: `ate` is the DR-learner, and the default for a treatment with arms. `coef` is the R-learner, and the
            default for a dose or with `absorb`.

    The other options are those of `fit`.
    """
    options = {**locals(), "learner_z": None, "score": "auto"}
    source = open_memory(frame)
    _, plan = plan_of(source, {**options, "estimand": "coef"})
    if len(plan.requests) > 1:
        raise DMLError("with_effects takes one learner. To combine learners, use Stack([...]).")
    options["estimand"] = _default(source, plan) if estimand is None else one_of("estimand", estimand, ("coef", "ate"))
    source, plan = plan_of(source, options)
    # Everything that can be refused is, before any learner runs.
    names = further_columns(Results(source, plan, source.groups(()), ()), plan.roles.x if on is None else on, "on")
    chosen = as_learner(learner_effect)
    check_free(["effect"], source.names)
    columns = held_out_columns(run(source, plan, keep=True), names, chosen)
    check_free(columns, source.names)
    return source.with_columns(columns)


def _default(source: MemorySource, plan: Plan) -> str:
    def has_arms(name: Name) -> bool:
        series = source.series(name)
        return is_text(series.dtype) or blank_to_null(series).drop_nulls().n_unique() == 2

    named = plan.reference is not None and len(plan.roles.d) == 1
    return "ate" if not plan.roles.absorb and (named or all(map(has_arms, plan.roles.d))) else "coef"
