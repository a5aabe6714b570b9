"""Which rows are not independent, where the caller named no clusters or too fine ones.

If a treatment was set for whole states and a control tells the states apart, a flexible learner reads a row's
treatment off the other rows of its state. So such units must lie in one fold, and they are the clusters as well.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice

import numpy as np

from dmlframe.arrays import Floats, Hashes, Ints, distinct
from dmlframe.batches import Batch
from dmlframe.design.build import Design, Treatment, with_clusters
from dmlframe.design.limits import FEWEST_CLUSTERS
from dmlframe.design.roles import Name
from dmlframe.design.survey import Survey, Tied, constant_within, dense
from dmlframe.errors import DMLError, listed
from dmlframe.kernels.hashing import hash_in_order
from dmlframe.samples import Keyed

_EVIDENCE = 20.0  # minus the log of the chance that independent rows would agree so
_REPEATS = 0.05  # the share of rows that must repeat a unit
_MOST_PAIRS = 60
_AMPLE_CLUSTERS = 10
_TIME = re.compile(r"year|quarter|month|week|day|date|time|period|wave|post|^(?:t|yr|qtr)$", re.IGNORECASE)

Reader = Callable[[Batch], np.ndarray]


def cluster_on_an_effect(design: Design) -> Design:
    """Cluster on the first absorbed effect that has enough levels and is not time: errors run along time."""
    assert design.sample.resident is not None
    (batch,), names = design.sample.resident, design.schema.roles.absorb
    counts = [len(distinct(ids)) for ids in batch.absorbed[: len(names)]]

    def drawbacks(way: int) -> tuple[bool, ...]:
        return counts[way] < FEWEST_CLUSTERS, bool(_TIME.search(str(names[way]))), counts[way] < _AMPLE_CLUSTERS

    way = min(range(len(names)), key=drawbacks)
    if counts[way] < FEWEST_CLUSTERS:
        return design
    return replace(
        with_clusters(design, (repr(names[way]),), lambda batch: batch.absorbed[way : way + 1]), implied=True
    )


def cluster_on_units(survey: Survey) -> Design:
    """The design, clustered on the units for which a treatment or instrument was set if there are any."""
    design = survey.design
    for part, values in survey.assigned():
        if found := min(_candidates(survey, part, values), key=lambda each: each[0], default=None):
            _, names, readers = found
            design = with_units(design, names, readers)
            sign = "the controls" if names == (part.name,) else listed(names)
            note = (
                f"{part.name!r} was set for whole units, or rows were copied: its values repeat along with {sign}. "
                f"Folds and errors are clustered on those {len(design.clusters[-1].ids):,} units."
            )
            return replace(design, notes=(note,), whole_units=True)  # in place of the note on copied rows
        if any(constant_within(dense(ids), values) for ids in survey.batch.clusters):
            design = replace(design, whole_units=True)
    return design


def _candidates(
    survey: Survey, part: Treatment, values: Floats
) -> Iterator[tuple[int, tuple[Name, ...], list[Reader]]]:
    """Ways to make units: how many there would be, and the columns that tell them apart."""
    if not survey.tied or (doses := dense(values)).max() > len(values) - 5:
        return

    def ways() -> Iterator[Sequence[Tied]]:
        yield from ([each] for each in survey.tied)
        yield from islice(combinations(survey.tied, 2), _MOST_PAIRS)

    single = False
    for columns in ways():
        if single and len(columns) > 1:
            return
        cells = columns[0].codes if len(columns) == 1 else columns[0].codes * columns[1].levels + columns[1].codes
        if not constant_within(cells, doses) or not _no_accident(survey, cells := dense(cells), doses):
            continue
        if (single := len(columns) == 1) and columns[0].category:
            name = columns[0].source
            raise DMLError(
                f"{part.name!r} is fully explained by the control {name!r}, inside which it never varies: no effect is "
                f"identified. If it was set for each {name!r}, move that column from x= to cluster=."
            )
        yield int(cells.max()), tuple(each.source for each in columns), [each.read for each in columns]
    # The controls may tell the units apart only together, or in part. A dose of each unit's own then does.
    if doses.max() >= _AMPLE_CLUSTERS and any(
        constant_within(doses, each.codes) and _no_accident(survey, doses, each.codes) for each in survey.tied
    ):
        yield int(doses.max()), (part.name,), [part.values]


def _no_accident(survey: Survey, cells: Ints, values: Ints) -> bool:
    """Whether the rows of a cell agree on `values` more often than independent rows, or the caller's clusters, would.

    The largest cell is left out: those who never spent anything are alike, yet they are no unit.
    """
    rows = survey.batch.size
    for ids in survey.batch.clusters[:1]:
        first = np.unique(dense(ids) * (cells.max() + 1) + cells, return_index=True)[1]
        cells, values = cells[first], values[first]
    repeats, value = np.bincount(cells) - 1, np.empty(cells.max() + 1, np.int64)
    value[cells] = values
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

    def summarise(batch: Batch) -> tuple[Keyed, Keyed | None]:
        own, halves = cells(batch), np.array([batch.ids >> np.uint64(40), batch.ids & np.uint64(2**24 - 1)], float)
        shared = None
        if len(batch.clusters):
            shared = Keyed(np.unique(hash_in_order([own, batch.clusters[0]], batch.size)), np.empty((0, 0)))
        return Keyed.of(*np.unique(own, return_inverse=True), halves), shared

    # A unit is named by its rows' ids and not by its values, so that a change of scale moves no unit to another fold.
    units, shared = design.sample.reduce(summarise)
    ids = hash_in_order(units.sums.astype(np.uint64), len(units.ids))
    kept = int(shared is not None and len(shared.ids) > len(design.clusters[0].ids))

    def clusters(batch: Batch) -> Hashes:
        own = ids[units.ids.searchsorted(cells(batch)).clip(max=len(ids) - 1)]
        return np.concatenate([batch.clusters[:kept], own[None]])

    return replace(with_clusters(design, (*design.cluster_names[:kept], listed(names)), clusters), units=names)
