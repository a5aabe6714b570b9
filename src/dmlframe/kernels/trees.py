"""Regression trees on binned columns: growing and pruning.

Trees lie one after another in `nodes`, an int32 row of (column, cut, child) for each node, and in `values`, its mean.
`child` counts from the tree's root, and is 0 in a leaf; the right child follows the left. A number goes right when
its bin exceeds `cut`. For a category, `sets[cut]` is a length, and that many ascending levels follow: they go right.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import uint64

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.kernels.jit import inlined, kernel, step
from dmlframe.kernels.tree_rows import STRIDE, copy_bins, draw, mix, partition, sample, summarise
from dmlframe.kernels.tree_splits import (
    Binned,
    Indices,
    Pairs,
    Scan,
    place_cut,
    scan_category,
    scan_numbers,
    store_levels,
    varies,
)
from dmlframe.kernels.tree_vectors import LANES, NO_SPLIT, WORD, signed

COLUMN, CUT, CHILD = 0, 1, 2

# Falls in error that differ by less than this share of the node's error are tied, and the first one wins.
_TIE = 1e-10


class Space(NamedTuple):
    """Working memory for one thread."""

    members: Indices  # two lists of rows, with each node's together; a split moves them from one to the other
    records: Pairs  # the target and the weight of each of `members`
    pairs: Pairs  # the current node's weighted targets and weights
    nearby: Binned  # a copy of one subtree's bins, small enough to stay in the processor's cache
    drawn: Codes
    totals: Pairs
    counts: Codes
    listed: Codes  # two rows of levels: of the best category so far, and of the one being tried
    scan: Scan
    keys: Ints
    columns: Ints
    pending: Ints
    errors: Floats
    places: Codes

    @classmethod
    def of(cls, rows: int, columns: int, bins: int, nodes: int, nearby: int) -> Space:
        slots = bins + WORD
        return cls(
            members=np.empty((2, rows), np.uint32),
            records=np.empty((2, rows), np.complex128),
            pairs=np.empty(rows, np.complex128),
            nearby=np.empty((columns, nearby), np.uint16),
            drawn=np.zeros(rows, np.int32),
            totals=np.zeros(slots, np.complex128),
            counts=np.zeros(slots, np.int32),
            listed=np.zeros((2, slots), np.int32),
            scan=Scan.of(bins),
            keys=np.empty(slots, np.int64),
            columns=np.empty(columns, np.int64),
            pending=np.empty((nodes // 2 + 2, 3), np.int64),
            errors=np.empty(nodes),
            places=np.empty(nodes, np.int32),
        )


@step
def _prune(nodes: Codes, values: Floats, count: int, price: float, errors: Floats, places: Codes) -> int:
    """Keep the subtree of least error + `price` × leaves, closing the gaps; return its number of nodes."""
    for node in range(count - 1, -1, -1):
        child = nodes[node, CHILD]
        if child and errors[child] + errors[child + 1] + price < errors[node] * (1 - _TIE):
            errors[node] = errors[child] + errors[child + 1] + price
        else:
            nodes[node, CHILD] = 0
        places[node] = -1
    places[0], kept = 0, 0
    for node in range(count):
        if places[node] >= 0:
            places[node] = kept
            kept += 1
            left = nodes[node, CHILD]
            if left:
                places[left] = places[left + 1] = 0
    for node in range(count):
        place = places[node]
        if place >= 0:
            nodes[place, COLUMN], nodes[place, CUT] = nodes[node, COLUMN], nodes[node, CUT]
            nodes[place, CHILD] = places[nodes[node, CHILD]]
            values[place] = values[node]
    return kept


@inlined
def _choose(
    binned: Binned,
    sizes: Ints,
    centres: Floats,
    members: Indices,
    mean: float,
    weight: float,
    tolerance: float,
    min_leaf: int,
    features: int,
    state: uint64,
    space: Space,
) -> tuple[int, int]:
    """The best of some random columns, or -1, and its cut. A category's cut is -1, and its levels are left marked."""
    size, pairs, totals, counts, columns = len(members), space.pairs, space.totals, space.counts, space.columns
    scan, best, chosen, varied = space.scan, NO_SPLIT, signed(-1), False
    lanes, listed, spare, cut = signed(0), signed(0), 0, signed(-1)
    for tried in range(len(columns)):
        state += STRIDE
        pick = tried + signed(draw(state, len(columns) - tried))
        column = columns[pick]
        columns[pick], columns[tried] = columns[tried], column
        if column < len(centres):
            if varies(binned[column], members):
                scan.columns[lanes], varied = column, True
                lanes += 1
        else:
            score, found = scan_category(
                binned[column], members, pairs, size, mean, weight, min_leaf, space.listed[spare], space.keys, totals,
                counts, tolerance, best,
            )  # fmt: skip
            if score >= 0 and (chosen < 0 or score > best + tolerance):
                best, chosen, listed, spare = score, column, found, 1 - spare
        enough = tried + 1 >= min(features, len(columns))
        if lanes == LANES or (lanes and enough):
            score, column, below = scan_numbers(
                binned, sizes, lanes, members, pairs, mean, weight, min_leaf, tolerance, scan
            )
            lanes = 0
            if score >= 0 and (chosen < 0 or score > best + tolerance):
                best, chosen, cut = score, column, below
        # scikit-learn's rule: a constant column counts as tried, but the search goes on until one has varied.
        if enough and (chosen >= 0 or varied):
            break
    if chosen < len(centres):
        return chosen, cut
    for i in range(listed):
        counts[space.listed[1 - spare, i]] = 1
    return chosen, -1


