"""The columns of one fit, read into arrays, with incomplete rows taken out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask, dense
from dmlframe.core.workers import SERIAL, Workers
from dmlframe.design.columns import Field
from dmlframe.design.roles import Name, Roles

MISSING_LEVEL = "missing"


@dataclass(frozen=True, eq=False)
class Schema:
    """Where each column of one fit lies in a `Raw`. Controls go by name, so that their order changes nothing."""

    roles: Roles
    values: Mapping[Name, Field]  # columns read for their values
    labels: Mapping[Name, Field]  # clusters, absorbed effects and the key
    missing: str
    residual_instruments: tuple[Name, ...] = ()  # instruments listed among the treatments, each to be predicted
    siblings: tuple[Name, ...] = ()  # the call's other treatments, listed among the controls
    requests: tuple[int, ...] | None = None  # which of the call's requests it serves; by default all
    # Only the rows of one arm of this treatment and of the reference arm. A residual has a value on just those rows.
    pair: tuple[Name, int] | None = None
    periods: Mapping[Name, Field] = field(default_factory=dict)  # a time column's, which may be a control's too
    keeps_unobserved: bool = False  # whether a row stays when its outcome is missing

    @cached_property
    def controls(self) -> tuple[Name, ...]:
        return tuple(sorted(self.roles.x, key=str))

    @cached_property
    def instruments(self) -> tuple[Name, ...]:
        return tuple(sorted(self.roles.z + self.roles.response_instrument, key=str))

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """Numbers, then levels, then hashes."""
        roles = self.roles
        names = (*roles.y, *roles.d, *self.instruments, *self.controls, *roles.weights, *roles.propensity)
        names += (*roles.folds, *roles.design, *roles.time, *roles.running, *roles.frequencies, *roles.denominator)
        ordered = sorted((self.values[name] for name in dict.fromkeys(names)), key=lambda field: field.kind == "level")
        hashed = dict.fromkeys(roles.serial + roles.cluster + roles.absorb + roles.key + roles.marks + roles.unit)
        return (*ordered, *(self.labels[name] for name in hashed))

    @cached_property
    def numbers(self) -> dict[Name, int]:
        return self._rows("number")

    @cached_property
    def codes(self) -> dict[Name, int]:
        return self._rows("level")

    @cached_property
    def hashes(self) -> dict[Name, int]:
        return self._rows("hash")

    @cached_property
    def may_be_missing(self) -> Mask:
        """For each field, whether a row stays when it has no value there. Of a column's roles, the strictest counts."""
        roles = self.roles
        optional, required = set(roles.design), {*roles.weights, *roles.propensity, *roles.running}
        (optional if self.keeps_unobserved else required).update(roles.y + roles.denominator)
        if self.missing == "indicator":
            optional.update(roles.x)
        values = optional - required
        if roles.unit and self.missing != "raise":  # a panel's row still says when its unit is treated
            values |= {*roles.y, *roles.x} - set(roles.weights)
        hashes = set(roles.marks) - {*roles.serial, *roles.cluster, *roles.absorb}
        return np.array([field.name in (hashes if field.kind == "hash" else values) for field in self.fields])

    def level_names(self, name: Name) -> tuple[str, ...]:
        """A category's labels, and one more for missing values."""
        return (*self.values[name].labels, MISSING_LEVEL)

    def weights_of(self, raw: Raw) -> Floats:
        """Each row's sampling weight, times the rows that it stands for."""
        return raw.numbers[[self.numbers[name] for name in self.roles.weights + self.roles.frequencies]].prod(axis=0)

    def as_panel(self) -> Schema:
        """With the time read as periods. A comparison holds the unit and the period fixed, so they are no controls."""
        roles = self.roles
        x, always = (
            tuple(name for name in own if name not in roles.unit + roles.time) for own in (roles.x, roles.always)
        )
        return replace(self, roles=replace(roles, x=x, always=always), values={**self.values, **self.periods})

    def for_outcomes(self, outcomes: tuple[Name, ...]) -> Schema:
        return replace(self, roles=replace(self.roles, y=outcomes))

    def instruments_as_targets(self) -> Schema:
        """With the instruments among the treatments, so that each gets a residual."""
        roles = self.roles
        return replace(self, roles=replace(roles, d=roles.d + roles.z, z=()), residual_instruments=roles.z)

    def _rows(self, kind: str) -> dict[Name, int]:
        return {name: row for row, name in enumerate(field.name for field in self.fields if field.kind == kind)}


