"""The columns that an effect may vary with: encoded as controls are, and replayed on new frames."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.batches import Block, Layout
from dmlframe.core.errors import DMLError, listed, warn
from dmlframe.design.columns import is_text
from dmlframe.design.encoding import Encoding, encoding_of
from dmlframe.design.fields import control_field
from dmlframe.design.limits import check_values
from dmlframe.design.profile import Profile, profile
from dmlframe.design.raw import Raw, Schema, gather
from dmlframe.design.roles import Name, Roles
from dmlframe.design.schemas import schema_of
from dmlframe.effects.fitted_rows import FurtherColumns, Rows
from dmlframe.kernels.hashing import scramble
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.sources.group_index import joint_hash
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.stream import StreamSource
from dmlframe.sources.tally import Excerpt

_EXAMPLES = 1000  # rows that are kept of a stream


class Spread(NamedTuple):
    """What one column is like in the fitted rows."""

    rows: int
    missing: int
    rare: int  # levels of a single row
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Modifiers:
    """The encoded `on` columns of one fit's rows."""

    schema: Schema
    encoding: Encoding
    block: Block  # of all the rows, or of a sample of a stream's
    spreads: Mapping[Name, Spread]
    two_valued: frozenset[Name]  # the numbers that take two values and lack none

    @property
    def layout(self) -> Layout:
        return self.encoding.layout

    def of(self, source: MemorySource, positions: Ints) -> Block:
        """Some of the fitted rows, encoded."""
        raw = _gathered(self.schema, source, positions)
        return self.encoding.apply(raw.numbers, raw.codes)

    def mixed(self, moved: Sequence[Name], own: Ints, others: Ints) -> Block:
        """The rows `others`, with the values of the `moved` columns taken from the rows `own`."""
        layout, block, donor = self.layout, self.block.take(others), self.block.take(own)
        chosen = np.array([source in moved for source in layout.sources])[:, None]
        numbers, codes = chosen[: len(layout.names)], chosen[len(layout.names) :]
        return Block(np.where(numbers, donor.numbers, block.numbers), np.where(codes, donor.codes, block.codes))

    def some_rows(self, most: int) -> Ints:
        """A fixed sample of the rows, in no order."""
        lots = scramble(np.arange(self.block.numbers.shape[1], dtype=np.uint64), 0)
        rows = lots.argpartition(min(most, len(lots)) - 1)[:most]
        return rows[lots[rows].argsort()]

    def ends(self, place: int) -> tuple[float, float, bool]:
        """The least and the greatest value of one of the layout's numbers, and whether it takes no other."""
        name = self.layout.sources[place]
        if self.layout.names[place] != str(name):  # an indicator of a level, or of missing values
            return 0.0, 1.0, True
        return self.spreads[name].low, self.spreads[name].high, name in self.two_valued


def _gathered(schema: Schema, source: MemorySource, positions: Ints) -> Raw:
    return gather(schema, [source.read(field) for field in schema.fields], positions, positions)


def beside_modifiers(results: Results, on: Sequence[Name]) -> FurtherColumns:
    """A reader of the columns that `on` is encoded from."""
    return FurtherColumns(results, list(dict.fromkeys([*on, *results.plan.roles.y])))


