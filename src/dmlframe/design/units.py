"""Which rows are not independent, where the caller named no clusters or too fine ones.

If a treatment was set for whole states and a control tells the states apart, a flexible learner reads a row's
treatment off the other rows of its state. So such units must lie in one fold, and they are the clusters as well.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Hashes, Ints, constant_within, dense, distinct, one_each
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.samples import Keyed
from dmlframe.design.build import Design, Treatment, with_clusters
from dmlframe.design.limits import FEWEST_CLUSTERS
from dmlframe.design.roles import Name
from dmlframe.design.survey import Survey, Tied
from dmlframe.kernels.hashing import hash_in_order

_EVIDENCE = 20.0  # minus the log of the chance that independent rows would agree so
_REPEATS = 0.05  # the share of rows that must repeat a unit
_MOST_PAIRS, _FEWEST_VARYING = 60, 5
_AMPLE_CLUSTERS = 10
_TIME = re.compile(r"year|quarter|month|week|day|date|time|period|wave|post|^(?:t|yr|qtr)$", re.IGNORECASE)

Reader = Callable[[Batch], np.ndarray]


def _best_to_cluster(names: Sequence[Name], counts: Sequence[int]) -> int | None:
    """The first that has enough levels and is not time, since errors run along time within a unit."""

    def drawbacks(way: int) -> tuple[bool, ...]:
        return counts[way] < FEWEST_CLUSTERS, bool(_TIME.search(str(names[way]))), counts[way] < _AMPLE_CLUSTERS

    way = min(range(len(names)), key=drawbacks, default=None)
    return way if way is not None and counts[way] >= FEWEST_CLUSTERS else None


def cluster_on_an_effect(design: Design) -> Design:
    """The design, clustered on one of the effects that the caller absorbs."""
    assert design.sample.resident is not None
    (batch,), names = design.sample.resident, design.schema.roles.absorb
    if (way := _best_to_cluster(names, [len(distinct(ids)) for ids in batch.absorbed])) is None:
        return design
    rows = slice(way, way + 1)
    return replace(with_clusters(design, (repr(names[way]),), lambda batch: batch.absorbed[rows]), implied=True)


def cluster_on_levels(design: Design, columns: Sequence[Tied]) -> Design:
    """The design, clustered on one of the controls whose levels turned out to have effects of their own."""
    if (way := _best_to_cluster([each.source for each in columns], [each.levels for each in columns])) is None:
        return design
    return replace(with_units(design, (columns[way].source,), [columns[way].read]), implied=True)


class _Cells(NamedTuple):
    """Groups of rows inside which a treatment never varies."""

    names: tuple[Name, ...]  # the columns that tell them apart
    readers: list[Reader]
    cells: int  # how many there are
    formula: bool = False  # whether the treatment was worked out from those columns, which then make no units


def cluster_on_units(survey: Survey) -> Design:
    """The design, clustered on the units for which a treatment or instrument was set if there are any."""
    design = survey.design
    for part, values in survey.assigned() if survey.tied or design.clusters else ():
        if len(values) - np.unique(values, return_counts=True)[1].max() < _FEWEST_VARYING:
            continue  # so rare that it is constant within most cells by chance
        found = min(_candidates(survey, part, values), key=lambda each: (not each.formula, each.cells), default=None)
        if found is not None and found.formula:
            design = replace(design, formulas=design.formulas | {part.name: found.names})
        elif found is not None:
            if (clustered := with_units(design, found.names, found.readers)) is design:
                continue
            design = clustered
            sign = "the controls" if found.names == (part.name,) else listed(found.names)
            note = (
                f"{part.name!r} was set for whole units, or rows were copied: its values repeat along with {sign}. "
                f"Folds and errors are clustered on those {len(design.clusters[-1].ids):,} units."
            )
            return replace(design, notes=(note,), whole_units=True)  # in place of the note on copied rows
        if any(constant_within(dense(ids), values) for ids in survey.batch.clusters):
            design = replace(design, whole_units=True)
    return design


def _candidates(survey: Survey, part: Treatment, values: Floats) -> Iterator[_Cells]:
    """The cells of single controls; failing those, of pairs; and the treatment's own values."""
    if not survey.tied or (doses := dense(values)).max() > len(values) - 5:
        return
    for ways in ([[each] for each in survey.tied], islice(combinations(survey.tied, 2), _MOST_PAIRS)):
        if found := [cells for columns in ways if (cells := _cells_of(survey, part, columns, values, doses))]:
            yield from found
            break
    # The controls may tell the units apart only together, or in part. A dose of each unit's own then does.
    if doses.max() >= _AMPLE_CLUSTERS and any(
        constant_within(doses, each.codes)
        and _no_accident(survey, doses, each.codes)
        and not _monotone(doses, each.codes)
        for each in survey.tied
    ):
        yield _Cells((part.name,), [part.values], int(doses.max()))


