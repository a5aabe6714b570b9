"""A leaf of a policy tree, in words."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.policy_tree import Cut
from dmlframe.sources.memory import MemorySource


def describe(path: Sequence[tuple[Cut, bool]], modifiers: Modifiers, source: MemorySource) -> str:
    """One condition for each column, however often the path cuts it."""
    layout, conditions = modifiers.layout, []
    for column in dict.fromkeys(cut.column for cut, _ in path):
        steps, name = [step for step in path if step[0].column == column], layout.sources[column]
        if column >= len(layout.names):
            reached = np.logical_and.reduce([cut.levels == left for cut, left in steps])
            labels = [
                label for label, kept in zip(layout.levels[column - len(layout.names)], reached, strict=False) if kept
            ]
            conditions.append(f"{name} is {labels[0]}" if len(labels) == 1 else f"{name} in ({', '.join(labels)})")
        elif layout.names[column] != str(name):  # a flag, named like "region[south]" or "age[missing]"
            label = layout.names[column][len(str(name)) + 1 : -1]
            conditions.append(f"{name} is {'not ' * steps[0][1]}{label}")
        elif (dtype := source.series(name).dtype) == pl.Boolean and len(steps) == 1 and steps[0][0].threshold == 0:
            conditions.append(f"{name} is {'false' if steps[0][1] else 'true'}")
        else:
            low = [_value(edge, dtype) for edge in sorted(cut.threshold for cut, left in steps if not left)]
            high = [_value(edge, dtype) for edge in sorted(cut.threshold for cut, left in steps if left)]
            above = f"{low[-1]} < " if low else ""
            conditions.append(f"{above}{name} <= {high[0]}" if high else f"{name} > {low[-1]}")
    return " and ".join(conditions) or "everyone"


def _value(edge: float, dtype: pl.DataType) -> str:
    """Times are encoded in days."""
    if isinstance(dtype, (pl.Date, pl.Datetime)):
        moment = datetime(1970, 1, 1) + timedelta(days=edge)
        return str(moment.date() if dtype == pl.Date else moment)
    return str(timedelta(days=edge)) if dtype.is_temporal() else f"{edge:.15g}"
