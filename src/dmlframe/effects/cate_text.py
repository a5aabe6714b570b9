"""A CATE in a few lines of numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dmlframe.core.errors import listed
from dmlframe.design.roles import Name
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.projection import Projection
from dmlframe.results.values import Estimate, Results

_MOST_MODELS, _MOST_LINES, _ROWS = 4, 12, 5000


def describe(
    results: Results,
    on: Sequence[Name],
    models: Sequence[Projection | MetaLearner | str],
    stems: Sequence[str],
    limits: Mapping[Estimate, float],
) -> str:
    """The text that a `Cate` prints."""
    fitted = [(model, stem) for model, stem in zip(models, stems, strict=True) if not isinstance(model, str)]
    if not fitted:
        return f"Cate on {listed(on)}, with no model: every fit failed."
    first = fitted[0][0]
    how = f"learner {first.label}" if isinstance(first, MetaLearner) else "a projection"
    lines = [f"Cate on {listed(on)}, by {how}"]
    for model, stem in fitted[:_MOST_MODELS]:
        row, keys = model.row, results.groups.keys
        labels = [f"{name} = {_key(keys[name], row.group)}" for name in results.groups.by]
        term = f"{row.term} ({row.contrast})" if row.contrast else row.term
        lines.append(", ".join([f"{stem}: {term} on {row.outcome}", *labels, f"{row.n_obs:,} rows"]))
        lines += _coefficients(model) if isinstance(model, Projection) else _spread(model, limits[row])
    if len(models) > min(len(fitted), _MOST_MODELS):
        lines.append(f"{min(len(fitted), _MOST_MODELS)} of {len(models):,} fits are shown.")
    return "\n".join(lines)


def _key(values: pd.Series, group: int) -> object:
    return values.iloc[group] if isinstance(values, pd.Series) else values[group]


def _coefficients(model: Projection) -> list[str]:
    names = model.basis.names
    rows = list(zip(names, *model.at(model.coefficient_points), strict=True))[:_MOST_LINES]
    width = max(len(name) for name, _, _ in rows)
    lines = [f"  {'':{width}}  {'estimate':>10}  {'std_error':>10}"]
    lines += [f"  {name:{width}}  {estimate:10.4g}  {error:10.4g}" for name, estimate, error in rows]
    return lines + [f"  and {len(names) - len(rows):,} more"] * (len(names) > len(rows))


def _spread(model: MetaLearner, limit: float) -> list[str]:
    rows = model.modifiers.some_rows(_ROWS)
    effects, weights = model.predict(model.modifiers.block.take(rows)), model.repeats[0].batch.weights[rows]
    order = effects.argsort()
    places = weights[order].cumsum().searchsorted(np.array([0.1, 0.5, 0.9]) * weights.sum())
    low, middle, high = effects[order[places]].clip(-limit, limit)
    return [
        f"  estimate {model.row.estimate:.4g}, std_error {model.row.std_error:.4g}",
        f"  predicted effects: 10% below {low:.3g}, median {middle:.3g}, 10% above {high:.3g}",
    ]
