"""How far the controls go with the treatment, before and after a fit's weights.

It is all sums of the controls under a few rows of weights, so one pass answers it, in memory or on a stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Codes, Floats, Ints, spans
from dmlframe.core.batches import Batch, Block, Layout
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import BATCH_ROWS, merge
from dmlframe.design.raw import Schema
from dmlframe.effects.questions import answer_each
from dmlframe.results.tidy import table
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource

DIFFERENCE, CORRELATION = "std_difference", "correlation"
_SCHEMA = {
    **dict.fromkeys(("note", "measure"), pl.String),
    **dict.fromkeys(("n_reference", "n_arm"), pl.Int64),
    **dict.fromkeys(("effective_reference", "effective_arm", "mean_reference", "mean_arm"), pl.Float64),
    "control": pl.String,
    **dict.fromkeys(("before", "after"), pl.Float64),
}
_ROUNDING = 1e-12  # a variance below this share of the mean square is none


@dataclass(frozen=True, eq=False)
class Balance:
    """One fit's balance."""

    measure: str
    controls: list[str]
    columns: dict[str, Floats]  # with a value for each control
    sizes: dict[str, float]

    def records(self) -> Iterator[dict[str, Any]]:
        for control, *values in zip(self.controls, *(each.tolist() for each in self.columns.values()), strict=True):
            own = dict(zip(self.columns, values, strict=True))
            yield {"measure": self.measure, "control": control, **self.sizes, **own}


def balance(results: Results) -> Any:
    """The table of `Analysis.balance`."""
    rows = answerable(results)
    answers = answer_each(results, rows, lambda row, evidence: balance_of(results.source, evidence))
    records = [
        (row, record)
        for row, own in zip(rows, answers, strict=True)
        for record in ([{"note": own}] if isinstance(own, str) else own.records())
    ]
    return table(results, records, _SCHEMA)


def answerable(results: Results) -> list[Estimate]:
    """The rows that have a balance, or no estimate at all. If none has one, the reason for the first is the error."""
    reasons = [" ".join(row.notes) if row.evidence is None else objection(row, row.evidence) for row in results.rows]
    if None not in reasons:
        raise DMLError(str(reasons[0]))
    return [row for row, reason in zip(results.rows, reasons, strict=True) if not reason or row.evidence is None]


def objection(row: Estimate, evidence: Evidence) -> str | None:
    """Why a fit has no balance."""
    offers, label = evidence.offers, row.request.estimand.label
    if "weights" not in offers and "sides" not in offers:
        return (
            f"estimand={label!r} does not weight one set of rows to resemble another, so it has no balance to show. "
            "To check a control, fit it as the outcome."
        )
    if "weights" not in offers and "assigned" not in offers:
        return "balance needs one treatment and one instrument, and z= holds more. Analyze each instrument alone."
    if not offers["encoding"].layout.width:
        return "balance compares the controls, and this fit has none that vary. List the columns to check in x=."
    return None


def balance_of(source: Source, evidence: Evidence) -> Balance:
    """With repeats, each figure after weighting is their median."""
    offers, layout = evidence.offers, evidence.offers["encoding"].layout
    by_arms = "weights" in offers or offers["assigned"] in offers["sides"]
    measure, work = (DIFFERENCE, _differences) if by_arms else (CORRELATION, _correlations)
    with np.errstate(divide="ignore", invalid="ignore"):  # a control that an arm never shows has no mean there
        columns, sizes = work(source, evidence)
    order = layout.in_order(evidence.roles.x)
    names = [layout.columns[column][0] for column in order]
    return Balance(measure, names, {name: values[order] for name, values in columns.items()}, sizes)


def _differences(source: Source, evidence: Evidence) -> tuple[dict[str, Floats], dict[str, float]]:
    offers = [each.offers[evidence.coefficient] for each in evidence.repeats]
    # The mean under one arm has no other to be compared with, so all the rows are its reference.
    alone = min(evidence.arms[0], 1) if evidence.arms and len(evidence.arms) == 1 else None

    def weigh(batch: Batch) -> tuple[Floats, Floats]:
        """The reference's and the arm's weights, first as sampled and then in each repeat; and sums for their sizes."""
        if "weights" in offers[0]:
            members, weights = offers[0]["members"](batch), [each["weights"](batch) for each in offers]
        else:  # a regression's coefficient is a difference of means under its Riesz representer
            members = offers[0][offers[0]["sides"][offers[0]["assigned"]]](batch)
            signs = np.array([np.ones(batch.size), -1.0 * members[0], members[1]])
            weights = [signs * each["riesz"](batch)[1] for each in offers]
        sides = [1, 2] if alone is None else [0, 1 + alone]
        rows = np.array([np.ones(batch.size), *members])[sides]
        every = np.concatenate([rows, *(each[sides] for each in weights)]) * batch.weights
        counts = np.ones(batch.size) if batch.counts is None else batch.counts
        about_reference = np.abs(weights[0][0]) @ members[0]
        return every, np.array([*rows @ counts, about_reference, *every.sum(axis=1), *every**2 @ (1 / counts)])

    (mass, first, second), totals = _sums(source, evidence, weigh)
    means, variances = first / mass, _variance(mass[:2], first[:2], second[:2])
    variance = variances.mean(axis=0)
    if alone is not None or not totals[2]:  # the effect is about one side's rows, so their spread is the yardstick
        own = variances[1 if alone is None else 0]
        variance = np.where(own > 0, own, variance)
    gaps = means[1::2] - means[::2]
    sizes = np.sqrt(second[:2].sum(axis=0) / mass[:2].sum(axis=0))
    gaps = np.where(np.abs(gaps) <= _ROUNDING * sizes, 0, gaps / np.sqrt(variance))
    sums, squares = totals[3:].reshape(2, -1, 2)[:, 1:]
    effective, layout = np.median(sums**2 / squares, axis=0), evidence.offers["encoding"].layout
    means[:, : len(layout.names)] += layout.centre
    return (
        {"mean_reference": means[0], "mean_arm": means[1], "before": gaps[0], "after": np.median(gaps[1:], axis=0)},
        {"n_reference": round(totals[0]), "n_arm": round(totals[1])}
        | {"effective_reference": float(effective[0]), "effective_arm": float(effective[1])},
    )


