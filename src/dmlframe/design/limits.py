"""What is too little, too large or too strange to estimate from. `benchmarks/thresholds.py` sets the counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Batch
from dmlframe.design.build import Design, Treatment
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Schema
from dmlframe.errors import DMLError, InapplicableError

FEWEST_ROWS = 20
FEWEST_CLUSTERS = 10
FEWEST_IN_ARM = 10
FEWEST_IN_ARM_FOR_AVERAGES = 15
FEWEST_CLUSTERS_IN_ARM = 6
_LARGEST = 1e60  # fourth powers must stay finite


def null_counts(schema: Schema, profile: Profile) -> dict[object, int]:
    if not profile.dropped:
        return {}
    return {field.name: int(count) for field, count in zip(schema.fields, profile.nulls, strict=True) if count}


def describe_nulls(counts: dict[object, int]) -> str:
    most = sorted(counts.items(), key=lambda item: -item[1])
    rest = f", and {len(most) - 20} more columns" if len(most) > 20 else ""
    return ", ".join(f"{name!r}: {count:,}" for name, count in most[:20]) + rest


def check_values(schema: Schema, profile: Profile) -> None:
    roles = schema.roles
    nulls = describe_nulls(null_counts(schema, profile))
    if nulls and schema.missing == "raise":
        raise DMLError(f"{profile.dropped:,} rows have missing values ({nulls}). Fill them, or use missing='drop'.")
    size = np.maximum(-profile.low, profile.high)
    for row in ((size > _LARGEST) | ((size > 0) & (size < 1 / _LARGEST))).nonzero()[0]:
        name = schema.fields[row].name
        if np.isinf(size[row]):
            raise DMLError(
                f"Column {name!r} holds infinite values (a log of zero?). Drop those rows or make them null."
            )
        raise DMLError(f"Column {name!r} reaches {size[row]:.3g}, outside 1e-60 to 1e60. Rescale it.")
    for name in roles.weights:
        if (least := profile.low[schema.numbers[name]]) < 0:
            raise DMLError(f"Column {name!r} holds negative weights, such as {least:g}. Weights must be 0 or more.")
    for name in roles.propensity:
        low, high = profile.low[schema.numbers[name]], profile.high[schema.numbers[name]]
        if profile.rows and (low <= 0 or high >= 1):
            raise DMLError(f"Propensities in {name!r} run from {low:g} to {high:g}. They must lie inside (0, 1).")


def check_rows(schema: Schema, profile: Profile) -> None:
    roles = schema.roles
    if profile.rows < FEWEST_ROWS:
        nulls = describe_nulls(null_counts(schema, profile))
        lost = f" once rows with missing values are dropped ({nulls})" if nulls else ""
        lost += " among those with a weight above 0" if roles.weights else ""
        lost += " that share an absorbed level with another" if roles.absorb else ""
        raise DMLError(f"Too few rows: {profile.rows}{lost}. An interval needs at least {FEWEST_ROWS}.")
    for name in roles.weights:
        effective = (profile.mean[schema.numbers[name]] * profile.rows) ** 2 / profile.weight_squares
        if effective < FEWEST_ROWS * (1 - 1e-9):
            raise DMLError(
                f"Too few rows carry the weight in {name!r}: the {profile.rows:,} rows count as {effective:.1f} "
                f"equal ones, and an interval needs at least {FEWEST_ROWS}. Trim the largest weights."
            )
    for name in roles.d + roles.z:
        row = schema.numbers.get(name)
        if row is None or profile.two_valued[row]:
            continue
        # A dose that few rows receive is an arm of that size, whatever the number of doses.
        if profile.heaped[row] > 1 and 0 < (others := profile.rows - profile.heaped[row]) < FEWEST_IN_ARM:
            raise DMLError(
                f"Too few rows vary in {name!r}: all but {others} of {profile.rows:,} have the same value. "
                f"An interval needs at least {FEWEST_IN_ARM} that differ."
            )


def check_members(design: Design) -> None:
    """Each arm needs enough rows, and with clusters there must be enough of those, in all and in each arm."""
    roles = design.schema.roles
    for part in design.treatments + design.instruments:
        check_arms(part, part.counts, "rows", FEWEST_IN_ARM)
    if roles.weights and design.discrete:
        _check_weighted_arms(design)
    for name, keyed in zip(roles.cluster, design.clusters, strict=True):
        if len(keyed.ids) < FEWEST_CLUSTERS:
            hint = " An absorbed effect is clustered on by default: name another cluster=, or cluster=[] for none."
            raise DMLError(
                f"Too few clusters in {name!r}: {len(keyed.ids)}. An interval needs at least {FEWEST_CLUSTERS}."
                + hint * (name in roles.absorb)
            )
        for part in design.discrete[-1:]:
            check_arms(part, (keyed.sums > 0).sum(axis=1).tolist(), f"clusters of {name!r}", FEWEST_CLUSTERS_IN_ARM)


def _check_weighted_arms(design: Design) -> None:
    """An arm whose weight lies on a few rows is as small as those few."""

    def summarise(batch: Batch) -> tuple[Floats, ...]:
        powers = (batch.weights, batch.weights**2)
        return tuple(
            np.array([np.bincount(part.arm(batch), power, len(part.arms)) for power in powers], float)
            for part in design.discrete
        )

    unit = f"rows' worth of weight in {design.schema.roles.weights[0]!r}"
    for part, (mass, squares) in zip(design.discrete, design.sample.reduce(summarise), strict=True):
        effective = mass**2 / np.maximum(squares, np.finfo(float).tiny)
        check_arms(part, [round(count) for count in effective], unit, FEWEST_IN_ARM)


def check_arms(part: Treatment, counts: Sequence[int], unit: str, fewest: int) -> None:
    if min(counts, default=fewest) < fewest:
        sizes = ", ".join(f"{count:,} with {label!r}" for label, count in zip(part.arms, counts, strict=True))
        raise InapplicableError(
            f"Too few {unit} in an arm of {part.name!r}: {sizes}. An interval needs at least {fewest} in each."
        )
