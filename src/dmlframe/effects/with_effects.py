"""The statistics of `with_effects`: which estimand it learns from, and each row's held-out effect."""

from __future__ import annotations

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.design.columns import blank_to_null, is_text
from dmlframe.design.roles import Name
from dmlframe.effects.cate import learned
from dmlframe.effects.limits import limits_of
from dmlframe.effects.modifiers import column_stems
from dmlframe.effects.questions import (
    in_memory,
)
from dmlframe.estimands import ATE, Coef, Estimand
from dmlframe.learners.base import Learner
from dmlframe.learners.causal_forest import CausalForest
from dmlframe.planning.plan import Plan
from dmlframe.results.tidy import floats
from dmlframe.results.values import Results
from dmlframe.sources.memory import MemorySource


def held_out_columns(results: Results, on: tuple[Name, ...], learner: Learner | CausalForest) -> dict[str, pl.Series]:
    """Each fitted row's effect by the models that did not train on it, at a level that all folds share."""
    rows, models = learned(results, on, learner)
    stems, height = column_stems(rows, "effect"), in_memory(results, "with_effects").height
    columns: dict[str, Floats] = {stem: np.full(height, np.nan) for stem in dict.fromkeys(stems)}
    for stem, model, limit in zip(stems, models, limits_of(results, rows).values(), strict=True):
        if not isinstance(model, str):
            columns[stem][model.repeats[0].batch.positions] = model.levelled().clip(-limit, limit)
    return {name: floats(name, values) for name, values in columns.items()}


def default_estimand(source: MemorySource, plan: Plan) -> Estimand:
    """What `with_effects` learns from: average effects for a treatment with arms, and otherwise the coefficient."""

    def has_arms(name: Name) -> bool:
        series = source.series(name)
        return is_text(series.dtype) or blank_to_null(series).drop_nulls().n_unique() == 2

    named = plan.reference is not None and len(plan.roles.d) == 1
    return ATE() if not plan.roles.absorb and (named or all(map(has_arms, plan.roles.d))) else Coef()
