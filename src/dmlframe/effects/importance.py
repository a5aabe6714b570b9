"""How much of the effect's variance a model explains through each column.

It is half the rise in the effect's mean squared error when the column's values come from other rows. For a term that
adds to the others, that is the term's variance. For a learner, it is at most what the predictions vary by through the
column, and all the columns together get no more than the predictions' variance.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.folds import salt, shuffle
from dmlframe.design.roles import Name
from dmlframe.effects.curves import axis, by_weight, mean_and_variance
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.projection import Projection
from dmlframe.effects.questions import answer_each, in_memory
from dmlframe.results.tidy import table
from dmlframe.results.values import Estimate, Evidence, Results

_PURPOSE = 6  # of the seed
_PREDICTIONS, _FEWEST_ROWS = 1_000_000, 10_000  # for all the columns together; and for each, where there are so many
_PAIRS, _MOST_DONORS = 40_000, 4  # of a row and a donor, for each column; and for each row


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
        values, note = (np.full((2, len(terms)), np.nan), found) if isinstance(found, str) else (found, None)
        ranked = sorted(zip(terms, *values.tolist(), strict=True), key=lambda each: -each[1])
        for name, value, variance in ranked:
            records.append((row, {"column": str(name), "note": note, "importance": value, "std_error": variance**0.5}))
    kinds = {"column": pl.String, "note": pl.String, "importance": pl.Float64, "std_error": pl.Float64}
    return table(results, records, kinds)


def _of_projection(model: Projection, weights: Floats, groups: Sequence[Sequence[Name]]) -> Floats:
    """The variance of each column's terms, less what their coefficients' errors add, which grows with their number."""
    values, out = model.basis.values(model.modifiers.block), np.zeros((2, len(groups)))
    for place, names in enumerate(groups):
        own = np.flatnonzero([source is not None and source in names for source in model.basis.sources])
        products = (values[own] * weights) @ values[own].T / weights.sum()
        for slopes, errors in zip(model.estimates[:, own], model.covariances[:, own[:, None], own], strict=True):
            moved, noise = products @ slopes, products @ errors
            chance = 2 * np.sum(noise * noise.T)  # the variance for a column that has no effect
            out[:, place] += slopes @ moved - np.trace(noise), max(4 * moved @ errors @ moved - chance, chance)
    return out / len(model.estimates)


def _of_learner(model: MetaLearner, repeat: int, groups: Sequence[Sequence[Name]]) -> Floats:
    """Measured on held-out rows, where a column of noise predicts no better than its copy from another row.

    The second row of the result is the variance of the first.
    """
    whole, modifiers, out = model.weighted[repeat], model.modifiers, np.zeros((2, len(groups)))
    most = max(_PREDICTIONS // (len(groups) * len(model.fits)), _FEWEST_ROWS)
    rows = shuffle(whole.batch.ids, None, salt(whole.repeat.seed, _PURPOSE))[:most]
    scored, block = whole.take(rows), modifiers.block.take(rows)
    (outcome, (treatment,), _), weights = scored.terms, scored.batch.weights
    before, shares = model.held_out_at(repeat, rows, block), weights * treatment**2
    loading = treatment * (outcome - before * treatment) / np.average(treatment**2, weights=weights)
    # Each fold's model has noise of its own, which the predictions average away.
    varied, held_out = (np.cov(each, aweights=shares, ddof=0) for each in (model.predict(block), before))
    kept = min(varied / held_out, 1.0) if held_out else 0.0
    # Donors come in proportion to their weights, as the rows that they lend to do.
    donors, turns = by_weight(rows, weights, len(rows)), int(np.clip(min(_PAIRS, most) // len(rows), 1, _MOST_DONORS))
    lent = np.concatenate([np.roll(donors, len(rows) * (turn + 1) // (turns + 1)) for turn in range(turns)])
    again = np.tile(rows, turns)
    for place, names in enumerate(groups):
        if any(name in modifiers.layout.sources for name in names):
            changes = before - model.held_out_at(repeat, again, modifiers.mixed(names, lent, again)).reshape(turns, -1)
            moved = np.mean(changes**2, axis=0) / 2 * treatment**2 / np.average(treatment**2, weights=weights)
            rise, variance = mean_and_variance(scored, moved + changes.mean(axis=0) * loading)
            # A few large outcomes can make the rise far greater than anything that the model does with the column.
            limit = kept * np.average(moved, weights=weights)
            out[:, place] = np.clip(rise, -limit, limit), variance
    if (total := out[0].clip(min=0).sum()) > varied:  # an interaction counts for each of its columns
        out[0] *= varied / total
    return out