def encoder(
    results: Results, on: tuple[Name, ...], further: FurtherColumns | None = None
) -> Callable[[Estimate, Evidence], Modifiers]:
    """A function that encodes `on` for a fit's rows. A missing value gets an indicator, and drops no row."""
    further = further or beside_modifiers(results, on)
    source = further.source
    missing = "raise" if results.plan.missing == "raise" else "indicator"
    for name in on:  # the schema reads these as controls, so its refusals would name x=
        if not is_text((column := source.column(name)).dtype):
            control_field(column, "on")
    whole = schema_of(Roles(y=results.plan.roles.y, x=on), source.column, missing)
    whole = replace(whole, keeps_unobserved=True)  # the fit has chosen its rows already
    if isinstance(source, StreamSource):
        source.check_levels(whole)
    for name in on:
        if (warning := whole.values[name].warning) and name not in results.plan.roles.x:
            warn(warning)

    def encode(row: Estimate, evidence: Evidence) -> Modifiers:
        schema, sample = whole.for_outcomes((row.outcome,)), further.rows(row, evidence)
        streamed = sample.resident is None

        def read(rows: Rows) -> tuple[Rows, Raw]:
            assert rows.frame is not None
            return rows, _gathered(schema, rows.frame, rows.positions)

        pairs = sample.map(read)
        jobs: list[Callable[[], Any]] = [partial(profile, pairs.map(lambda pair: pair[1]), schema)]
        jobs.append(partial(pairs.reduce, lambda pair: _surveyed(pair[0], pair[1], streamed)))
        seen, (gaps, ends, examples) = sample.sharing_passes(*jobs)
        check_values(schema, seen)
        encoding = encoding_of(schema.controls, schema, seen)
        if not encoding.layout.width:
            raise DMLError(f"Nothing in on= varies: {listed(on)} is constant in all {seen.rows:,} rows.")
        if streamed:
            numbers, codes = np.split(examples.rows.to_numpy().T, [len(schema.numbers)])
            block = encoding.apply(numbers, codes.astype(np.int32))
        else:
            block = encoding.apply(*examples)
        spreads = {name: _spread(name, schema, seen, gaps) for name in on}
        two = ((np.array(ends) == seen.low) | (np.array(ends) == seen.high)).all(axis=0)
        return Modifiers(
            schema, encoding, block, spreads, frozenset(name for name, at in schema.numbers.items() if two[at])
        )

    return encode


def _surveyed(rows: Rows, raw: Raw, streamed: bool) -> tuple[Ints, list[np.ndarray], Any]:
    """Each number's missing values; its two ends, or NaN if it has others; and the rows, or on a stream some."""
    numbers = raw.numbers
    low, high = numbers.min(axis=1), numbers.max(axis=1)
    two = ((numbers == low[:, None]) | (numbers == high[:, None])).all(axis=1)
    examples: Any = numbers, raw.codes
    if streamed:
        hashes = scramble(np.add(rows.batch.ids, np.arange(numbers.shape[1], dtype=np.uint64)), 0)
        examples = Excerpt.of(hashes, pl.DataFrame(np.concatenate(examples).T, orient="row"), _EXAMPLES)
    gaps = np.array(
        [np.isnan(values).sum() if np.isnan(least) else 0 for values, least in zip(numbers, low, strict=True)]
    )
    return gaps, [np.where(two, low, np.nan), high], examples


def _spread(name: Name, schema: Schema, seen: Profile, gaps: Ints) -> Spread:
    if name in schema.codes:
        sizes = seen.level_counts[schema.codes[name]]
        return Spread(seen.rows, int(sizes[-1]), int((sizes == 1).sum()), np.inf, -np.inf)
    low, high, missing = (each[schema.numbers[name]] for each in (seen.low, seen.high, gaps))
    return Spread(seen.rows, int(missing), 0, *((float(low), float(high)) if low < high else (np.inf, -np.inf)))


def matched(results: Results, rows: Sequence[Estimate], source: MemorySource) -> Iterator[Ints]:
    """For each row of the result, the rows of a new frame that have its group's keys."""
    by, height = results.groups.by, len(source)
    if not by or not height:
        yield from (np.arange(height) for _ in rows)
        return
    hashes, wanted = joint_hash(source.values(by)), joint_hash([results.groups.key_series(name) for name in by])
    order = hashes.argsort(kind="stable")
    ordered = hashes[order]
    for row in rows:
        yield order[ordered.searchsorted(wanted[row.group]) : ordered.searchsorted(wanted[row.group], "right")]


def column_stems(rows: Sequence[Estimate], stem: str) -> list[str]:
    """A name for each row's column: the stem, and then those of its labels that tell the rows of one group apart."""
    labels = [(row.term, *row.request.labels, row.outcome, _arm(row)) for row in rows]
    varying = [place for place, values in enumerate(zip(*labels, strict=True)) if len(set(values)) > 1]
    return ["_".join([stem, *(str(each[place]) for place in varying if each[place] is not None)]) for each in labels]


def _arm(row: Estimate) -> str | None:
    """The "B" of the contrast "B - A". A contrast such as "per unit" has no arm."""
    return (row.contrast or "").rpartition(" - ")[0] or None
