"""Which rows train and which are held out. It depends on the data and the seed, never on the order of the rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask
from dmlframe.core.batches import Batch
from dmlframe.kernels.hashing import find_sorted, running_count, scramble

Places = tuple[Codes, Codes]  # each row's block, and a rank whose remainder is its inner fold
_SHORTEST_RUN, _MOST_RUNS = 15, 4  # periods; and runs of them in one fold
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly between whole numbers, however many are taken


@functools.lru_cache(maxsize=4096)
def salt(seed: int, *purpose: int) -> int:
    """An independent seed for each purpose."""
    state = np.array([seed % 2**64], np.uint64)
    for part in (len(purpose), *purpose):
        state = scramble(state, part)
    return int(state[0]) >> 1


@dataclass(frozen=True, eq=False)
class Split:
    """A division of the rows into blocks."""

    blocks: int
    place: Callable[[Batch], Places]
    token: object = field(default_factory=object)

    @staticmethod
    def of_rows(blocks: int, block: Codes, rank: Codes) -> Split:
        """From the places of every row of a resident sample."""
        return Split(blocks, lambda batch: (block[batch.span], rank[batch.span]))

    @functools.cached_property
    def merged(self) -> Split:
        """One block, with the same inner folds."""
        token, place = self.token, self.place
        return Split(1, lambda batch: (np.zeros(batch.size, np.int32), batch.once(token, place)[1]))

    def block(self, batch: Batch) -> Codes:
        return batch.once(self.token, self.place)[0]

    def inner(self, batch: Batch, count: int) -> Codes:
        return batch.once((self.token, count), lambda batch: batch.once(self.token, self.place)[1] % np.int32(count))


@dataclass(frozen=True, eq=False)
class Folds:
    """Model k trains on the blocks `training[k]` and predicts block k. A single model predicts every row."""

    split: Split
    training: Mask

    @staticmethod
    def crossed(split: Split) -> Folds:
        return Folds(split, ~np.eye(split.blocks, dtype=bool) if split.blocks > 1 else np.ones((1, 1), bool))

    @staticmethod
    def two_way(first: Split, second: Split) -> Folds:
        """A block for each pair of folds. Its training rows share neither cluster with it."""

        def place(batch: Batch) -> Places:
            block, rank = first.place(batch)
            return block * np.int32(second.blocks) + second.place(batch)[0], rank

        training = np.kron(Folds.crossed(first).training, Folds.crossed(second).training).astype(bool)
        return Folds(Split(first.blocks * second.blocks, place), training)

    @property
    def count(self) -> int:
        return len(self.training)

    @functools.cached_property
    def whole(self) -> Folds:
        """No splitting, on the same blocks, so that their sums are shared."""
        return replace(self, training=np.ones((1, self.split.blocks), bool))

    def held_out(self, batch: Batch) -> Codes:
        """The model that predicts each row."""
        return self.split.block(batch) if self.count > 1 else np.zeros(batch.size, np.int32)

    def following(self, batch: Batch, step: int) -> Codes:
        """For each row, the model that comes `step` after the one that predicts it."""
        return (self.held_out(batch) + np.int32(step)) % np.int32(self.count)

    def trains(self, batch: Batch, model: int) -> Mask:
        return self.training[model].take(self.split.block(batch))


def distinguish(ids: Hashes, tiebreak: Callable[[Ints], Sequence[np.ndarray]]) -> tuple[Hashes, Ints]:
    """Make equal ids distinct by counting their rows; otherwise a whole cell of discrete data lands in one fold.

    `tiebreak(rows)` gives the values that order rows of equal id. Also returns the rows that are equal in those too.
    """
    ordered = np.sort(ids)
    if not (ordered[1:] == ordered[:-1]).any():
        return ids, np.empty(0, np.int64)
    order = ids.argsort()
    same = np.concatenate([[False], ordered[1:] == ordered[:-1], [False]])
    rows = np.sort(order[same[1:] | same[:-1]])
    keys = [ids[rows], *tiebreak(rows)]
    order = _lexical_order(keys)
    rows, tied = rows[order], keys[0][order]
    steps = np.arange(len(rows))
    count = steps - np.maximum.accumulate(np.where(np.append(True, tied[1:] != tied[:-1]), steps, 0))
    distinct = ids.copy()
    distinct[rows] += count.astype(np.uint64)
    copies = np.logical_and.reduce([key[order][1:] == key[order][:-1] for key in keys])
    return distinct, rows[1:][copies]


def _lexical_order(keys: Sequence[np.ndarray]) -> Ints:
    names = [str(index) for index in range(len(keys))]
    frame = pl.DataFrame(dict(zip(names, keys, strict=True)))
    return frame.select(pl.arg_sort_by(names)).to_series().to_numpy().astype(np.int64)


def hash_order(hashes: Hashes) -> Ints:
    """`argsort`. For many hashes a plain sort is several times faster, with each row's number in the low bits."""
    if len(hashes) < 5000:
        return hashes.argsort()
    low = np.uint64(2 ** len(hashes).bit_length() - 1)
    keys = hashes & ~low
    keys |= np.arange(len(hashes), dtype=np.uint64)
    keys.sort()
    tied = np.concatenate([[False], keys[1:] ^ keys[:-1] <= low, [False]])
    close = np.flatnonzero(tied[1:] | tied[:-1])  # the bits that were dropped decide between these
    keys &= low
    order = keys.view(np.int64)
    order[close] = order[close][hashes[order[close]].argsort()]
    return order


