"""Controls whose levels a learner cannot learn as they come: codes stored as numbers, and levels with few rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints, constant_within, dense
from dmlframe.core.batches import Batch, Block, Features, Layout
from dmlframe.core.moments import slopes_from
from dmlframe.core.samples import Keyed
from dmlframe.design.build import Design
from dmlframe.design.roles import Name
from dmlframe.design.survey import Survey, Tied

_FEWEST_CODES, _FEWEST_THIN = 6, 15  # levels
_MOST_FOUND = 3  # columns
_THIN_ROWS, _THIN_SHARE = 30, 0.1  # a level with fewer rows is thin, and such levels must hold this share of the rows
_BRIEF = 0.25  # a share of the periods, and of the rows
# Bounds on z statistics. The first guards ages and counts; a false alarm of the others costs little.
_ROUGH, _MATTERS, _TOGETHER = 4.5, 2.5, 1.5


class Levels(NamedTuple):
    """The controls whose levels confound the effect, by what is to be done about each."""

    codes: list[Tied]  # numbers to offer as categories too
    swept: list[Tied]  # columns whose levels get an effect each, as under absorb=
    units: list[Tied]  # measurements, such as a state's price, that tell apart units with effects of their own

    @property
    def notes(self) -> tuple[str, ...]:
        return (
            *(
                f"The numbers in {each.source!r} act as labels, so they were also read as a category."
                for each in self.codes
            ),
            *(
                f"The levels of {each.source!r} cannot be learned from other folds, so they were absorbed."
                for each in self.swept
            ),
        )


def find_levels(survey: Survey) -> Levels:
    """Test each control with repeated values for effects of its levels on the outcome and the treatment."""
    found = Levels([], [], [])
    if not any(each.levels >= (3 if each.category else _FEWEST_CODES) for each in survey.tied):
        return found
    survey = survey.enlarged()
    design, clusters = survey.design, [dense(ids) for ids in survey.batch.clusters]
    assigned, left = [values for _, values in survey.assigned()], _unexplained(survey)
    candidates = []
    for each in survey.tied:
        if each.levels < 3 or any(constant_within(each.codes, values) for values in assigned):
            continue
        if any(constant_within(each.codes, ids) for ids in clusters):
            # A number that describes each cluster can be learned across clusters, unless it is their id.
            if each.category or each.source in design.schema.roles.cluster:
                found.swept.append(each)
            continue
        brief = bool(design.schema.roles.serial) and _is_brief(each, clusters[0])
        if brief and each.category:
            found.swept.append(each)
            continue
        thin = brief or _is_thin(each, design.rows, clusters)
        if thin if each.category else each.levels >= _FEWEST_CODES:
            values = each.read(survey.batch)
            labels = each.category or (values == np.rint(values)).all()
            if not labels:
                candidates.append((each, found.units))
            else:
                candidates.append((each, found.swept if thin else found.codes))
    # Many columns of a panel describe the same units. Once the strongest is taken out, the others have nothing to add.
    for _ in range(_MOST_FOUND):
        strengths = [_confounding(each, left, design, clusters) for each, _ in candidates]
        if not any(strengths):
            break
        best, kind = candidates[int(np.argmax(np.round(strengths, 6)))]
        # Absorbing the units that an outcome belongs to would leave nothing of it.
        whole = any(constant_within(best.codes, outcome.values(survey.batch)) for outcome in design.outcomes)
        (found.units if whole else kind).append(best)
        candidates = [
            pair for pair, strength in zip(candidates, strengths, strict=True) if strength and pair[0] is not best
        ]
        left -= np.array([(np.bincount(best.codes, row) / np.bincount(best.codes))[best.codes] for row in left])
    return found


def _is_thin(column: Tied, rows: int, clusters: list[Ints]) -> bool:
    """Whether many rows are in levels too small to learn. A level made of whole clusters counts only those."""
    counts = np.bincount(column.codes)
    sizes: np.ndarray = counts * (rows / len(column.codes))
    for ids in clusters:
        if constant_within(ids, column.codes):
            sizes = np.bincount(column.codes[np.unique(ids, return_index=True)[1]])
    return bool(column.levels >= _FEWEST_THIN and counts[sizes < _THIN_ROWS].sum() > _THIN_SHARE * counts.sum())


def _is_brief(column: Tied, periods: Ints) -> bool:
    """Whether many rows are of levels that last so short a time, as a year's months do, that one fold may hold them."""
    first, last = np.full(column.levels, periods.max()), np.zeros(column.levels, np.int64)
    np.minimum.at(first, column.codes, periods)
    np.maximum.at(last, column.codes, periods)
    return bool(np.mean((last - first)[column.codes] < _BRIEF * periods.max()) > _BRIEF)


