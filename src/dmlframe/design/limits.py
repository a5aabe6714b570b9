"""What is too little, too large or too strange to estimate from. `benchmarks.statistics.thresholds` sets the counts."""

from __future__ import annotations

import numpy as np

from dmlframe.core.errors import DMLError
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Name

FEWEST_ROWS = 20
FEWEST_CLUSTERS = 5
FEWEST_PERIODS = 20
FEWEST_IN_ARM = 10
FEWEST_CLUSTERS_IN_ARM = 3
FEWEST_TO_LEARN = 5  # rows of one kind, such as an arm's, so that every training set holds some
_FEWEST_TO_FIT = 10
_LARGEST = 1e60  # fourth powers must stay finite


def null_counts(schema: Schema, profile: Profile) -> dict[object, int]:
    """For each column, the rows that were dropped and have no value in it."""
    if not profile.dropped:
        return {}
    return {field.name: int(count) for field, count in zip(schema.fields, profile.nulls, strict=True) if count}


def describe_nulls(counts: dict[object, int]) -> str:
    most = sorted(counts.items(), key=lambda item: -item[1])
    rest = f", and {len(most) - 20} more columns" if len(most) > 20 else ""
    return ", ".join(f"{name!r}: {count:,}" for name, count in most[:20]) + rest


def check_values(schema: Schema, profile: Profile) -> None:
    """Refuse infinite or extreme numbers, impossible weights and propensities, and nulls under `missing="raise"`."""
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
    """Refuse rows that are too few even for an estimate."""
    roles = schema.roles
    if profile.rows < _FEWEST_TO_FIT:
        nulls = describe_nulls(null_counts(schema, profile))
        lost = f" once rows with missing values are dropped ({nulls})" if nulls else ""
        lost += " among those with a weight above 0" if roles.weights else ""
        lost += " that share an absorbed level with another" if roles.absorb else ""
        raise DMLError(
            f"Too few rows: {profile.rows}{lost}. An estimate needs at least {_FEWEST_TO_FIT}, and an interval "
            f"{FEWEST_ROWS}."
        )


def thin_doses(schema: Schema, profile: Profile) -> dict[Name, str]:
    """A dose that few rows receive is an arm of that size, whatever the number of doses. Gives each one's reason."""
    reasons = {}
    for name in schema.roles.d + schema.roles.z:
        row = schema.numbers.get(name)
        if row is None or profile.two_valued[row]:
            continue
        if profile.heaped[row] > 1 and 0 < (others := profile.rows - profile.heaped[row]) < FEWEST_IN_ARM:
            reasons[name] = (
                f"Too few rows vary in {name!r}: all but {others} of {profile.rows:,} have the same value. "
                f"An interval needs at least {FEWEST_IN_ARM} that differ."
            )
    return reasons
