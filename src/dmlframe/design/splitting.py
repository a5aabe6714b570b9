"""The folds of a design."""

from __future__ import annotations

import numpy as np

from dmlframe.core import folds
from dmlframe.core.arrays import Codes, Ints
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Keyed
from dmlframe.design.build import Design, Treatment
from dmlframe.design.census import Census
from dmlframe.design.limits import FEWEST_CLUSTERS, FEWEST_CLUSTERS_IN_ARM
from dmlframe.design.roles import Name

MOST_FOLDS = 100
MOST_REPEATS = 10_000
_FEWEST_TO_TRAIN = 5  # rows


def _keeps_clusters_whole(design: Design) -> bool:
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
    if by_cluster := _keeps_clusters_whole(design):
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
    elif roles.key or design.clusters or batches is None or not learns:
        # Given residuals need no key, since nothing is learned on their folds.
        split = folds.split_keys(count, folds.salt(seed, repeat, 0))
    else:
        ids = np.concatenate([batch.ids for batch in batches])
        given = np.concatenate([batch.given_folds[repeat] for batch in batches]) if roles.folds else None
        split = folds.split_rows(ids, _strata(design), given, count, folds.salt(seed, repeat, 0))
    if roles.frequencies and not roles.folds and not by_cluster:
        split = folds.with_even_pieces(split)
    return Folds.crossed(folds.with_blocks(split, repeat, count) if roles.folds else split)


def _strata(design: Design) -> Codes | None:
    """What the folds balance: each combination of the design's strata and its arms."""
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
    layouts = (layout, design.excluded.layout) if _keeps_clusters_whole(design) else ()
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
    rows, *of_levels = (count.reshape(blocks, -1) for count in counts)
    if (fewest := (crossed.training @ rows).min()) < _FEWEST_TO_TRAIN:
        raise DMLError(f"One fold has only {fewest} rows to train on. Use more even folds.")
    for part, held_out in zip(design.discrete, of_levels, strict=False):
        _check_arms(design, part, crossed.training @ held_out, census)
    for name, held_out in zip(names, of_levels[len(design.discrete) :], strict=True):
        _check_levels(design, name, held_out, crossed.training @ held_out)
    return _split_clusters(design, spreads[0], flexible) if len(spreads) == 1 else ()


def _check_arms(design: Design, part: Treatment, trained: np.ndarray, census: Census) -> None:
    """Refuse folds that train on next to none of an arm's rows. `trained` counts them: (folds, arms)."""
    roles = design.schema.roles
    for arm, fewest, count in zip(part.arms, trained.min(axis=0), census.arms[part.name], strict=True):
        if fewest < 2 and count.learnable:
            remedy = "Use other folds."
            if roles.serial and not roles.folds:
                remedy = "They fall in one short stretch of time, and serial= needs several."
            raise DMLError(f"Too few rows with {part.name!r} = {arm} lie outside one fold to learn from. {remedy}")


def _check_levels(design: Design, name: Name, held_out: Ints, trained: np.ndarray) -> None:
    """Refuse a category many of whose rows have a level that their fold's learner never saw."""
    if (unseen := held_out[trained == 0].sum()) > design.rows / 4:
        role, remedy = "Control", "Pass it as absorb= instead, or leave it out."
        if name in design.schema.roles.z:
            role, remedy = "Instrument", "Pass a cluster= that its levels cut across ([] for none), or method='ols'."
        raise DMLError(
            f"{role} {name!r} cannot be learned across clusters: for {unseen:,} of {design.rows:,} rows, "
            f"its level appears in no other fold. {remedy}"
        )


def _split_clusters(design: Design, spread: Keyed, flexible: bool) -> tuple[str, ...]:
    """A note, or a refusal, if the fold column varies inside a cluster. `spread` sums its powers 0 to 2 in each."""
    rows, total, squares = spread.sums
    if not (rows * squares > total**2).any():
        return ()
    leak = f"Fold column {design.schema.roles.folds[0]!r} splits clusters of {design.cluster_names[0]}"
    if design.whole_units and flexible:
        raise DMLError(
            f"{leak}, for which the treatment was set, so a learner would read it off their other rows. "
            "Leave out folds=, or make them with with_folds(cluster=...)."
        )
    return (f"{leak}, so learners see the clusters that they predict.",)
