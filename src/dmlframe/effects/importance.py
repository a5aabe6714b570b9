"""How much of the effect's variance a model explains through each column.

It is half the rise in the effect's mean squared error when the column's values come from other rows. For a term that
adds to the others, that is the term's variance.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.folds import salt, shuffle
from dmlframe.design.roles import Name
from dmlframe.effects.curves import axis
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.projection import Projection
from dmlframe.effects.questions import answer_each, in_memory
from dmlframe.results.tidy import table
from dmlframe.results.values import Estimate, Evidence, Results

_PURPOSE = 6  # of the seed
_PREDICTIONS, _FEWEST_ROWS = 1_000_000, 10_000  # for all the columns together; and for each, where there are so many


def importance(
    results: Results, rows: Sequence[Estimate], models: Sequence[Projection | MetaLearner | str], on: Sequence[Name]
) -> Any:
    """The table of `Cate.importance`. Several terms of one column, as in a spline, count together."""
    in_memory(results, "importance")
    terms: dict[Name, list[Name]] = {}
    for name in on:
        terms.setdefault(axis(on, name), []).append(name)
    fitted, groups = dict(zip(rows, models, strict=True)), list(terms.values())

    def measured(row: Estimate, evidence: Evidence) -> Floats | str:
        if isinstance(model := fitted[row], str):
            return model
        if isinstance(model, Projection):
            return _of_projection(model, evidence.batch.weights, groups)
        return np.mean([_of_learner(model, repeat, groups) for repeat in range(len(model.fits))], axis=0)

    records: list[tuple[Estimate, dict[str, Any]]] = []
    for row, found in zip(rows, answer_each(results, rows, measured), strict=True):
        values, note = (np.full(len(terms), np.nan), found) if isinstance(found, str) else (found, None)
        ranked = sorted(zip(terms, values.tolist(), strict=True), key=lambda pair: -pair[1])
        records += [(row, {"column": str(name), "note": note, "importance": value}) for name, value in ranked]
    return table(results, records, {"column": pl.String, "note": pl.String, "importance": pl.Float64})


def _of_projection(model: Projection, weights: Floats, groups: Sequence[Sequence[Name]]) -> Floats:
    """The variance of each column's terms, less what their coefficients' errors add, which grows with their number."""
    values, out = model.basis.values(model.modifiers.block), np.zeros(len(groups))
    for place, names in enumerate(groups):
        own = np.flatnonzero([source is not None and source in names for source in model.basis.sources])
        products = (values[own] * weights) @ values[own].T / weights.sum()
        pairs = zip(model.estimates[:, own], model.covariances[:, own[:, None], own], strict=True)
        out[place] = np.mean([slopes @ products @ slopes - np.sum(products * errors) for slopes, errors in pairs])
    return out


def _of_learner(model: MetaLearner, repeat: int, groups: Sequence[Sequence[Name]]) -> Floats:
    """Measured on held-out rows, where a column of noise predicts no better than its copy from another row."""
    scored, modifiers, out = model.weighted[repeat], model.modifiers, np.zeros(len(groups))
    most = max(_PREDICTIONS // (len(groups) * len(model.fits)), _FEWEST_ROWS)
    rows = shuffle(scored.batch.ids, None, salt(scored.repeat.seed, _PURPOSE))[:most]
    outcome, treatment, weights = (
        scored.terms.outcome[rows],
        scored.terms.regressors[0, rows],
        scored.batch.weights[rows],
    )
    before = model.held_out_at(repeat, rows, modifiers.block.take(rows))
    # Donors come in proportion to their weights, as the rows that they lend to do.
    turns = (np.arange(len(rows)) + 0.5) / len(rows) * weights.sum()
    donors = np.roll(rows[weights.cumsum().searchsorted(turns)], len(rows) // 2)
    for place, names in enumerate(groups):
        if any(name in modifiers.layout.sources for name in names):
            change = treatment * (before - model.held_out_at(repeat, rows, modifiers.mixed(names, donors, rows)))
            out[place] = weights @ (change * (outcome - before * treatment + change / 2))
    return out / (weights @ treatment**2)
