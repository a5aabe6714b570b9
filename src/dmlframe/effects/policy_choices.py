"""One fit's policy and its value: a tree, a CATE's ranking, or the caller's own rule.

A learned rule is valued on each fold under the rule of the folds before it. Were every fold to train the others' rules
too, a chance pattern would count twice, and the interval would be too narrow just where no rule gains anything.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.batches import Block
from dmlframe.core.errors import DMLError
from dmlframe.effects import policy_budget, policy_inputs, policy_tree
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.policy_ranking import RankingRule, cutoff_of, lots_of
from dmlframe.effects.policy_text import describe
from dmlframe.effects.questions import workers_within
from dmlframe.effects.scored import Scored
from dmlframe.inference.summary import over_repeats
from dmlframe.results.values import Estimate
from dmlframe.sources.memory import MemorySource

_ALIKE = "Rows that agree in every column of on= are treated alike, and "
_FINER = " Add a column with more values."


@dataclass(frozen=True, eq=False)
class Problem:
    """What each arm would bring each row of one group, method and outcome."""

    row: Estimate
    arms: tuple[str, ...]
    several: bool  # whether the treatment has more than two arms, though this group may not
    repeats: Sequence[Scored]
    rewards: Floats  # (repeats, arms, rows), net of cost and of no treatment
    budget: float | None

    @property
    def weights(self) -> Floats:
        return self.repeats[0].batch.weights

    def share(self, rows: Mask) -> float:
        return float(np.average(rows, weights=self.weights))

    def leaf(self, words: str, arm: int, rows: Mask) -> dict[str, Any]:
        actions = self.arms if self.several else ("do not treat", "treat")
        return {"n_obs": int(rows.sum()), "share": self.share(rows), "rule": words, "action": actions[arm]}

    def values(self, chosen: Sequence[Ints], final: Ints, warning: str | None = None) -> list[Estimate]:
        """The mean reward of the chosen arms, less that of one arm for all. An arm of -1 leaves a row out.

        Under a budget the share is that of the `final` rule, since a fold may pass it by chance.
        """
        findings = []
        names = ["none", *(f"all {arm}" if self.several else "all" for arm in self.arms[1:])]
        for baseline, name in enumerate(names):
            gains, shares = [], []
            for scored, rewards, arms in zip(self.repeats, self.rewards, chosen, strict=True):
                rows = np.flatnonzero(arms >= 0)
                part, gain = scored.take(rows), rewards[arms[rows], rows] - rewards[baseline, rows]
                solution = replace(part, terms=part.terms._replace(outcome=gain)).solve()
                gains.append((float(solution.estimate[0]), float(solution.std_error[0])))
                shares.append(np.average(arms[rows] > 0, weights=part.batch.weights))
            estimate, std_error = over_repeats(*zip(*gains, strict=True))
            note = warning or ("The rule does just the same." if estimate == std_error == 0 else None)
            share = float(np.median(shares)) if self.budget is None else self.share(final > 0)
            labels = {"versus": name, "share_treated": share}
            findings.append(self.row.finding(labels, len(rows), note, estimate, std_error, solution.dofs[0]))
        return findings


@dataclass(frozen=True, eq=False)
class Choice:
    """The policy of one group, method and outcome."""

    arms: tuple[str, ...]
    values: Sequence[Estimate]
    leaves: Sequence[dict[str, Any]]
    warning: str | None = None
    modifiers: Modifiers | None = None  # of a tree
    tree: policy_tree.Node | None = None
    ranking: RankingRule | None = None


def given(problem: Problem, rule: pl.Series) -> Choice:
    """The value of the caller's own rule."""
    chosen = policy_inputs.arms_given(rule.gather(problem.repeats[0].batch.positions), problem.arms)
    if missing := int((chosen < 0).sum()):
        raise DMLError(f"rule= is null for {missing:,} of the fitted rows. Say what they get, with fill_null.")
    leaves = [problem.leaf("as given", arm, chosen == arm) for arm in np.unique(chosen)]
    return Choice(problem.arms, problem.values([chosen] * len(problem.repeats), chosen), leaves)


