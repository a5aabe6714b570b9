"""A CATE's mean prediction, beside the doubly robust estimate of the same average."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.projection import Projection
from dmlframe.effects.questions import answer, answer_each, in_memory
from dmlframe.effects.scored import Scored
from dmlframe.results.values import Estimate, Evidence, Results


def average(
    results: Results,
    rows: Sequence[Estimate],
    models: Sequence[Projection | MetaLearner | str],
    limits: Mapping[Estimate, float],
    level: float,
) -> Any:
    """The table of `Cate.average`.

    The mean of any model's effects plus the mean of what they leave of the score is the fit's own estimate. So its
    error is the fit's, and owes nothing to how well the model was tuned.
    """
    in_memory(results, "average")
    fitted = dict(zip(rows, models, strict=True))

    def predicted(row: Estimate, evidence: Evidence) -> float:
        if isinstance(model := fitted[row], str):
            return np.nan
        effects, own = model.predict(model.modifiers.block), evidence.coefficient
        scored = Scored.each(evidence)[0]
        pulls = scored.repeat.solution.root.loadings(scored.batch)[own] * scored.terms.regressors[own]
        return float(np.average(effects.clip(-limits[row], limits[row]), weights=scored.batch.weights * pulls))

    means = (None if isinstance(each, str) else each for each in answer_each(results, rows, predicted))
    shown = [replace(row, details={"predicted": mean}) for row, mean in zip(rows, means, strict=True)]
    return answer(results, shown, {"predicted": pl.Float64}, level)