def _cells_of(survey: Survey, part: Treatment, columns: Sequence[Tied], values: Floats, doses: Ints) -> _Cells | None:
    """The cells of one or two controls, if the treatment is constant in them, and not by chance."""
    cells = columns[0].codes if len(columns) == 1 else columns[0].codes * columns[1].levels + columns[1].codes
    if not constant_within(cells, doses):
        return None
    names, cells = tuple(each.source for each in columns), dense(cells)
    running = survey.batch.running  # a band of its values decides a treatment without being a unit
    if cells.max() + 1 < FEWEST_CLUSTERS or (running is not None and not constant_within(cells, running)):
        return _Cells(names, [], 0, formula=True)
    if not _no_accident(survey, cells, doses):
        return None
    if len(columns) == 1 and columns[0].category:
        raise DMLError(
            f"{part.name!r} is fully explained by the control {names[0]!r}, inside which it never varies: no effect is "
            f"identified. If it was set for each {names[0]!r}, move that column from x= to cluster=."
        )
    numbers = [each.read(survey.batch) for each in columns if not each.category]
    if len(columns) == 1:
        formula = _monotone(cells, doses)
    else:
        formula = len(numbers) == 2 and _is_product(numbers[0], numbers[1], values)
    return _Cells(names, [each.read for each in columns], int(cells.max()), formula)


def _monotone(cells: Ints, values: Ints) -> bool:
    """Whether values that are constant within cells only rise, or only fall, from each to the next."""
    of_cell = one_each(values, cells)
    return bool((np.diff(of_cell) >= 0).all() or (np.diff(of_cell) <= 0).all())


def _is_product(first: Floats, second: Floats, values: Floats) -> bool:
    """Whether the values are exactly linear in two columns and their product."""
    first, second = ((each - each.mean()) / each.std() for each in (first, second))
    terms = np.column_stack([np.ones(len(values)), first, second, first * second])
    return bool((values - terms @ np.linalg.lstsq(terms, values, rcond=None)[0]).std() < 1e-5 * values.std())


def _no_accident(survey: Survey, cells: Ints, values: Ints) -> bool:
    """Whether the rows of a cell agree on `values` more often than independent rows, or the caller's clusters, would.

    The largest cell is left out: those who never spent anything are alike, yet they are no unit.
    """
    rows = survey.batch.size
    for ids in survey.batch.clusters[-1:] if survey.design.schema.roles.serial else survey.batch.clusters[:1]:
        first = np.unique(dense(ids) * (cells.max() + 1) + cells, return_index=True)[1]
        cells, values = cells[first], values[first]
    repeats, value = np.bincount(cells) - 1, one_each(values, cells)
    if np.count_nonzero(repeats) < FEWEST_CLUSTERS:
        return False
    surprise = -repeats * np.log(np.bincount(values)[value] / len(values))
    largest = repeats == repeats.max()
    enough = (repeats.sum() - repeats.max()) * survey.design.rows / rows > _REPEATS * len(cells)
    return bool(enough and surprise.sum() - surprise[largest].max() > _EVIDENCE)


def with_units(design: Design, names: tuple[Name, ...], readers: Sequence[Reader]) -> Design:
    """Cluster on the cells of some columns, in place of the caller's clusters if those lie inside them."""

    def cells(batch: Batch) -> Hashes:
        columns = (read(batch) for read in readers)
        return hash_in_order(
            ((each + 0.0).view(np.uint64) if each.dtype == float else each for each in columns), batch.size
        )

    def summarise(batch: Batch) -> tuple[Keyed, tuple[Keyed, ...]]:
        own, halves = cells(batch), np.array([batch.ids >> np.uint64(40), batch.ids & np.uint64(2**24 - 1)], float)
        pairs = (hash_in_order([own, ids], batch.size) for ids in batch.clusters)
        shared = tuple(Keyed(np.unique(each), np.empty((0, 0))) for each in pairs)
        return Keyed.of(*np.unique(own, return_inverse=True), halves), shared

    # A unit is named by its rows' ids and not by its values, so that a change of scale moves no unit to another fold.
    units, shared = design.sample.reduce(summarise)
    ids = hash_in_order(units.sums.astype(np.uint64), len(units.ids))
    crossed = [len(pairs.ids) > len(keyed.ids) for pairs, keyed in zip(shared, design.clusters, strict=True)]
    kept = int(any(crossed[:1]))
    # `serial=` allows for units that are stretches of time, and leaves room for only one other way to cluster.
    if design.schema.roles.serial and (not kept or any(crossed[1:])):
        return design

    def clusters(batch: Batch) -> Hashes:
        own = ids[units.ids.searchsorted(cells(batch)).clip(max=len(ids) - 1)]
        return np.concatenate([batch.clusters[:kept], own[None]])

    return replace(with_clusters(design, (*design.cluster_names[:kept], listed(names)), clusters), units=names)
