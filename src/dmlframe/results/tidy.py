"""The tidy result, and the labels that every other table starts with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Hashes, Ints
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Keyed
from dmlframe.inference import multiple, wild
from dmlframe.inference.summary import t_columns
from dmlframe.inference.weak import combined_interval
from dmlframe.kernels.hashing import scramble
from dmlframe.results.values import Estimate, Results

BUCKETS = 2**20
_LABELS: dict[str, Callable[[Estimate], str | None]] = {
    "term": lambda row: str(row.term),
    "contrast": lambda row: row.contrast or row.labels.get("unit"),
    "method": lambda row: row.request.method,
    "learner": lambda row: row.request.learner,
    "outcome": lambda row: str(row.outcome),
    "estimand": lambda row: row.request.estimand.label,
}


def text(name: str, values: Iterable[str | None]) -> pl.Series:
    return pl.Series(name, list(values), pl.String)


def floats(name: str, values: Any) -> pl.Series:
    """A float column, in which NaN, for a number that does not exist, becomes null."""
    return pl.Series(name, np.asarray(values, float), nan_to_null=True)


def counts(name: str, values: Iterable[int | None]) -> pl.Series:
    return pl.Series(name, list(values), pl.Int64)


def frame(
    results: Results,
    rows: Sequence[Estimate],
    columns: Iterable[pl.Series],
    keys: Mapping[Any, Any] | None = None,
    places: Ints | None = None,
) -> Any:
    """The caller's kind of frame: the groups, any further `keys`, the labels of `rows`, and then `columns`.

    A long table gives each line's place among `rows`, so that their labels are made only once.
    """
    labels = [text(name, map(label, rows)) for name, label in _LABELS.items()]
    added = dict.fromkeys(name for request in results.plan.requests for name in request.estimand.added)
    shown = [name for name in added if any(name in row.labels for row in rows)] if rows is not results.rows else added
    labels[2:2] = [pl.Series(name, [row.labels.get(name) for row in rows], strict=False) for name in shown]
    groups = [row.group for row in rows]
    if places is not None:
        labels, groups = [each.gather(places) for each in labels], np.take(groups, places).tolist()
    table = pl.DataFrame([*(each.cast(pl.Float64) if each.dtype == pl.Null else each for each in labels), *columns])
    found = {**results.source.key_columns(results.groups, groups), **(keys or {})}
    return results.source.result(table, found)


def table(results: Results, records: Sequence[tuple[Estimate, Mapping[str, Any]]], schema: Mapping[str, Any]) -> Any:
    """A row of labels and values for each record."""
    return frame(results, [row for row, _ in records], _columns([values for _, values in records], schema))


def _columns(records: Sequence[Mapping[str, Any]], schema: Mapping[str, Any]) -> list[pl.Series]:
    """Typed columns from records. A value that is absent or NaN is null."""
    made = (
        pl.Series(name, [each.get(name) for each in records], dtype, strict=False) for name, dtype in schema.items()
    )
    return [column.fill_nan(None) if column.dtype.is_float() else column for column in made]


def report(
    results: Results,
    rows: Sequence[Estimate],
    numbers: Mapping[str, Floats],
    own: Mapping[str, Any] | None = None,
    keys: Mapping[Any, Any] | None = None,
) -> Any:
    """A tidy table of rows and their `numbers`. Any `own` columns, of the types given, come from their details."""
    columns = _columns([row.details for row in rows], own or {})
    columns += [counts("n_obs", (row.n_obs for row in rows)), text("note", (row.note for row in rows))]
    columns += [text("interval", map(_interval_kind, rows)), *map(floats, numbers, numbers.values())]
    return frame(results, rows, columns, keys)


def tidy(results: Results, level: float, adjust: str | None, joint: bool = False) -> Any:
    """The result of a fit, with any adjusted p-values and simultaneous intervals."""
    rows, numbers = tested_together(results.rows, level, adjust, joint, results.plan.seed)
    return report(replace(results, rows=(shown := tuple(rows))), shown, numbers)


def tested_together(
    given: Sequence[Estimate],
    level: float,
    adjust: str | None,
    joint: bool,
    seed: int,
    influence: Callable[[Estimate], Keyed] | None = None,
) -> tuple[list[Estimate], dict[str, Floats]]:
    """The rows with any joint level, and their numeric columns with any adjusted p-values."""
    rows, numbers = list(given), numbers_of(given, level)
    adjusted = np.full(len(rows), np.nan)
    for family in _families(rows) if adjust or joint else ():
        p_values = numbers["p_value"][family]
        if joint or adjust == "romano_wolf":
            draws = multiple.draws_from_influence([(influence or influence_of)(rows[index]) for index in family], seed)
        if joint:
            own = multiple.joint_level(draws, level)
            for index in family:
                rows[index] = replace(rows[index], joint_level=own)
        if adjust:
            classic = adjust in multiple.CLASSIC
            adjusted[family] = multiple.classic(p_values, adjust) if classic else multiple.romano_wolf(p_values, draws)
    numbers = numbers_of(rows, level) if joint else numbers
    if adjust:
        numbers = {"statistic": numbers["statistic"], "p_value": numbers["p_value"], "p_adjusted": adjusted, **numbers}
    return rows, numbers


def numbers_of(rows: Sequence[Estimate], level: float) -> dict[str, Floats]:
    """The numeric columns. A row with tests of its own, Anderson-Rubin's or the bootstrap's, inverts those."""
    levels = np.array([row.joint_level or level for row in rows])
    estimate, std_error, dof, skew = (
        np.array([(row.estimate, row.std_error, row.dof, row.skew) for row in rows], float).reshape(-1, 4).T.copy()
    )
    numbers = t_columns(estimate, std_error, dof, levels, skew)
    for index, row in enumerate(rows):
        if found := _inverted(row, float(levels[index])):
            numbers["conf_low"][index], numbers["conf_high"][index], numbers["p_value"][index] = found
        if (estimand := row.request.estimand).in_logs:
            numbers["std_error"][index] *= np.exp(row.estimate)
            for name in ("estimate", "conf_low", "conf_high"):
                numbers[name][index] = estimand.reported(numbers[name][index])
    return numbers


def _inverted(row: Estimate, level: float) -> tuple[float, float, float] | None:
    if row.weak:
        return combined_interval(row.weak, level)
    if row.wild:
        return wild.interval(row.wild, level)
    return (-np.inf, np.inf, 1.0) if row.unbounded else None


def _interval_kind(row: Estimate) -> str | None:
    if row.weak or row.unbounded:
        return "anderson_rubin"
    if row.joint_level and row.labels.keys() & {"per", "dose", "quantile"}:  # their charts say that the band is joint
        return "joint"
    if row.wild:
        return "wild"
    return None if np.isnan(row.std_error) else "score" if row.skew else "t"


def _families(rows: Sequence[Estimate]) -> list[list[int]]:
    """The estimated rows of each method and learner."""
    families = defaultdict(list)
    for index, row in enumerate(rows):
        if not np.isnan(row.std_error):
            families[row.request.method, row.request.learner].append(index)
    return list(families.values())


def influence_of(row: Estimate) -> Keyed:
    """What each independent unit adds to the estimate, summed over repeats. Rows are matched by these units."""
    assert row.evidence is not None
    sample, j, roots = (
        row.evidence.rows,
        row.evidence.coefficient,
        [each.solution.root for each in row.evidence.repeats],
    )
    streamed, group, sandwich = sample.resident is None, row.group, row.evidence.repeats[0].sandwich

    def summarise(batch: Batch) -> Keyed:
        values = batch.weights * sum(root.pull(batch)[j : j + 1] for root in roots)
        if len(batch.clusters):
            return sandwich.independent(batch).by_every_cluster(values)
        units, values = row_units(batch, values, group, BUCKETS if streamed else None)
        return Keyed.of(*np.unique(units, return_inverse=True), values)

    return sample.reduce(summarise)


def row_units(batch: Batch, values: Floats, group: int, buckets: int | None) -> tuple[Hashes, Floats]:
    """The unit of each row that has no cluster, and what it adds there. A stream has only so many `buckets`."""
    units = batch.positions.astype(np.uint64)
    if batch.counts is not None:  # rows that were made from one of the frame's share its position
        units, values = scramble(batch.ids, group), values / np.sqrt(batch.counts)
    if buckets is None:
        return units, values
    # Rows share a multiplier with a few others, under random signs, so that memory does not grow with them.
    hashes = scramble(batch.ids, group)
    return hashes % np.uint64(buckets) + np.uint64(group * buckets), np.where(hashes >> np.uint64(63), values, -values)
