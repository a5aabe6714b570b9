"""The folds of a design."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core import folds
from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, distinct
from dmlframe.core.batches import Batch, Block
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Keyed, Resident
from dmlframe.design.build import Design
from dmlframe.design.census import Census
from dmlframe.design.limits import FEWEST_CLUSTERS, FEWEST_CLUSTERS_IN_ARM
from dmlframe.kernels.hashing import hash_in_order, hash_rows

MOST_FOLDS = 100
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
    if (
        len(copies) > _COPY_SHARE * design.rows
        and not roles.cluster + roles.frequencies
        and _no_accident(design, copies)
    ):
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


def by_cluster(design: Design) -> bool:
    """Whether folds keep clusters whole. With too few for an interval, the estimate is better for splitting them."""
    if (design.cluster_count or 0) < FEWEST_CLUSTERS:
        return False
    present = [np.sort(np.count_nonzero(keyed.sums, axis=1)) for keyed in design.clusters]
    return all(counts[-2:].min() >= FEWEST_CLUSTERS_IN_ARM for counts in present)


def make_folds(design: Design, count: int, seed: int, repeat: int, learns: bool = True) -> Folds:
    """Folds from the caller's column, or by time and cluster, or by key, or else dealt out over the rows."""
    roles, batches = design.schema.roles, design.sample.resident
    if roles.folds:
        count = len(design.fold_labels[repeat])
        if count > MOST_FOLDS:
            raise DMLError(
                f"Fold column {roles.folds[repeat]!r} has {count:,} values; at most {MOST_FOLDS} are allowed."
            )
    split: Split
    if by_cluster(design):
        count = count if roles.folds else min(count, design.cluster_count or count)
        splits = [
            folds.split_clusters(way, keyed.ids, folds.cluster_strata(keyed.sums), count, folds.salt(seed, repeat, way))
            for way, keyed in enumerate(design.clusters)
        ]
        if roles.serial:
            splits[0] = folds.split_periods(design.clusters[0].ids, count, repeat)
        if len(splits) == 2 and not roles.folds and count > 1:
            return Folds.two_way(*splits)
        split = splits[0]
    elif (
        roles.key or design.clusters or batches is None or not learns
    ):  # given residuals need no key: nothing is learned on their folds
        split = folds.split_keys(count, folds.salt(seed, repeat, 0))
    else:
        assert batches is not None
        ids = np.concatenate([batch.ids for batch in batches])
        given = np.concatenate([batch.given_folds[repeat] for batch in batches]) if roles.folds else None
        split = folds.split_rows(ids, _strata(design), given, count, folds.salt(seed, repeat, 0))
    if roles.frequencies and not roles.folds and not by_cluster(design):
        split = folds.with_even_pieces(split)
    return Folds.crossed(folds.with_blocks(split, repeat, count) if roles.folds else split)


def _strata(design: Design) -> Codes | None:
    assert design.sample.resident is not None
    strata = design.strata
    for part in design.discrete:
        arm = np.concatenate([part.arm(batch) for batch in design.sample.resident])
        strata = arm if strata is None else strata * np.int32(len(part.arms)) + arm
    return strata


def check_folds(design: Design, crossed: Folds, census: Census, flexible: bool) -> tuple[str, ...]:
    """Refuse folds that leave nothing to learn from, and describe any leak. Dealt rows need no check."""
    roles, layout, blocks = design.schema.roles, design.controls.layout, crossed.split.blocks
    if blocks > design.rows // 2 and len(design.clusters) < 2:
        raise DMLError(f"{design.rows} rows are too few for {blocks} folds. Use fewer folds.")
    if crossed.count == 1 or not (roles.folds or design.clusters or roles.key):
        return ()
    layouts = (layout, design.excluded.layout) if by_cluster(design) else ()
    names = [name for each in layouts for name in each.sources[len(each.names) :]]
    categories = [size for each in layouts for size in each.sizes]
    sizes = [1, *(len(part.arms) for part in design.discrete), *categories]

    def summarise(batch: Batch) -> tuple[tuple[Ints, ...], tuple[Keyed, ...]]:
        block = crossed.split.block(batch).astype(np.int64)
        codes = [0, *(part.arm(batch) for part in design.discrete)]
        codes += [*design.controls.block(batch).codes, *batch.instruments.codes] if categories else []
        counts = [
            np.bincount(block * size + code, minlength=blocks * size) for code, size in zip(codes, sizes, strict=False)
        ]
        powers = np.array([np.ones(batch.size), block, block**2])
        return tuple(counts), tuple(batch.by_cluster(way, powers) for way in range(len(batch.clusters)) if roles.folds)

    counts, spreads = design.sample.reduce(summarise)
    held = [count.reshape(blocks, -1) for count in counts]
    trained = [crossed.training @ count for count in held]
    if trained[0].min() < 5:
        raise DMLError(f"One fold has only {trained[0].min()} rows to train on. Use more even folds.")
    for part, rows in zip(design.discrete, trained[1:], strict=False):
        for arm, least, count in zip(part.arms, rows.min(axis=0), census.arms[part.name], strict=True):
            if least < 2 and count.learnable:
                remedy = "Use other folds."
                if roles.serial and not roles.folds:
                    remedy = "They fall in one short stretch of time, and serial= needs several."
                raise DMLError(f"Too few rows with {part.name!r} = {arm} lie outside one fold to learn from. {remedy}")
    first = len(held) - len(categories)
    for name, test, train in zip(names, held[first:], trained[first:], strict=True):
        if (unseen := test[train == 0].sum()) > design.rows / 4:
            role, remedy = "Control", "Pass it as absorb= instead, or leave it out."
            if name in roles.z:
                role, remedy = (
                    "Instrument",
                    "Pass a cluster= that its levels cut across ([] for none), or method='ols'.",
                )
            raise DMLError(
                f"{role} {name!r} cannot be learned across clusters: for {unseen:,} of {design.rows:,} rows, "
                f"its level appears in no other fold. {remedy}"
            )
    if len(spreads) != 1 or not (spreads[0].sums[0] * spreads[0].sums[2] > spreads[0].sums[1] ** 2).any():
        return ()
    leak = f"Fold column {roles.folds[0]!r} splits clusters of {design.cluster_names[0]}"
    if design.whole_units and flexible:
        raise DMLError(
            f"{leak}, for which the treatment was set, so a learner would read it off their other rows. "
            "Leave out folds=, or make them with with_folds(cluster=...)."
        )
    return (f"{leak}, so learners see the clusters that they predict.",)
