"""Fold columns for a whole frame."""

from __future__ import annotations

import numpy as np
import polars as pl

from dmlframe.core import folds
from dmlframe.core.arrays import Codes, Hashes, Ints, dense
from dmlframe.core.errors import DMLError, check_free, check_number
from dmlframe.core.workers import Workers
from dmlframe.design.columns import as_numbers, hash_labels, is_number, is_text
from dmlframe.design.fields import label_field
from dmlframe.design.roles import Name, Roles
from dmlframe.design.splitting import MOST_FOLDS, MOST_REPEATS
from dmlframe.kernels.hashing import hash_in_order, hash_rows, scramble
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource

_CACHED_ROWS = 16_384


def fold_names(source: Source, roles: Roles, count: int, repeats: int, seed: int, name: str) -> list[str]:
    """Check the options, and name a column for each repeat."""
    check_number("folds", count, 2, MOST_FOLDS, whole=True)
    check_number("repeats", repeats, 1, MOST_REPEATS, whole=True)
    check_number("seed", seed, 0, whole=True)
    if not isinstance(name, str):
        raise DMLError(f"name= must be text, not {name!r}.")
    if len(roles.cluster) > 1:
        raise DMLError("One fold column cannot keep two kinds of cluster apart. Pass both to fit(cluster=...) instead.")
    if roles.key and roles.stratify and not roles.cluster:
        raise DMLError("With key=, a row's fold depends on its key alone, so it cannot be stratified. Pass only one.")
    names = [name] if repeats == 1 else [f"{name}_{repeat}" for repeat in range(repeats)]
    check_free(names, source.names)
    source.kind.check_distinct(names, source.names)
    return names


def fold_columns(
    source: MemorySource, roles: Roles, count: int, repeats: int, seed: int, name: str, threads: int
) -> dict[str, pl.Series]:
    """A column of folds for each repeat. A row whose key or cluster is missing has no fold."""
    names = fold_names(source, roles, count, repeats, seed, name)
    group, stratum = _numbered(source, roles.by), _numbered(source, roles.stratify)
    unit = (roles.cluster + roles.key)[:1]
    role = "cluster" if roles.cluster else "key"
    every = source.read(label_field(source.column(unit[0]), role)) if unit else _row_ids(source, threads)
    rows = np.flatnonzero(every) if unit else np.arange(source.height)
    ids, group, stratum, place = every[rows], group[rows], stratum[rows], slice(None)
    if roles.cluster:
        ids, group, stratum, place = _clusters(ids, group, stratum)  # type: ignore[assignment]
    if len(ids) < count:
        raise DMLError(f"{len(ids)} {'clusters' if roles.cluster else 'rows'} are too few for {count} folds.")
    if roles.key and not roles.cluster:
        return {title: keyed_folds(every, count, seed, repeat) for repeat, title in enumerate(names)}
    strata = dense(group.astype(np.int64) * (stratum.max() + 1) + stratum).astype(np.int32) if roles.by else stratum
    columns = {}
    for repeat, title in enumerate(names):
        salt, values = folds.salt(seed, repeat, 0), np.full(source.height, np.nan)
        values[rows] = folds.deal(folds.shuffle(ids, strata if strata.any() else None, salt), count)[0][place]
        columns[title] = pl.Series(values, nan_to_null=True).cast(pl.Int64)
    return columns


def keyed_folds(ids: Hashes, count: int, seed: int, repeat: int) -> pl.Series:
    """Each row's fold from the hash of its key alone, and null where it has none."""
    blocks = folds.by_key(ids, count, folds.salt(seed, repeat, 0))[0]
    return pl.Series(np.where(ids, blocks, np.nan), nan_to_null=True).cast(pl.Int64)


def _numbered(source: MemorySource, names: tuple[Name, ...]) -> Codes:
    """Number the columns' combinations by hash, since a category's sorted order depends on how it was declared."""
    if not names:
        return np.zeros(source.height, np.int32)
    hashes = np.zeros(source.height, np.uint64)
    for name in names:
        hashes = scramble(hashes ^ source.read(label_field(source.column(name), "by")), 0)
    return dense(hashes).astype(np.int32)


def _clusters(ids: Hashes, group: Codes, stratum: Codes) -> tuple[Hashes, Codes, Codes, Ints]:
    """Each cluster of each group, with a last stratum for those that mix several."""
    _, first, place = np.unique(ids + group.astype(np.uint64), return_index=True, return_inverse=True)
    mixed = np.bincount(place, stratum != stratum[first][place]) > 0
    return ids[first], group[first], np.where(mixed, stratum.max(initial=0) + 1, stratum[first]), place


def _row_ids(source: MemorySource, threads: int) -> Hashes:
    """A hash of all of a row's numbers and labels, which is made distinct where rows are equal."""
    plain = [series for series in source.plain_columns() if is_number(series.dtype) or is_text(series.dtype)]
    ids, numbers = np.zeros(source.height, np.uint64), []
    for series in plain:
        if is_text(series.dtype):
            ids += hash_labels(series)
        else:
            numbers.append(as_numbers(series))

    def add_numbers(start: int) -> None:
        block = np.array([values[start : start + _CACHED_ROWS] for values in numbers], float)
        ids[start : start + _CACHED_ROWS] += hash_rows(block, np.empty((0, block.shape[1]), np.int32))

    Workers(threads).map(add_numbers, range(0, source.height if numbers else 0, _CACHED_ROWS))

    def tiebreak(rows: Ints) -> list[np.ndarray]:
        return [hash_in_order((hash_labels(series.gather(rows)) for series in plain), len(rows))]

    return folds.distinguish(ids, tiebreak)[0]