def _correlations(source: Source, evidence: Evidence) -> tuple[dict[str, Floats], dict[str, float]]:
    offers = [each.offers[evidence.coefficient] for each in evidence.repeats]
    if isinstance(source, MemorySource):
        column = source.read(offers[0]["schema"].values[offers[0]["assigned"]])
    dose = offers[0].get("dose") or (lambda batch: column[batch.positions])

    def weigh(batch: Batch) -> tuple[Floats, Floats]:
        values = np.array([dose(batch) - offers[0]["centre"], *(each["riesz"](batch)[1] for each in offers)])
        return np.concatenate([np.ones((1, batch.size)), values, values**2]) * batch.weights, np.zeros(0)

    (mass, first, second), _ = _sums(source, evidence, weigh)
    count = 1 + len(offers)
    totals, squares = mass[1 : 1 + count], mass[1 + count :]
    covariances = first[1 : 1 + count] / mass[0] - totals * first[0] / mass[0] ** 2
    variances = _variance(mass[0], first[0], second[0]) * _variance(mass[0], totals, squares)
    found = np.where(variances > 0, covariances / np.sqrt(variances), np.nan)
    return {"before": found[0], "after": np.median(found[1:], axis=0)}, {}


def _variance(mass: Floats, first: Floats, second: Floats) -> Floats:
    variance = second / mass - (first / mass) ** 2
    return np.where(variance <= _ROUNDING * second / mass, 0, variance)


def _sums(source: Source, evidence: Evidence, weigh: Callable[[Batch], tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """The `_moments` of the controls under the weights that `weigh` gives, and the total of its further sums."""
    schema, encoding = evidence.offers["schema"], evidence.offers["encoding"]
    if not isinstance(source, MemorySource):

        def summarise(batch: Batch) -> tuple[Floats, Floats]:
            weights, further = weigh(batch)
            return _moments(encoding.layout, batch.controls, weights), further

        return evidence.rows.reduce(summarise)

    # A fit in memory has let its controls go, so they are encoded again from the frame, a batch at a time.
    (weights, further), positions = weigh(evidence.batch), evidence.batch.positions
    blocks = (
        (encoding.apply(*_read(source, schema, positions[span])), weights[:, span])
        for span in spans(len(positions), BATCH_ROWS)
    )
    return merge([_moments(encoding.layout, *each) for each in blocks]), further


def _read(source: MemorySource, schema: Schema, rows: Ints) -> tuple[Floats, Codes]:
    """The controls of rows that the fit kept, in their places in a `Raw`. A missing label is a level of its own."""
    numbers, codes = np.zeros((len(schema.numbers), len(rows))), np.zeros((len(schema.codes), len(rows)), np.int32)
    for name in schema.controls:
        values = source.read(field := schema.values[name])[rows]
        if name in schema.numbers:
            numbers[schema.numbers[name]] = values
        else:
            codes[schema.codes[name]] = np.where(values < 0, len(field.labels), values)
    return numbers, codes


def _moments(layout: Layout, block: Block, weights: Floats) -> Floats:
    """(3, weights, columns): sums of the powers 0, 1 and 2 of each centred column, over the rows that have it."""
    count, centred = len(layout.names), block.numbers - layout.centre[:, None]
    sums = np.empty((3, len(weights), layout.width))
    sums[0] = weights.sum(axis=1)[:, None]
    sums[1, :, :count] = weights @ centred.T
    sums[2, :, :count] = weights @ np.square(centred, out=centred).T
    for first, size, codes in zip(layout.first - 1, layout.sizes, block.codes, strict=True):
        sums[1:, :, first : first + size] = [np.bincount(codes, each, size) for each in weights]
    # A missing number was filled with the centre, so it adds to the mass alone. Its indicator is the next column.
    for column in range(1, count):
        (name, source), following = layout.columns[column - 1 : column + 1]
        if following == (f"{name}[missing]", source):
            sums[0, :, column - 1] = weights @ (1 - block.numbers[column])
    return sums