def shuffle(ids: Hashes, strata: Codes | None, seed: int) -> Ints:
    """A pseudo-random order that keeps each stratum together."""
    order = hash_order(scramble(ids, seed))
    if strata is None:
        return order
    small = strata.astype(np.min_scalar_type(strata.max(initial=0)))  # small integers sort by radix
    return order[small[order].argsort(kind="stable")]


def deal(order: Ints, count: int) -> Places:
    """Hand out folds in turn, which balances both their sizes and the strata."""
    turn = np.empty(len(order), np.int32)
    turn[order] = np.arange(len(order), dtype=np.int32)
    rank = turn // np.int32(count)
    return _spread(turn - rank * np.int32(count), rank)


def by_key(ids: Hashes, count: int, seed: int) -> Places:
    """Folds as a function of the key and the seed alone."""
    return of_hashes(scramble(ids, seed), count)


def of_hashes(hashes: Hashes, count: int) -> Places:
    block = ((hashes >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)
    return block.astype(np.int32), (hashes & np.uint64(2**31 - 1)).astype(np.int32)


def _spread(block: Codes, rank: Codes) -> Places:
    """The offset puts the first few rows of each block in different inner folds."""
    return block, rank + block * np.int32(3)


def split_rows(ids: Hashes, strata: Codes | None, given: Codes | None, count: int, seed: int) -> Split:
    """Deal out the rows of a resident sample, or only their inner folds if blocks are `given`."""
    order = shuffle(ids, strata, seed)
    places = deal(order, count) if given is None else _spread(given, running_count(order, given, count))
    return Split.of_rows(count, *places)


def split_keys(count: int, seed: int) -> Split:
    return Split(count, lambda batch: by_key(batch.ids, count, seed))


def split_clusters(way: int, ids: Hashes, strata: Codes | None, count: int, seed: int) -> Split:
    """Deal out whole clusters, to outer and to inner folds."""
    return _of_clusters(way, ids, count, *deal(shuffle(ids, strata, seed), count))


def split_periods(ids: Hashes, count: int, repeat: int) -> Split:
    """Cut the periods, which are the first clusters, into runs for the folds. Each repeat moves the cuts along.

    A fold gets several runs where there is room, so that a learner need not carry a trend far beyond what it saw.
    """
    runs = count * min(max(len(ids) // (count * _SHORTEST_RUN), 1), _MOST_RUNS)
    run, part = np.divmod(((np.arange(len(ids)) + 0.5) * (runs / len(ids)) + repeat * _GOLDEN % 1) % runs, 1)
    # The turns shift in each round, or four years would give each fold the same season of every year.
    block = (run + 2 * (run // count)) % count
    # Five or ten inner folds each take one piece of every run.
    tenth, finer = np.divmod((100 * part).astype(np.int32), np.int32(10))
    return _of_clusters(0, ids, count, block.astype(np.int32), tenth // 2 + 5 * (tenth % 2) + 10 * finer)


def _of_clusters(way: int, ids: Hashes, count: int, block: Codes, rank: Codes) -> Split:
    def place(batch: Batch) -> Places:
        present, row_place = batch.cluster_places(way)
        found = find_sorted(ids, present)
        return block[found][row_place], rank[found][row_place]

    return Split(count, place)


def cluster_strata(counts: Floats) -> Codes:
    """From (arms, clusters) row counts: a cluster's arm if it has only one, and a last stratum for the mixed."""
    return np.where((counts > 0).sum(axis=0) == 1, counts.argmax(axis=0), len(counts)).astype(np.int32)


def with_even_pieces(split: Split) -> Split:
    """The same split, except that the pieces of a frequent row go to the folds in turn."""

    def place(batch: Batch) -> Places:
        assert batch.copies is not None
        turn, own = np.divmod(batch.copies.astype(np.int32), np.int32(split.blocks))
        pieces, (block, rank) = batch.stands_for > 1, split.place(batch)
        return np.where(pieces, own, block), np.where(pieces, turn + np.int32(2) * own, rank)

    return Split(split.blocks, place)


def with_blocks(split: Split, column: int, count: int) -> Split:
    """The caller's own fold column, with the inner folds of `split`."""
    return Split(count, lambda batch: (batch.given_folds[column], split.place(batch)[1]))
