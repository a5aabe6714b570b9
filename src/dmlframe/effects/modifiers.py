"""The columns that an effect may vary with: encoded as controls are, and replayed on new frames."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from dmlframe.core.arrays import Ints
from dmlframe.core.batches import Block, Layout
from dmlframe.core.errors import DMLError, listed, warn
from dmlframe.core.samples import Resident
from dmlframe.core.workers import SERIAL
from dmlframe.design.columns import control_field
from dmlframe.design.encoding import Encoding, encoding_of
from dmlframe.design.limits import check_values
from dmlframe.design.profile import profile
from dmlframe.design.raw import Schema, gather
from dmlframe.design.roles import Name, Roles
from dmlframe.design.schemas import schema_of
from dmlframe.effects.questions import in_memory
from dmlframe.kernels.hashing import scramble
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.sources.conversion import to_polars
from dmlframe.sources.group_index import joint_hash
from dmlframe.sources.memory import MemorySource


@dataclass(frozen=True, eq=False)
class Modifiers:
    """The encoded `on` columns of one fit's rows."""

    schema: Schema
    encoding: Encoding
    block: Block

    @property
    def layout(self) -> Layout:
        return self.encoding.layout

    def replay(self, source: MemorySource, rows: Ints) -> Block:
        """The same encoding for some rows of another frame."""
        return source.replay(self.schema, self.encoding, rows)

    def mixed(self, moved: Sequence[Name], own: Ints, others: Ints) -> Block:
        """The rows `others`, with the values of the `moved` columns taken from the rows `own`."""
        layout, block, donor = self.layout, self.block.take(others), self.block.take(own)
        chosen = np.array([source in moved for source in layout.sources])[:, None]
        numbers, codes = chosen[: len(layout.names)], chosen[len(layout.names) :]
        return Block(np.where(numbers, donor.numbers, block.numbers), np.where(codes, donor.codes, block.codes))

    def some_rows(self, most: int) -> Ints:
        """A fixed sample of the rows, in no order."""
        return scramble(np.arange(self.block.numbers.shape[1], dtype=np.uint64), 0).argsort()[:most]

    def spread(self, name: Name) -> tuple[int, int, int, float, float]:
        """Of one column: the rows, those that lack it, the levels of a single row, and its least and greatest value."""
        layout, block, labels = self.layout, self.block, self.layout.originals[name].labels
        own, count = [row for row, source in enumerate(layout.sources) if source == name], len(layout.names)
        if labels:
            codes = block.numbers[own[0]].astype(int) if own[0] < count else block.codes[own[0] - count]
            sizes = np.bincount(codes, minlength=len(labels))
            return len(codes), int(sizes[-1]) * (labels[-1] is None), int((sizes == 1).sum()), np.inf, -np.inf
        values, flagged = block.numbers[own[0]], layout.names[own[-1]] != str(name)
        low, high = (np.inf, -np.inf) if flagged and len(own) == 1 else (values.min(), values.max())
        return len(values), int(block.numbers[own[-1]].sum()) if flagged else 0, 0, low, high


def encoder(results: Results, on: tuple[Name, ...]) -> Callable[[Estimate, Evidence], Modifiers]:
    """A function that encodes `on` for a fit's rows. A missing value gets an indicator, and drops no row."""
    source = in_memory(results, "on=")
    missing = "raise" if results.plan.missing == "raise" else "indicator"
    for name in on:  # the schema reads these as controls, so its refusals would name x=
        control_field(source.column(name), "on")
    whole = schema_of(Roles(y=results.plan.roles.y, x=on), source.column, missing)
    whole = replace(whole, keeps_unobserved=True)  # the fit has chosen its rows already
    for name in on:
        if (warning := whole.values[name].warning) and name not in results.plan.roles.x:
            warn(warning)

    def encode(row: Estimate, evidence: Evidence) -> Modifiers:
        schema, positions = whole.for_outcomes((row.outcome,)), evidence.batch.positions
        raw = gather(schema, [source.read(field) for field in schema.fields], positions, positions)
        seen = profile(Resident([raw], SERIAL), schema)
        check_values(schema, seen)
        encoding = encoding_of(schema.controls, schema, seen)
        if not encoding.layout.width:
            raise DMLError(f"Nothing in on= varies: {listed(on)} is constant in all {seen.rows:,} rows.")
        return Modifiers(schema, encoding, encoding.apply(raw.numbers, raw.codes))

    return encode


def matched(results: Results, rows: Sequence[Estimate], source: MemorySource) -> Iterator[Ints]:
    """For each row of the result, the rows of a new frame that have its group's keys."""
    by, height = results.groups.by, len(source)
    if not by or not height:
        yield from (np.arange(height) for _ in rows)
        return
    keys = results.groups.keys
    hashes = joint_hash(source.values(by))
    wanted = joint_hash(
        [to_polars(keys[name], name) if isinstance(keys[name], pd.Series) else keys[name] for name in by]
    )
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