@step
def _grow_tree(
    binned: Binned,
    sizes: Ints,
    centres: Floats,
    rows: Indices,
    target: Floats,
    weights: Floats,
    state: uint64,
    min_leaf: int,
    max_depth: int,
    features: int,
    bootstrap: bool,
    prune: float,
    space: Space,
    nodes: Codes,
    values: Floats,
    sets: Binned,
    used: int,
) -> tuple[int, int]:
    """Grow one tree, depth first; return its number of nodes, or 0 if `sets` is full, and the length of `sets`."""
    pending, errors = space.pending, space.errors
    for i in range(len(space.columns)):
        space.columns[i] = i
    node, start, depth, waiting, count, price = signed(0), 0, 0, 0, signed(1), 0.0
    copied_until = 0
    stop = sample(rows, target, weights, bootstrap, mix(state), space.drawn, space.members[0], space.records[0])
    while True:
        side = depth & 1
        members, records = space.members[side][start:stop], space.records[side][start:stop]
        origin, mean, weight, error = summarise(records, space.pairs)
        values[node], errors[node] = origin + mean, error
        if node == 0:
            price = prune * error
        column, cut, source = -1, -1, binned
        if len(members) >= 2 * min_leaf and depth < max_depth and error > price:
            if start >= copied_until and len(members) <= space.nearby.shape[1]:
                copy_bins(binned, members, space.nearby)
                copied_until = stop
            source = space.nearby if start < copied_until else binned
            key = mix(state + uint64(node + 1))
            column, cut = _choose(
                source, sizes, centres, members, mean, weight, _TIE * error, min_leaf, features, key, space
            )
        if column < 0:
            nodes[node, COLUMN] = nodes[node, CUT] = nodes[node, CHILD] = 0
            if waiting == 0:
                break
            waiting -= 1
            node, start, stop, depth = pending[waiting, 0], stop, pending[waiting, 1], pending[waiting, 2]
            continue
        new_members, new_records = space.members[1 - side][start:stop], space.records[1 - side][start:stop]
        left = partition(members, records, source[column], cut, space.counts, new_members, new_records)
        if cut >= 0:
            cut = place_cut(cut, source[column], new_members[left:], centres[column])
        else:
            cut, used = used, store_levels(space.counts, sizes[column], sets, used)
            if used + len(space.counts) > len(sets):
                return 0, used
        nodes[node, COLUMN], nodes[node, CUT], nodes[node, CHILD] = column, cut, count
        depth += 1
        pending[waiting, 0], pending[waiting, 1], pending[waiting, 2] = count + 1, stop, depth
        node, stop, waiting, count = count, start + left, waiting + 1, count + 2
    if prune > 0:
        count = _prune(nodes, values, count, price, errors, space.places)
    return count, used


@kernel
def grow_trees(
    binned: Binned,
    sizes: Ints,
    centres: Floats,
    rows: Indices,
    target: Floats,
    weights: Floats,
    seed: uint64,
    trees: Ints,
    min_leaf: int,
    max_depth: int,
    features: int,
    bootstrap: bool,
    prune: float,
    space: Space,
    roots: Ints,
    nodes: Codes,
    values: Floats,
    sets: Binned,
    used: int,
) -> tuple[int, int]:
    """Grow `trees` from node `roots[0]` on, while there is room; return how many are done and the length of `sets`.

    `target` and `weights`, which are positive, have an entry for each of `rows`.
    """
    for done in range(len(trees)):
        root = roots[done]
        if root + len(space.errors) > len(values):
            return done, used
        state = mix(mix(seed) + STRIDE * uint64(trees[done] + 1))
        count, end = _grow_tree(
            binned, sizes, centres, rows, target, weights, state, min_leaf, max_depth, features, bootstrap, prune,
            space, nodes[root:], values[root:], sets, used,
        )  # fmt: skip
        if count == 0:
            return done, used
        roots[done + 1], used = root + count, end
    return len(trees), used
