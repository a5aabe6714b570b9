"""From a table of counts to the rows that it stands for.

Up to a point each row is simply copied, and all that follows is as on those rows. Past it, a frequent row becomes a few
equal pieces that each stand for many. Learners see a piece as one weighted row, the variance counts the rows in it,
and every fold gets the same share of a row's pieces.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.errors import DMLError
from dmlframe.core.machine import usable_memory
from dmlframe.core.samples import Resident, Sample
from dmlframe.design.raw import Raw, Schema, with_starts

_MOST_COPIED = 200_000  # rows
_PIECES = 10  # a row is cut into a multiple of this many, so that 2, 5 or 10 folds share it evenly


def expanded(table: Sample[Raw], schema: Schema) -> Sample[Raw]:
    """The rows or pieces. Their column of frequencies holds how many rows each stands for."""
    (name,) = schema.roles.frequencies
    row = schema.numbers[name]

    def summarise(raw: Raw) -> tuple[float, list[float]]:
        counts = raw.numbers[row]
        whole = (counts >= 0) & (counts < 2**53) & (counts == np.rint(counts))
        return float(counts[whole].sum()), counts[~whole][:1].tolist()

    total, wrong = table.reduce(summarise)
    if wrong:
        raise DMLError(
            f"frequencies= takes counts of rows, but {name!r} holds {wrong[0]:g}. "
            "For sampling weights or shares, use weights=."
        )
    size = max(total / _MOST_COPIED, 1.0)
    if schema.roles.unit or schema.roles.running:  # a design counts the rows itself, as for a bandwidth
        size = 1.0
        if 32 * total * len(schema.fields) > usable_memory() / 2:
            raise DMLError(
                f"This estimand copies each row as often as {name!r} says, and {total:,.0f} rows do not fit in memory. "
                "Pass the counts as weights= instead, with cluster= on what the rows were summed over."
            )

    def expand(raw: Raw) -> Raw:
        pieces = _pieces(raw.numbers[row], size)
        rows = np.repeat(np.arange(len(pieces)), pieces)
        made = replace(raw.keep(rows), copies=np.arange(len(rows)) - (pieces.cumsum() - pieces)[rows])
        made.numbers[row] /= pieces[rows]
        return made

    sample = table.map(expand)
    return Resident(with_starts(sample.batches), sample.workers) if isinstance(sample, Resident) else sample


def _pieces(counts: Floats, size: float) -> Ints:
    return np.minimum(counts, _PIECES * np.ceil(counts / size / _PIECES)).astype(np.int64)