def _unexplained(survey: Survey) -> Floats:
    """The targets less a line in the numbers and small categories; the outcomes, less one in the treatments too."""
    design, batch = survey.design, survey.batch
    block, sizes, outcomes = batch.controls, design.controls.layout.sizes, len(design.outcomes)
    small = [
        codes == np.arange(1, size)[:, None]
        for codes, size in zip(block.codes, sizes, strict=True)
        if size < _FEWEST_THIN
    ]
    controls = np.concatenate([block.numbers, *small])
    values = np.array([each.values(batch) for each in design.targets])
    values = _less_a_line(values, controls if 4 * len(controls) < batch.size else controls[:0])
    values[:outcomes] = _less_a_line(values[:outcomes], values[outcomes:])
    return values


def _less_a_line(values: Floats, controls: Floats) -> Floats:
    values, controls = (each - each.mean(axis=1, keepdims=True) for each in (values, controls))
    return values - slopes_from(controls @ controls.T, controls @ values.T).T @ controls


def _confounding(column: Tied, values: Floats, design: Design, clusters: list[Ints]) -> float:
    """How clearly the levels have effects: zero unless on both an outcome and a treatment, or ones that go together."""
    codes: np.ndarray = column.codes
    for ids in clusters[:1]:  # the rows of a cluster agree anyway, so in each level they count as one
        cells = dense(ids * column.levels + codes)
        codes, *means = (np.bincount(cells, row) / np.bincount(cells) for row in (codes, *values))
        codes, values = codes.round().astype(np.int64), np.array(means)
    spread = values.std(axis=1, keepdims=True)
    values = values.clip(-3 * spread, 3 * spread)  # long tails would make the z statistics too large
    values = (values - values.mean(axis=1, keepdims=True)) / np.maximum(values.std(axis=1, keepdims=True), 1e-300)
    outcomes, others = values[: len(design.outcomes)], values[len(design.outcomes) :]
    needed = _MATTERS if column.category else _ROUGH
    if max(_evidence(codes, column.category, row, row, broad=True) for row in values) < needed:
        return 0.0
    own = [max(_evidence(codes, column.category, row, row) for row in rows) for rows in (outcomes, others)]
    shared = (
        _evidence(codes, column.category, one, sign * other) for one in outcomes for other in others for sign in (-1, 1)
    )
    return max(own) + max(min(own), 0) if min(own) > _MATTERS or max(shared) * 2**0.5 > _TOGETHER else 0.0


def _evidence(codes: Ints, category: bool, first: Floats, second: Floats, broad: bool = False) -> float:
    """A z statistic for two standardised targets, or one twice, having effects in each level that go together.

    Within a level, it multiplies one row's distance from the level below by another's from the level above. That is
    zero on average for noise and for a step, negative for a trend, and positive only where a level stands out from
    both. A category has no order, so there both distances are from the mean.
    """
    counts = np.bincount(codes).astype(float)
    inner = slice(None) if category else slice(1, -1)
    pairs = (counts * (counts - 1))[inner]
    if np.count_nonzero(pairs) < 4:
        return 0.0
    left, right = np.bincount(codes, first), np.bincount(codes, second)
    terms = (left * right - np.bincount(codes, first * second))[inner] / np.maximum(pairs, 1)
    variance = 2 / np.maximum(pairs, 1)
    if not category:  # neighbouring terms share levels, which the factor allows for
        left, right = left / counts, right / counts
        terms += left[:-2] * right[2:] - left[1:-1] * right[2:] - left[:-2] * right[1:-1]
        variance = 1.7 * (
            variance + (1 / counts[:-2] + 1 / counts[2:]) / counts[inner] + 1 / (counts[:-2] * counts[2:])
        )
    weights = (pairs > 0) / (variance + 0.02)  # by precision, but so that the largest levels do not rule
    terms *= weights
    if broad and terms.sum() <= 1.3 * np.sqrt(terms @ terms):  # one level, such as a hill's top, must not decide
        return 0.0
    return float(terms.sum() / np.sqrt(weights**2 @ variance))


def with_codes(design: Design, columns: list[Tied]) -> Design:
    """The design with some numeric controls also offered as categories."""
    if not columns:
        return design
    readers: list[Callable[[Batch], np.ndarray]] = [each._replace(codes=each.codes[:0]).read for each in columns]

    def summarise(batch: Batch) -> tuple[Keyed, ...]:
        return tuple(Keyed(np.unique(read(batch)), np.empty((0, 0))) for read in readers)

    values = [keyed.ids for keyed in design.sample.reduce(summarise)]

    def block(batch: Batch) -> Block:
        codes = [
            known.searchsorted(read(batch)).clip(max=len(known) - 1)
            for known, read in zip(values, readers, strict=True)
        ]
        return Block(np.empty((0, batch.size)), np.array(codes, np.int32))

    names: tuple[Name, ...] = tuple(each.source for each in columns)
    layout = Layout((), names, tuple(tuple(f"{value:.15g}" for value in known) for known in values), np.empty(0))
    token = object()
    return replace(design, controls=design.controls.beside(Features(layout, lambda batch: batch.once(token, block))))
