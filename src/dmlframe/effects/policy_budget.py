"""The shallow tree of greatest total reward among those that treat at most a share of the rows.

Two levels are searched exactly over the bins: each side of a first cut offers pairs of a weight treated and a reward,
and the best two that fit together win. Deeper trees start from that one, and from free trees under a price on treating.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.batches import Block, Layout
from dmlframe.effects.policy_tree import Cut, Node, Search, Stakes, binned_at, plainest, rewards_of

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
    allowed = budget * weights.sum() * (1 + ROUNDING)
    search = Search.binned(layout, Stakes.of(block, rewards, weights, min(min_share, budget / 2)), prune)
    free = search.branch(depth)
    if _spent(search, free) <= allowed:
        return free
    fine = _with_tails(search, allowed)
    candidates = _best(fine, depth, allowed)
    if depth > 2:
        starts = [candidates[-1], *_priced(search, free, depth, allowed)]
        candidates += [_regrown(fine, start, depth, allowed) for start in starts]
    best = Node()
    for candidate in candidates:
        if _spent(search, candidate) <= allowed:
            candidate = _polished(search, candidate, allowed)
            # The free tree has shown that so many levels are more than noise, and a budget needs at least one.
            earned = candidate.depth <= max(free.depth, best.depth, 1)
            if search.beats(candidate, best, 0.0 if earned else _HURDLE * search.hurdle):
                best = candidate
    return best


def placed(
    tree: Node, block: Block, rewards: Floats, weights: Floats, orders: dict[int, Ints], training: Ints, budget: float
) -> Node:
    """A tree of the `training` rows, with one threshold moved so that it treats the same share of all the rows.

    A few rows place a budget loosely. A held-out value would swing with the share that the tree really treats, and no
    standard error counts that. The other rows lend only their columns, never their rewards. `orders` keeps the
    columns' orders from one call to the next.
    """
    treated = tree.arms(block) > 0
    share = np.average(treated[training], weights=weights[training])
    if max(share, np.average(treated, weights=weights)) <= _BINDING * budget:
        return tree
    seen = np.zeros(len(weights))
    seen[training] = 1
    stakes = replace(Stakes.of(block, rewards * seen, weights, 1e-9), orders=orders)
    allowed = share * weights.sum() * (1 + ROUNDING)
    gap, best = allowed - _spent(stakes, tree), None
    for path, node, members in _nodes(stakes.block, tree):
        if node.cut is not None and node.cut.levels is None:
            moved = _moved(stakes, node, node.cut.column, members, gap + _spent(stakes, node, members), spend_all=True)
            candidate = _grafted(tree, path, moved)
            closer = abs(allowed - _spent(stakes, candidate)) < abs(gap) / 2
            if closer and (best is None or stakes.beats(candidate, best)):
                best = candidate
    return best or tree


def _spent(stakes: Stakes, tree: Node, members: Mask | bool = True) -> float:
    return float(stakes.totals[-1] @ ((tree.arms(stakes.block) > 0) & members))


def _with_tails(search: Search, allowed: float) -> Search:
    """The search with two more cuts in each number, which spend the whole budget on its lowest or its highest rows."""
    bins, cuts = search.bins.copy(), list(search.cuts)
    for column, values in enumerate(search.block.numbers):
        order = search.order(column)
        ordered, below = values.take(order), search.totals[-1].take(order).cumsum()
        lasts = np.flatnonzero(ordered[:-1] < ordered[1:])  # of each value but the highest
        if len(lasts) > len(cuts[column]):
            whole, below = below[-1], below[lasts]
            ends = below.searchsorted(allowed, "right") - 1, below.searchsorted(whole - allowed)
            added = [plainest(*ordered[lasts[end] : lasts[end] + 2]) for end in ends if 0 <= end < len(lasts)]
            edges = sorted({*added, *(cut.threshold for cut in cuts[column])})
            bins[column], cuts[column] = binned_at(column, values, edges)
    return replace(search, bins=bins, cuts=tuple(cuts))


def _best(search: Search, depth: int, allowed: float) -> list[Node]:
    """The best tree of one level that treats no more than `allowed`, and if `depth` allows it the best of two."""
    below = search.below()
    spends, rewards = _offers(search, below)
    choice = int(np.where(spends <= allowed, rewards, -np.inf).argmax())
    tree = stump = _offered(search, below, choice)
    reward, columns = rewards[choice], range(len(search.cuts))
    for column in columns if depth > 1 else ():
        corners = np.stack([search.corner(below, column, other) for other in columns], axis=2)
        sides = corners, corners[:, -1:] - corners
        (left_spends, left_rewards), (right_spends, right_rewards) = (_offers(search, side) for side in sides)
        for edge, cut in enumerate(search.cuts[column]):
            offers = left_spends[edge], left_rewards[edge], right_spends[edge], right_rewards[edge]
            total, *choices = _best_pair(*offers, allowed)
            if total - search.slack > reward:
                chosen = zip(sides, choices, strict=True)
                tree = Node(0, cut, tuple(_offered(search, side[:, edge], own) for side, own in chosen))
                reward = total
    return [stump, tree][:depth]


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
        tree = replace(search, totals=totals).branch(depth)
        if _spent(search, tree) > allowed:
            low, over = price, tree
        else:
            high, within = price, tree
    return [over, within]


def _regrown(search: Search, tree: Node, depth: int, allowed: float) -> Node:
    """Replace one branch at a time with the best that the rest of the budget buys. A tree over it must first fit."""
    for _ in range(depth - 1):
        left_over, best = allowed - _spent(search, tree), None
        for path, node, members in _nodes(search.block, tree):
            if not path or len(path) == depth or (own := left_over + _spent(search, node, members)) < 0:
                continue
            part = search.among(members)
            for levels, branch in enumerate(_best(part, depth - len(path), own), 1):
                needed = left_over < 0 and levels == 1
                if needed or part.beats(branch, node, search.hurdle * (branch.depth > node.depth)):
                    candidate = _grafted(tree, path, branch)
                    best = candidate if best is None or search.beats(candidate, best) else best
        if best is None:
            break
        tree = best
    return tree


def _nodes(block: Block, tree: Node) -> Iterator[tuple[Path, Node, Mask]]:
    """Each node, before its branches, with the rows that reach it."""
    yield (), tree, np.ones(block.numbers.shape[1], bool)
    if tree.cut is not None:
        left = tree.cut.goes_left(block)
        for place, side in enumerate((left, ~left)):
            for path, node, members in _nodes(block, tree.branches[place]):
                yield (place, *path), node, members & side


def _grafted(tree: Node, path: Path, branch: Node) -> Node:
    """The tree with another branch at the end of a path. Two leaves of one arm become one."""
    if not path:
        return branch
    left, right = (_grafted(own, path[1:], branch) if i == path[0] else own for i, own in enumerate(tree.branches))
    alike = left.cut is None and right.cut is None and left.arm == right.arm
    return left if alike else replace(tree, branches=(left, right))


def _polished(stakes: Stakes, tree: Node, allowed: float) -> Node:
    """Move each threshold off the bins to its best value, since a bin is too coarse to spend a budget with."""
    # Branches come before their node, so no move changes the rows of a node that is still to come.
    for path, _, members in reversed(list(_nodes(stakes.block, tree))):
        node = reduce(lambda parent, place: parent.branches[place], path, tree)
        if node.cut is not None and node.cut.levels is None:
            own = allowed - _spent(stakes, tree) + _spent(stakes, node, members)
            candidate = _grafted(tree, path, _moved(stakes, node, node.cut.column, members, own))
            tree = candidate if stakes.beats(candidate, tree) else tree
    return tree


def _moved(stakes: Stakes, node: Node, column: int, members: Mask, allowed: float, spend_all: bool = False) -> Node:
    """A node with the threshold that gains, or else spends, the most within the budget, keeping its leaves large."""
    block, rows = stakes.block, stakes.order(column)
    rows = rows.compress(members.take(rows))
    values, weights = block.numbers[column].take(rows), stakes.totals[-1].take(rows)
    possible, (reward, spend) = values[:-1] < values[1:], np.zeros((2, len(rows) - 1))

    def on_side(left: bool, amounts: Floats) -> Floats:
        """For a threshold after each row but the last, the sum of what falls on one side."""
        running = amounts.cumsum()
        return running[:-1] if left else np.subtract(running[-1], running, out=running)[:-1]

    for left, branch in zip((True, False), node.branches, strict=True):
        arms = branch.arms(block).take(rows)
        spend += on_side(left, weights * (arms > 0))
        if not spend_all:
            reward += on_side(left, rewards_of(stakes.totals, arms, rows))
        for *_, leaf in branch.leaves(block):
            possible &= on_side(left, weights * leaf.take(rows)) >= stakes.least
    places = np.flatnonzero(possible & (spend <= allowed))
    if not len(places):
        return node
    last = places[(spend if spend_all else reward)[places].argmax()]
    return replace(node, cut=Cut(column, plainest(values[last], values[last + 1])))
