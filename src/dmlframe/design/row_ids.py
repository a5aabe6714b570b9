"""An id for each row in memory, from which its fold is drawn, and a note if many rows are copies of others."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core import folds
from dmlframe.core.arrays import Floats, Hashes, Ints, distinct
from dmlframe.core.batches import Batch, Block
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Resident
from dmlframe.design.build import Design
from dmlframe.kernels.hashing import hash_in_order, hash_rows

_COPY_SHARE = 0.05
_VARIED = 15  # distinct values


def identify_rows(design: Design) -> Design:
    """Give each resident row an id of its own, and notice rows that were copied."""
    sample, roles = design.sample, design.schema.roles
    if not isinstance(sample, Resident):
        return design
    batches = sample.batches
    ids = np.concatenate([batch.ids for batch in batches])
    if roles.key:
        if repeated := len(ids) - len(distinct(ids)):
            raise DMLError(
                f"key= must name each row once, but {repeated:,} rows repeat a value of {roles.key[0]!r}. "
                "If rows with one value belong together, pass it as cluster= instead."
            )
        ids = np.concatenate([hash_rows(batch.controls.numbers, batch.controls.codes) for batch in batches])

    def tiebreak(rows: Ints) -> list[np.ndarray]:
        # Targets are ordered and not hashed, so that their units and labels move no row.
        parts = []
        for batch in batches:
            tied = rows[rows.searchsorted(batch.start) : rows.searchsorted(batch.start + batch.size)] - batch.start
            targets = np.roll(batch.targets.take(tied, axis=1), -len(design.outcomes), axis=0)
            parts.append([*targets, _fingerprint(batch, tied), batch.weights[tied].astype(np.float32)])
            parts[-1] += [] if batch.running is None else [batch.running[tied]]
        return [np.concatenate(key) for key in zip(*parts, strict=True)]

    ids, copies = folds.distinguish(ids, tiebreak)
    notes = design.notes
    declared = roles.cluster + roles.frequencies  # the caller has said that rows may repeat
    if len(copies) > _COPY_SHARE * design.rows and not declared and _no_accident(design, copies):
        notes += (
            f"{len(copies):,} of {design.rows:,} rows are exact copies of others, which makes the interval too narrow. "
            "Drop them, or pass their unit as cluster=.",
        )
    if not roles.key:
        batches = [replace(batch, ids=ids[batch.span]) for batch in batches]
    return replace(design, sample=Resident(batches, sample.workers), notes=notes)


def _fingerprint(batch: Batch, rows: Ints) -> Hashes:
    """A hash of everything else in a row, exact and aware of which column is which."""
    block = batch.controls.take(rows).beside(batch.instruments.take(rows))
    columns = [*(block.numbers + 0.0).view(np.uint64), *block.codes, *batch.given_folds[:, rows]]
    columns += [*batch.clusters[:, rows], *batch.absorbed[:, rows]]
    if batch.propensity is not None:
        columns += list(batch.propensity.take(rows, axis=1).view(np.uint64))
    return hash_in_order(columns, len(rows))


def _no_accident(design: Design, copies: Ints) -> bool:
    """Whether some column is fine enough that rows would not be equal by chance."""
    assert design.sample.resident is not None
    controls = Block.join([batch.controls for batch in design.sample.resident])
    if any(_tells_apart(values, copies, 0.7) for values in controls.numbers):
        return True
    # Ties in an outcome or a dose are common, and say something only if varied controls tie along with them.
    if len(distinct(hash_rows(controls.numbers, controls.codes))) < _VARIED:
        return False
    targets = np.concatenate([batch.targets for batch in design.sample.resident], axis=1)
    return any(_tells_apart(values, copies, 0.98) for values in targets)


def _tells_apart(values: Floats, copies: Ints, share: float) -> bool:
    """Whether a column alone tells that share of the distinct rows apart, among rows of which many are copies.

    Its commonest value is left out: last year's spend is continuous, yet those who spent nothing are all alike.
    """
    found, counts = np.unique(values, return_counts=True)
    copied = np.count_nonzero(values[copies] != found[counts.argmax()])
    originals = len(values) - counts.max() - copied
    return bool(copied > _COPY_SHARE * len(values) and len(found) - 1 > max(share * originals, _VARIED))
