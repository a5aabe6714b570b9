"""A leaf of a policy tree, in words."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import compress

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Block, Layout
from dmlframe.design.roles import Name
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.policy_tree import Cut
from dmlframe.sources.memory import MemorySource


def describe(path: Sequence[tuple[Cut, bool]], modifiers: Modifiers, source: MemorySource) -> str:
    """A leaf's path in words, with one condition for each column, however often the path cuts it."""
    layout, block, conditions = modifiers.layout, modifiers.block, []
    for name in dict.fromkeys(layout.sources[cut.column] for cut, _ in path):
        steps = [step for step in path if layout.sources[step[0].column] == name]
        column, left = steps[0][0].column, steps[0][1]
        if column >= len(layout.names):
            reached = np.logical_and.reduce([cut.levels == left for cut, left in steps])
            conditions.append(_among(name, list(compress(layout.levels[column - len(layout.names)], reached))))
        elif modifiers.schema.values[name].kind == "level":  # of two levels, named like "region[south]"
            conditions.append(f"{name} is {'not ' if left else ''}{layout.names[column][len(str(name)) + 1 : -1]}")
        else:
            conditions.append(_numeric(name, steps, layout, block, source.series(name).dtype))
    return " and ".join(conditions) or "everyone"


def _among(name: Name, labels: Sequence[str]) -> str:
    return f"{name} is {labels[0]}" if len(labels) == 1 else f"{name} in ({', '.join(labels)})"


def _numeric(name: Name, steps: Sequence[tuple[Cut, bool]], layout: Layout, block: Block, dtype: pl.DataType) -> str:
    """The condition on a number. Missing values hold the mean and a flag, so the fitted rows tell where they go."""
    columns = dict(zip(layout.names, block.numbers, strict=True))
    absent = columns.get(f"{name}[missing]", np.zeros(block.numbers.shape[1])) == 1
    reached = np.logical_and.reduce([cut.goes_left(block) == left for cut, left in steps])
    cuts = [(cut.threshold, left) for cut, left in steps if layout.names[cut.column] == str(name)]
    if not (reached & ~absent).any() or not cuts:
        return f"{name} is missing" if reached[absent].any() else f"{name} is not missing"
    values, missing = columns[str(name)], ["missing"] * int(reached[absent].any())
    if _has_two_values(values[~absent]):
        return _among(name, [_value(value, dtype) for value in np.unique(values[reached & ~absent])] + missing)
    low, high = ([_value(edge, dtype) for edge, left in sorted(cuts) if left == side] for side in (False, True))
    above = f"{low[-1]} < " if low else ""
    words = f"{above}{name} <= {high[0]}" if high else f"{name} > {low[-1]}"
    return f"({words} or missing)" if missing else words


def _has_two_values(values: Floats) -> bool:
    low, high = values.min(), values.max()
    return bool(low < high and ((values == low) | (values == high)).all())


def _value(edge: float, dtype: pl.DataType) -> str:
    """A threshold as text, in its column's type. Times are encoded in days."""
    if dtype == pl.Boolean:
        return "true" if edge else "false"
    if isinstance(dtype, (pl.Date, pl.Datetime)):
        moment = datetime(1970, 1, 1) + timedelta(days=edge)
        if isinstance(dtype, pl.Date):
            return str(moment.date())
        return f"{moment} UTC" if dtype.time_zone else str(moment)
    return str(timedelta(days=edge)) if dtype.is_temporal() else f"{edge:.15g}"
