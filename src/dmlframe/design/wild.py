"""Codes for a missing value that were left among the numbers, such as -999 in a dose or 99 in a 0/1 column."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Keyed
from dmlframe.design.profile import Profile
from dmlframe.design.roles import Name
from dmlframe.design.survey import Survey

_MOST_CODES = 3  # at each end of a column
_NINES = re.compile(r"-?9+[5-9](?:\.9*)?|-?88+|-9")
# How many times the range of all the other values a gap must be: beside nines, nines in one row or in many, and
# any other number.
_GAP_TO_A_CODE, _GAP_TO_AN_UNLIKELY_CODE, _GAP = 3, 12, 50
_FEW, _SOME = 0.05, 0.15  # shares of the rows
_QUANTILES = np.linspace(0.02, 0.98, 9)

Reader = Callable[[Batch], Floats]


def check_wild(survey: Survey, profile: Profile) -> None:
    """Refuse values that lie so far from the rest that a line through the column would go through them alone."""
    suspects = list(_suspects(survey, profile))
    if not suspects:
        return
    readers, roles = [read for _, read in suspects], survey.design.schema.roles
    ends = survey.design.sample.reduce(lambda batch: tuple(_ends(read(batch)) for read in readers))
    for (name, _), keyed in zip(suspects, ends, strict=True):
        # A long tail in an outcome widens the interval as it should, so there only codes count.
        if found := _wild(keyed.ids.view(np.float64), keyed.sums[0], profile.rows, codes_only=name in roles.y):
            values, count, low, high = found
            raise DMLError(
                f"Column {name!r} has the wild value {', '.join(f'{value:g}' for value in values)} in {count:,} of "
                f"{profile.rows:,} rows, while the others lie from {low:g} to {high:g}. If it is a code for missing, "
                "make it null. If it is real, cap it, take logs, or cast the column to a category."
            )


def may_be_wild(ordered: Floats, span: Floats) -> Mask:
    """Whether the bulk of some values, sorted along the last axis, covers little of their whole `span`."""
    steps = np.diff(ordered[..., (_QUANTILES * ordered.shape[-1]).astype(int)])
    bulk = steps.sum(axis=-1) - steps.max(axis=-1)  # the largest step may be the gap itself
    return span > 2 * _GAP_TO_A_CODE * bulk


def _suspects(survey: Survey, profile: Profile) -> Iterator[tuple[Name, Reader]]:
    """Columns whose bulk spans little of their range, or that have a wide gap, as far as the survey shows."""
    design, batch, ordered = survey.design, survey.batch, survey.ordered
    targets, controls = [target for target in design.targets if not target.binary], len(ordered)
    others = [*(target.values(batch) for target in targets), *batch.instruments.numbers]
    ordered = np.concatenate([ordered, np.sort(others)]) if others else ordered
    names = [
        *design.controls.layout.sources[:controls],
        *(each.name for each in targets),
        *design.excluded.layout.sources,
    ]
    places = [design.schema.numbers.get(name, -1) for name in names[: len(ordered)]]
    low, high = profile.low[places], profile.high[places]
    for row in np.flatnonzero(may_be_wild(ordered, high - low)).tolist():
        two_valued = ((ordered[row] == low[row]) | (ordered[row] == high[row])).all()
        if places[row] >= 0 and names.index(names[row]) == row and not two_valued:
            yield names[row], partial(_column, targets, row)


def _column(targets: Sequence[Target], row: int, batch: Batch) -> Floats:
    return [*batch.controls.numbers, *(target.values(batch) for target in targets), *batch.instruments.numbers][row]


def _ends(values: Floats) -> Keyed:
    """The few lowest and highest distinct values, with their counts."""
    found, counts = np.unique(values + 0.0, return_counts=True)
    places = np.arange(len(found))
    outer = np.minimum(places, places[::-1]) <= _MOST_CODES
    return Keyed(found[outer].view(np.uint64), counts[outer][None].astype(float))


def _wild(values: Floats, counts: Floats, rows: int, codes_only: bool) -> tuple[Floats, int, float, float] | None:
    """The wild values, their rows, and the range of the others."""
    order = values.argsort()
    values, counts, size = values[order], counts[order], len(values)
    for below, above in sorted(product(range(_MOST_CODES + 1), repeat=2), key=sum, reverse=True):
        if not 0 < below + above <= size - 2:
            continue
        low, high, outer = values[below], values[size - 1 - above], np.r_[:below, size - above : size]
        gap = np.maximum(low - values[outer], values[outer] - high).min() / (high - low)
        count, inner = int(counts[outer].sum()), values[below : size - above]
        # In a list of prices such as 9, 19 and 99, a row of nines is one more price.
        nines = all(_NINES.fullmatch(f"{value:.15g}") for value in values[outer])
        nines = nines and not (high > 1 and all(f"{value:.15g}".endswith("9") for value in inner[inner != 0]))
        needed = _GAP_TO_A_CODE if 1 < count <= _SOME * rows else _GAP_TO_AN_UNLIKELY_CODE
        # Zero is no code: most doses may lie close together, and far from none.
        far = not codes_only and gap > _GAP and count <= max(_FEW * rows, 1) and values[outer].all()
        if far or (nines and gap > needed and count < rows / 2):
            return values[outer], count, low, high
    return None
