"""The tidy result, and the labels that every other table starts with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Keyed
from dmlframe.engine.calls import Results
from dmlframe.engine.rows import Row
from dmlframe.inference import multiple
from dmlframe.inference.summary import t_columns
from dmlframe.inference.weak import combined_interval
from dmlframe.kernels.hashing import scramble

_BUCKETS = np.uint64(2**20)
_LABELS: dict[str, Callable[[Row], str | None]] = {
    "term": lambda row: str(row.term),
    "contrast": lambda row: row.contrast or row.unit,
    "method": lambda row: row.request.method,
    "learner": lambda row: row.request.learner,
    "outcome": lambda row: str(row.outcome),
    "estimand": lambda row: row.request.estimand,
}


def text(name: str, values: Iterable[str | None]) -> pl.Series:
    return pl.Series(name, list(values), pl.String)


def floats(name: str, values: Any) -> pl.Series:
    """NaN, for a number that does not exist, becomes null."""
    return pl.Series(name, np.asarray(values, float), nan_to_null=True)


def counts(name: str, values: Iterable[int | None]) -> pl.Series:
    return pl.Series(name, list(values), pl.Int64)


def frame(
    results: Results, rows: Sequence[Row], columns: Iterable[pl.Series], keys: Mapping[Any, Any] | None = None
) -> Any:
    """The caller's kind of frame: the groups, any further `keys`, the labels of `rows`, and then `columns`."""
    table = pl.DataFrame([*(text(name, map(label, rows)) for name, label in _LABELS.items()), *columns])
    found = {**results.source.key_columns(results.groups, [row.group for row in rows]), **(keys or {})}
    for name in found.keys() & set(table.columns):
        raise DMLError(f"The column {name!r} has the name of a column of this table. Rename it.")
    return results.source.result(table, found)


def tidy(results: Results, level: float, adjust: str | None, joint: bool = False) -> Any:
    rows = results.rows
    numbers = numbers_of(rows, np.full(len(rows), level))
    if adjust or joint:
        adjusted, levels = np.full(len(rows), np.nan), np.full(len(rows), level)
        for family in _families(rows):
            p_values = numbers["p_value"][family]
            if joint or adjust == "romano_wolf":
                draws = multiple.draws_from_influence([_influence(rows[index]) for index in family], results.plan.seed)
            if joint:
                levels[family] = multiple.joint_level(draws, level)
            if adjust:
                classic = adjust in multiple.CLASSIC
                adjusted[family] = (
                    multiple.classic(p_values, adjust) if classic else multiple.romano_wolf(p_values, draws)
                )
        numbers = numbers_of(rows, levels) if joint else numbers
        if adjust:
            numbers = {
                "statistic": numbers["statistic"],
                "p_value": numbers["p_value"],
                "p_adjusted": adjusted,
                **numbers,
            }
    notes = text("note", (" ".join(row.notes) or None for row in rows))
    return frame(
        results,
        rows,
        [
            counts("n_obs", (row.n_obs for row in rows)),
            notes,
            interval_kinds(rows),
            *map(floats, numbers, numbers.values()),
        ],
    )


def numbers_of(rows: Sequence[Any], levels: Floats) -> dict[str, Floats]:
    """The numeric columns for rows, or findings. With weak instruments, intervals and p-values are Anderson-Rubin's."""
    estimate, std_error, dof, skew = (
        np.array([(row.estimate, row.std_error, row.dof, row.skew) for row in rows], float).reshape(-1, 4).T.copy()
    )
    numbers = t_columns(estimate, std_error, dof, levels, skew)
    for index, row in enumerate(rows):
        if row.weak or row.unbounded:
            robust = combined_interval(row.weak, levels[index]) if row.weak else (-np.inf, np.inf, 1.0)
            numbers["conf_low"][index], numbers["conf_high"][index], numbers["p_value"][index] = robust
    return numbers


def interval_kinds(rows: Sequence[Any]) -> pl.Series:
    """How each row's, or finding's, interval was made."""

    def kind(row: Any) -> str | None:
        if row.weak or row.unbounded:
            return "anderson_rubin"
        return None if np.isnan(row.std_error) else "score" if row.skew else "t"

    return text("interval", map(kind, rows))


def _families(rows: Sequence[Row]) -> list[list[int]]:
    """The estimated rows of each method and learner."""
    families = defaultdict(list)
    for index, row in enumerate(rows):
        if not np.isnan(row.std_error):
            families[row.request.method, row.request.learner].append(index)
    return list(families.values())


def _influence(row: Row) -> Keyed:
    """What each independent unit adds to the estimate, summed over repeats. Rows are matched by these units."""
    assert row.evidence is not None
    design, j = row.evidence.prepared.design, row.evidence.coefficient
    roots = [trial.solution.root for trial in row.evidence.trials]
    ways, streamed, group = len(design.clusters), design.sample.resident is None, row.group

    def summarise(batch: Batch) -> Keyed:
        influences = [root.influence(batch) for root in roots]
        values = batch.weights * sum(each.loadings[j] * each.residual for each in influences)
        if ways:
            return batch.by_every_cluster(values)
        units = batch.positions.astype(np.uint64)
        if streamed:
            # Rows share a multiplier with a few others, under random signs, so that memory does not grow with them.
            hashes = scramble(batch.ids, group)
            units, values = (
                hashes % _BUCKETS + np.uint64(group) * _BUCKETS,
                np.where(hashes >> np.uint64(63), values, -values),
            )
        return Keyed.of(*np.unique(units, return_inverse=True), values)

    return design.sample.reduce(summarise)
