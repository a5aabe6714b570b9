"""Whether the effect of a numeric treatment with a few values is a line."""

from __future__ import annotations

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Keyed
from dmlframe.design.columns import label_of
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.roles import Name
from dmlframe.equations.base import Check, Context, Equation
from dmlframe.inference.scores import Root

_REJECTED = 0.001


def curvature_checks(context: Context, equation: Equation) -> list[Check]:
    """A check that the mean residuals at the treatment's values lie on a line. One split is enough."""
    name = equation.labels[0]["term"]
    values = np.array(context.doses.get(name, ()))
    if len(values) < 3 or len(equation.labels) > 1 or equation.instrument or context.repeat:
        return []
    (target,) = context.plain.treatments[0].targets

    def summarise(root: Root, batch: Batch) -> tuple[Floats, Keyed | None]:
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

    return [Check(summarise, lambda summary, root, std_error: (0.0, _note(name, values, *summary)))]


def _note(name: Name, values: Floats, sums: Floats, by_cluster: Keyed | None) -> str | None:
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
    misses -= line @ np.linalg.lstsq(line, misses, rcond=None)[0]
    if special.chdtrc(len(mass) - 2, misses @ misses) > _REJECTED:
        return None
    return (
        f"The effect of {name!r} is not a line: its {len(values)} values reject one, so this is only an average slope. "
        f"To compare each value with the lowest, pass reference={label_of(values[0])}."
    )
