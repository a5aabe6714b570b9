"""Numeric treatments with a few values, whose coefficient is easily taken for a comparison of arms."""

from __future__ import annotations

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Keyed
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.roles import Name
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.rows import Trial

_REJECTED = 0.001


def unit_of(prepared: Prepared, term: Name, estimand: str) -> str | None:
    """What the `contrast` column says for such a treatment. Two values that differ by 1 need nothing said."""
    values = prepared.doses.get(term, ())
    if len(values) < 2 or (len(values) == 2 and values[1] - values[0] == 1):
        return None
    return "per unit" if estimand == "coef" else f"{values[1]:g} - {values[0]:g}"


def curvature_note(prepared: Prepared, trial: Trial) -> str | None:
    """A note if the mean residuals at the treatment's values do not lie on a line."""
    equation, design, root = trial.equation, prepared.design, trial.solution.root
    name = equation.labels[0][0]
    if len(values := np.array(prepared.doses.get(name, ()))) < 3 or len(equation.labels) > 1 or equation.instrument:
        return None
    (target,) = design.treatments[0].targets

    def summarise(batch: Batch) -> tuple[Floats, Keyed | None]:
        members, residual = target.values(batch) == values[:, None], root.influence(batch).residual[0]
        pulls = members * (batch.weights * residual)
        sums = [
            members.sum(axis=1),
            members @ batch.weights,
            members @ batch.weights**2,
            pulls.sum(axis=1),
            np.square(pulls).sum(axis=1),
        ]
        return np.array(sums), batch.by_cluster(0, pulls) if len(batch.clusters) else None

    sums, by_cluster = design.sample.reduce(summarise)
    used = sums[0] >= FEWEST_IN_ARM
    if used.sum() < 3 or not sums[4].any():
        return None
    _, mass, weights, totals, squares = sums[:, used]
    variances = np.maximum(squares, weights * squares.sum() / weights.sum())
    if by_cluster is not None:
        variances = np.maximum(variances, np.square(by_cluster.sums[used]).sum(axis=1))
    errors = np.sqrt(variances) / mass
    line = np.column_stack([np.ones(len(mass)), values[used] - values.mean()]) / errors[:, None]
    misses = totals / mass / errors
    misses -= line @ np.linalg.lstsq(line, misses)[0]
    if special.chdtrc(len(mass) - 2, misses @ misses) > _REJECTED:
        return None
    return (
        f"The effect of {name!r} is not a line: its {len(values)} values reject one, so this is only an average slope. "
        f"To compare each value with the lowest, pass reference={values[0]:g}."
    )