def learned(
    problem: Problem, modifiers: Modifiers, source: MemorySource, depth: int, min_share: float, threads: int
) -> Choice:
    """A tree grown on all the rows, and valued on each fold by a tree of the folds before it."""
    block, weights, budget, mean = modifiers.block, problem.weights, problem.budget, problem.rewards.mean(axis=0)
    held_out, orders = np.full((len(problem.repeats), len(weights)), -1), dict[int, Ints]()
    workers = workers_within(threads, len(weights))

    def grow(block: Block, rewards: Floats, weights: Floats, budget: float | None) -> policy_tree.Node:
        task = modifiers.layout, block, rewards, weights, depth, min_share
        return policy_tree.grow(*task) if budget is None else policy_budget.grow_within(*task, budget)

    def hold_out(out: Ints, rewards: Floats, training: Ints, test: Ints) -> None:
        tree = grow(block.take(training), rewards.take(training, axis=1), weights[training], budget)
        if budget is not None:
            tree = policy_budget.placed(tree, block, rewards, weights, orders, training, budget)
        out[test] = tree.arms(block.take(test))

    def hold_out_all() -> None:
        for out, scored, rewards in zip(held_out, problem.repeats, problem.rewards, strict=True):
            steps = [partial(hold_out, out, rewards, *rows) for _, *rows in scored.forward_steps()]
            workers.map(lambda step: step(), steps[::-1])  # the longest first

    jobs: list[Callable[[], Any]] = [partial(grow, block, mean, weights, budget), hold_out_all]
    tree, warning = workers.map(lambda job: job(), jobs)[0], None
    final = tree.arms(block)
    if budget and not final.any() and grow(block, mean, weights, None).arms(block).any():
        warning = f"{_ALIKE}no set of them that gains fits the budget, so the rule treats nobody.{_FINER}"
    leaves = [problem.leaf(describe(path, modifiers, source), arm, rows) for path, arm, rows in tree.leaves(block)]
    return Choice(problem.arms, problem.values(list(held_out), final, warning), leaves, warning, modifiers, tree)


def ranked(problem: Problem, rule: RankingRule, values: Floats, forward: Floats) -> Choice:
    """Give a ranking its cutoff. `values` are its inputs, and `forward` its (repeats, arms, rows) held-out effects."""
    lots, weights, budget = rule.lots(values), problem.weights, problem.budget
    gains = rule.gains(rule.predicted(values), values)
    cutoff, warning = cutoff_of(gains, lots, weights, budget), None
    final, ties = cutoff.arms(gains, lots), cutoff.ties(gains.max(axis=0))
    spent = problem.share(final > 0)
    if budget and cutoff.gain and budget - spent > max(0.1 * budget, 3 * weights.max() / weights.sum()):
        warning = f"{_ALIKE}no more of them fit the budget, so the rule treats only {spent:.1%}.{_FINER}"
    words = f"predicted gain > {cutoff.gain:.4g}" + (", or equal and drawn by lot" if final[ties].any() else "")
    words += ", and highest for this arm" if len(problem.arms) > 2 else ""
    others = "the others" if final.any() else "everyone"
    leaves = [problem.leaf(words if arm else others, arm, final == arm) for arm in np.unique(final)[::-1]]
    held_out = [
        _by_fold(scored, rule.gains(effects, values), spent if cutoff.gain else budget)
        for scored, effects in zip(problem.repeats, forward, strict=True)
    ]
    findings = problem.values(held_out, final, warning)
    return Choice(problem.arms, findings, leaves, warning, ranking=replace(rule, cutoff=cutoff))


def _by_fold(scored: Scored, gains: Floats, share: float | None) -> Ints:
    """The arms of each fold's top share. Every row has its own lot, so a large tie that only just fits is not lost."""
    arms, lots, weights = np.full(scored.batch.size, -1), lots_of(scored.batch.ids), scored.batch.weights
    for fold in np.unique(scored.block[~np.isnan(gains).any(axis=0)]):
        rows = np.flatnonzero(scored.block == fold)
        arms[rows] = cutoff_of(gains[:, rows], lots[rows], weights[rows], share).arms(gains[:, rows], lots[rows])
    return arms
