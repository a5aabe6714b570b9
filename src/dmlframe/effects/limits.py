"""How large an effect can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl

from dmlframe.design.columns import as_numbers, is_text
from dmlframe.design.roles import Name
from dmlframe.results.values import Estimate, Results
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.stream import StreamSource


def limits_of(results: Results, rows: Sequence[Estimate]) -> dict[Estimate, float]:
    """1 for a difference between two arms in a 0/1 outcome. A slope has none, since it depends on the dose's unit."""
    source = results.source

    @cache
    def others_in_stream(outcome: Name) -> int:
        assert isinstance(source, StreamSource)
        return source.backend.scan([outcome], lambda batch: {"others": _others(batch.to_series())}, 1)["others"]

    def is_limited(row: Estimate) -> bool:
        if (evidence := row.evidence) is None or row.outcome not in evidence.roles.y:
            return False
        if row.term not in evidence.census.arms or row.labels.get("unit") == "per unit":
            return False
        if isinstance(source, MemorySource):
            return not _others(source.series(row.outcome).gather(evidence.batch.positions))
        return not others_in_stream(row.outcome)

    return {row: 1.0 if is_limited(row) else math.inf for row in rows}


def _others(outcome: pl.Series) -> int:
    """How many values are neither 0 nor 1. An outcome of labels has just two."""
    if is_text(outcome.dtype):
        return 0
    values = as_numbers(outcome).astype(float, copy=False)
    return int(((values != 0) & (values != 1) & ~np.isnan(values)).sum())