@dataclass(frozen=True, eq=False)
class Raw:
    """A batch of rows, before anything is known about the group as a whole."""

    numbers: Floats
    codes: Codes
    hashes: Hashes
    positions: Ints
    nulls: Ints  # missing values of each field, among the rows dropped
    dropped: int = 0
    ragged: Ints | None = None  # for each outcome, rows dropped that another outcome could have used
    start: int = 0
    copies: Ints | None = None  # under `frequencies`, each row's number among those made from one of the frame's

    @property
    def _of_rows(self) -> tuple[str, ...]:
        """The arrays that have a value for each row."""
        return ("numbers", "codes", "hashes", "positions", *(() if self.copies is None else ("copies",)))

    def keep(self, rows: Ints) -> Raw:
        return replace(self, **{name: getattr(self, name).take(rows, axis=-1) for name in self._of_rows})

    @staticmethod
    def join(parts: Sequence[Raw]) -> Raw:
        """The rows of several batches, with the first one's counts of dropped rows."""
        first = parts[0]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts], axis=-1) for name in first._of_rows
        }
        return replace(first, **arrays)


def gather(
    schema: Schema,
    columns: Sequence[np.ndarray],
    rows: slice | Ints,
    positions: Ints,
    workers: Workers = SERIAL,
) -> Raw:
    """Copy `rows` of the columns (one for each of `schema.fields`) and keep the complete ones."""
    numeric, coded, n = len(schema.numbers), len(schema.codes), len(positions)
    numbers, codes = np.empty((numeric, n)), np.empty((coded, n), np.int32)
    hashes = np.empty((len(schema.hashes), n), np.uint64)
    pairs = list(zip((*numbers, *codes, *hashes), columns, strict=True))
    workers.map(lambda pair: np.copyto(pair[0], pair[1][rows], "unsafe"), pairs)
    raw = Raw(numbers, codes, hashes, positions, np.zeros(len(columns), np.int64))
    if schema.pair is not None:
        raw = raw.keep(np.flatnonzero(_in_pair(schema, raw, *schema.pair)))
        numbers, codes, hashes = raw.numbers, raw.codes, raw.hashes
    if not len(raw.positions):
        return raw
    if np.isnan(numbers.min()) or (coded and codes.min() < 0) or (len(hashes) and not hashes.all()):
        raw = _complete(schema, raw)
    for name in schema.roles.weights + schema.roles.frequencies:
        weights = raw.numbers[schema.numbers[name]]
        if not weights.all():
            raw = raw.keep(np.flatnonzero(weights))
    return raw


def with_starts(raws: Sequence[Raw]) -> list[Raw]:
    """The batches, each with the count of the rows before it as its `start`."""
    starts = accumulate((len(raw.positions) for raw in raws), initial=0)
    return [raw if raw.start == at else replace(raw, start=at) for raw, at in zip(raws, starts, strict=False)]


def _in_pair(schema: Schema, raw: Raw, name: Name, arm: int) -> Mask:
    if name in schema.numbers:
        return ~np.isnan(raw.numbers[schema.numbers[name]])
    codes = raw.codes[schema.codes[name]]
    return (codes <= 0) | (codes == arm)  # a row with no arm stays, to be counted as incomplete


def _complete(schema: Schema, raw: Raw) -> Raw:
    """Count and drop the rows that lack a value which they need. A missing label that stays gets a level of its own."""
    missing = np.concatenate([np.isnan(raw.numbers), raw.codes < 0, raw.hashes == 0])
    for name, row in schema.codes.items():
        if schema.may_be_missing[len(raw.numbers) + row]:
            raw.codes[row, missing[len(raw.numbers) + row]] = len(schema.values[name].labels)
    missing[schema.may_be_missing] = False
    incomplete = missing.any(axis=0)
    outcomes = len(schema.roles.y)
    usable = ~missing[outcomes:].any(axis=0) & ~missing[:outcomes].all(axis=0)
    ragged = (missing[:outcomes] & usable).sum(axis=1)
    counted = replace(raw, nulls=missing.sum(axis=1), dropped=int(incomplete.sum()), ragged=ragged)
    return counted.keep(np.flatnonzero(~incomplete)) if counted.dropped else counted


def drop_singletons(schema: Schema, raw: Raw) -> Raw:
    """A row alone in an absorbed level says nothing, and counting it would make errors too small."""
    places = [dense(raw.hashes[schema.hashes[name]]) for name in schema.roles.absorb]
    rows = np.arange(len(raw.positions))
    while (alone := np.logical_or.reduce([np.bincount(place[rows])[place[rows]] == 1 for place in places])).any():
        rows = rows[~alone]
    return raw if len(rows) == len(raw.positions) else raw.keep(rows)
