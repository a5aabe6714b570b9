"""The shallow tree of greatest total reward among those that treat at most a share of the rows.

Two levels are searched exactly over the bins: each side of a first cut offers pairs of a weight treated and a reward,
and the best two that fit together win. Deeper trees start from that one, and from free trees under a price on treating.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block, Layout
from dmlframe.core.interrupts import checkpoint
from dmlframe.effects.policy_tree import Cut, Node, Search, plainest, search_of

Path = tuple[int, ...]  # the branches taken from the root
ROUNDING = 1e-12  # of a sum of weights, so that a budget of a fifth admits exactly a fifth
_HURDLE = 0.5  # of the usual one, since a tree that must treat a given share has less to gain from noise
_BINDING = 0.9  # a tree that spends less of the budget than this was not held back by it
_PRICES = 6  # steps of the bisection


def grow_within(
    layout: Layout,
    block: Block,
    rewards: Floats,
    weights: Floats,
    depth: int,
    min_share: float,
    budget: float,
    prune: bool = True,
) -> Node:
    """As `policy_tree.grow`, but the arms other than the first get at most `budget` of the weight."""
    if not budget:
        return Node()
    rows, allowed = np.arange(len(weights)), budget * weights.sum() * (1 + ROUNDING)
    search = search_of(layout, block, rewards, weights, min(min_share, budget / 2), prune)
    free = search.branch(rows, depth)
    if _spent(search, free, rows) <= allowed:
        return free
    fine = _with_tails(search, allowed)
    candidates = [_best(fine, rows, levels, allowed) for levels in (1, 2)[:depth]]
    if depth > 2:
        starts = [candidates[-1], *_priced(search, free, depth, allowed)]
        candidates += [_regrown(fine, start, depth, allowed) for start in starts]
    best = Node()
    for candidate in candidates:
        if _spent(search, candidate, rows) <= allowed:
            candidate = _polished(search, candidate, allowed)
            # The free tree has shown that so many levels are more than noise, and a budget needs at least one.
            earned = candidate.depth <= max(free.depth, best.depth, 1)
            if search.beats(candidate, best, rows, 0.0 if earned else _HURDLE * search.hurdle):
                best = candidate
    return best


def placed(
    tree: Node, layout: Layout, block: Block, rewards: Floats, weights: Floats, training: Ints, budget: float
) -> Node:
    """A tree of the `training` rows, with one threshold moved so that it treats the same share of all the rows.

    A few rows place a budget loosely. A held-out value would swing with the share that the tree really treats, and no
    standard error counts that. The other rows lend only their columns, never their rewards.
    """
    every, treated = np.arange(len(weights)), tree.arms(block) > 0
    share = np.average(treated[training], weights=weights[training])
    if max(share, np.average(treated, weights=weights)) <= _BINDING * budget:
        return tree
    seen = np.zeros_like(rewards)
    seen[:, training] = rewards[:, training]
    search, allowed = search_of(layout, block, seen, weights, 1e-9), share * weights.sum() * (1 + ROUNDING)
    gap, best = allowed - _spent(search, tree, every), None
    for path, node, rows in _nodes(search, tree, every):
        if node.cut is not None and node.cut.levels is None:
            moved = _moved(search, node, node.cut.column, rows, gap + _spent(search, node, rows), spend_all=True)
            candidate = _grafted(tree, path, moved)
            closer = abs(allowed - _spent(search, candidate, every)) < abs(gap) / 2
            if closer and (best is None or search.beats(candidate, best, every, 0.0)):
                best = candidate
    return best or tree


def _spent(search: Search, tree: Node, rows: Ints) -> float:
    return float(search.totals[-1, rows] @ (tree.arms(search.block.take(rows)) > 0))


def _with_tails(search: Search, allowed: float) -> Search:
    """The search with two more cuts in each number, which spend the whole budget on its lowest or its highest rows."""
    bins, cuts = search.bins.copy(), list(search.cuts)
    for column, values in enumerate(search.block.numbers):
        distinct, places = np.unique(values, return_inverse=True)
        if len(distinct) - 1 > len(cuts[column]):
            below = np.bincount(places, search.totals[-1]).cumsum()
            ends = below.searchsorted(allowed, "right") - 1, below.searchsorted(below[-1] - allowed)
            added = [plainest(*distinct[end : end + 2]) for end in ends if 0 <= end < len(distinct) - 1]
            edges = np.unique([*added, *(cut.threshold for cut in cuts[column])])
            bins[column], cuts[column] = edges.searchsorted(values), [Cut(column, float(edge)) for edge in edges]
    return replace(search, bins=bins, cuts=tuple(cuts))


def _best(search: Search, rows: Ints, depth: int, allowed: float) -> Node:
    """The best tree of one or two levels on some rows that treats no more than `allowed`."""
    bins, totals, size = search.bins[:, rows], search.totals[:, rows], int(search.bins.max()) + 1
    below = np.array([[np.bincount(column, values, size) for column in bins] for values in totals]).cumsum(axis=2)
    spends, rewards = _offers(search, below)
    choice = int(np.where(spends <= allowed, rewards, -np.inf).argmax())
    tree, reward = _offered(search, below, choice), rewards[choice]
    for column, first in enumerate(bins if depth > 1 else ()):
        checkpoint()
        cells = [[np.bincount(first * size + second, values, size**2) for second in bins] for values in totals]
        corners = np.reshape(cells, (len(totals), -1, size, size)).cumsum(axis=2).cumsum(axis=3).swapaxes(1, 2)
        sides = corners, corners[:, -1:] - corners
        (left_spends, left_rewards), (right_spends, right_rewards) = (_offers(search, side) for side in sides)
        for edge, cut in enumerate(search.cuts[column]):
            offers = left_spends[edge], left_rewards[edge], right_spends[edge], right_rewards[edge]
            total, *choices = _best_pair(*offers, allowed)
            if total - search.slack > reward:
                pairs = zip(sides, choices, strict=True)
                tree = Node(0, cut, tuple(_offered(search, side[:, edge], own) for side, own in pairs))
                reward = total
    return tree


def _offers(search: Search, below: Floats) -> tuple[Floats, Floats]:
    """The weight treated and the reward of each way to serve some rows with at most one cut, along the last axis.

    `below` is (totals, ..., columns, edges). The ways are to treat none, to treat all, and then for each cut to treat
    its left, its right, or both with different arms. One that leaves too small a leaf has a reward of -inf.
    """
    whole, shape = below[..., 0, -1:], (*below.shape[:-2], -1)
    left, right = below.reshape(shape), (below[..., -1:] - below).reshape(shape)
    all_treated, left_treated, right_treated = (sums[1:-1].max(axis=0) for sums in (whole, left, right))
    uncut = np.where(whole[-1] >= search.least, 0, -np.inf)
    cut = np.where(np.minimum(left[-1], right[-1]) >= search.least, -search.slack, -np.inf)
    spends = [np.zeros_like(whole[-1]), whole[-1], left[-1], right[-1]]
    rewards = [whole[0] + uncut, all_treated + uncut, left_treated + right[0] + cut, left[0] + right_treated + cut]
    if len(below) > 3:
        spends.append(left[-1] + right[-1])
        rewards.append(left_treated + right_treated + cut)
    return np.concatenate(spends, axis=-1), np.concatenate(rewards, axis=-1)


def _offered(search: Search, below: Floats, choice: int) -> Node:
    """The tree behind one of `_offers`."""

    def leaf(sums: Floats, treated: bool) -> Node:
        return Node(1 + int(sums[1:-1].argmax()) if treated else 0)

    if choice < 2:
        return leaf(below[:, 0, -1], choice == 1)
    way, column, edge = map(int, np.unravel_index(choice - 2, (3, *below.shape[1:])))
    left = below[:, column, edge]
    return Node(0, search.cuts[column][edge], (leaf(left, way != 1), leaf(below[:, column, -1] - left, way != 0)))


def _best_pair(
    spends: Floats, rewards: Floats, other_spends: Floats, other_rewards: Floats, allowed: float
) -> tuple[float, int, int]:
    """The greatest reward of one offer from each side within the budget, and the two offers."""
    # Only an offer that fits, and does better than the first, of treating none, can take that one's place.
    mine, others = (
        np.append(0, np.flatnonzero((spend <= allowed) & (reward > reward[0])))
        for spend, reward in ((spends, rewards), (other_spends, other_rewards))
    )
    others = others[other_spends[others].argsort(kind="stable")]
    affordable = other_spends[others].searchsorted(allowed - spends[mine], "right")
    totals = rewards[mine] + np.maximum.accumulate(other_rewards[others])[affordable - 1]
    best = totals.argmax()
    return float(totals[best]), int(mine[best]), int(others[other_rewards[others[: affordable[best]]].argmax()])


def _priced(search: Search, free: Node, depth: int, allowed: float) -> list[Node]:
    """The free trees just over and just within the budget, as the price of treating a row rises."""
    rows, weights = np.arange(search.totals.shape[1]), search.totals[-1]
    gains = search.totals[1:-1].max(axis=0) - search.totals[0]
    # At this price, no tree that passes the budget gains anything.
    low, high = 0.0, max(float((search.totals[free.arms(search.block), rows] - search.totals[0]).sum()), 0) / allowed
    high, over, within = min(high, float((gains / weights).max())), free, Node()
    for _ in range(_PRICES):
        price, totals = (low + high) / 2, search.totals.copy()
        totals[1:-1] -= price * weights
        tree = replace(search, totals=totals).branch(rows, depth)
        if _spent(search, tree, rows) > allowed:
            low, over = price, tree
        else:
            high, within = price, tree
    return [over, within]


def _regrown(search: Search, tree: Node, depth: int, allowed: float) -> Node:
    """Replace one branch at a time with the best that the rest of the budget buys. A tree over it must first fit."""
    every = np.arange(search.totals.shape[1])
    for _ in range(depth - 1):
        left_over, best = allowed - _spent(search, tree, every), None
        for path, node, rows in _nodes(search, tree, every):
            if not path or len(path) == depth or (own := left_over + _spent(search, node, rows)) < 0:
                continue
            for levels in (1, 2)[: depth - len(path)]:
                branch = _best(search, rows, levels, own)
                needed = left_over < 0 and levels == 1
                if needed or search.beats(branch, node, rows, search.hurdle * (branch.depth > node.depth)):
                    candidate = _grafted(tree, path, branch)
                    best = candidate if best is None or search.beats(candidate, best, every, 0.0) else best
        if best is None:
            break
        tree = best
    return tree


def _nodes(search: Search, tree: Node, rows: Ints, path: Path = ()) -> Iterator[tuple[Path, Node, Ints]]:
    yield path, tree, rows
    if tree.cut is not None:
        left = tree.cut.goes_left(search.block)[rows]
        for place, side in enumerate((rows[left], rows[~left])):
            yield from _nodes(search, tree.branches[place], side, (*path, place))


def _grafted(tree: Node, path: Path, branch: Node) -> Node:
    """The tree with another branch at the end of a path. Two leaves of one arm become one."""
    if not path:
        return branch
    left, right = (_grafted(own, path[1:], branch) if i == path[0] else own for i, own in enumerate(tree.branches))
    alike = left.cut is None and right.cut is None and left.arm == right.arm
    return left if alike else replace(tree, branches=(left, right))


def _polished(search: Search, tree: Node, allowed: float) -> Node:
    """Move each threshold off the bins to its best value, since a bin is too coarse to spend a budget with."""
    every = np.arange(search.totals.shape[1])
    for place in reversed(range(len(list(_nodes(search, tree, every))))):
        path, node, rows = list(_nodes(search, tree, every))[place]
        if node.cut is not None and node.cut.levels is None:
            own = allowed - _spent(search, tree, every) + _spent(search, node, rows)
            moved = _moved(search, node, node.cut.column, rows, own)
            tree = _grafted(tree, path, moved) if search.beats(moved, node, rows, 0.0) else tree
    return tree


def _moved(search: Search, node: Node, column: int, rows: Ints, allowed: float, spend_all: bool = False) -> Node:
    """A node with the threshold that gains, or else spends, the most within the budget, keeping its leaves large."""
    rows = rows[search.block.numbers[column, rows].argsort(kind="stable")]
    part, weights = search.block.take(rows), search.totals[-1, rows]
    values, sums = part.numbers[column], []
    for on_left, branch in zip((True, False), node.branches, strict=True):
        arms = branch.arms(part)
        leaves = [weights * members for *_, members in branch.leaves(part)]
        running = np.cumsum([search.totals[arms, rows], weights * (arms > 0), *leaves], axis=1)
        sums.append(running[:, :-1] if on_left else running[:, -1:] - running[:, :-1])
    reward, spend = sums[0][:2] + sums[1][:2]
    smallest = np.concatenate([sums[0][2:], sums[1][2:]]).min(axis=0)
    possible = np.flatnonzero((values[:-1] < values[1:]) & (spend <= allowed) & (smallest >= search.least))
    if not len(possible):
        return node
    last = possible[(spend if spend_all else reward)[possible].argmax()]
    return replace(node, cut=Cut(column, plainest(values[last], values[last + 1])))
