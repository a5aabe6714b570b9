"""Whom to treat, and what that is worth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.errors import DMLError, check_free, check_number, listed
from dmlframe.design.roles import Columns, Name
from dmlframe.effects import policy_inputs, policy_tree
from dmlframe.effects.columns import further_columns
from dmlframe.effects.meta_learners import check_split
from dmlframe.effects.modifiers import Modifiers, check_like_fit, column_stems, encoder, matched
from dmlframe.effects.policy_text import describe
from dmlframe.effects.questions import answer, answer_each, applicable, check_not_wild, findings_of, in_memory, level_of
from dmlframe.effects.scored import Scored
from dmlframe.inference.summary import over_repeats
from dmlframe.results.tidy import table
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.sources import open_memory
from dmlframe.sources.memory import MemorySource

Frame = TypeVar("Frame")
Other = TypeVar("Other")
_RULES = {"n_obs": pl.Int64, "note": pl.String, "share": pl.Float64, "rule": pl.String, "action": pl.String}


@dataclass(frozen=True, eq=False)
class _Problem:
    """What each arm would bring each row of one group, method and outcome."""

    row: Estimate
    arms: tuple[str, ...]
    several: bool  # whether the treatment has more than two arms, though this group may not
    repeats: Sequence[Scored]
    rewards: Floats  # (repeats, arms, rows), net of cost and of no treatment

    def leaf(self, words: str, arm: int, rows: Mask) -> dict[str, Any]:
        share = np.average(rows, weights=self.repeats[0].batch.weights)
        actions = self.arms if self.several else ("do not treat", "treat")
        return {"n_obs": int(rows.sum()), "share": share, "rule": words, "action": actions[arm]}

    def values(self, chosen: Sequence[Ints]) -> list[Estimate]:
        """The mean reward of the chosen arms, less that of one arm for all. An arm of -1 leaves a row out."""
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
            note = "The rule does just the same." if estimate == std_error == 0 else None
            labels = {"versus": name, "share_treated": float(np.median(shares))}
            findings.append(self.row.finding(labels, len(rows), note, estimate, std_error, solution.dofs[0]))
        return findings


@dataclass(frozen=True, eq=False)
class _Choice:
    """The policy of one group, method and outcome."""

    arms: tuple[str, ...]
    values: Sequence[Estimate]
    leaves: Sequence[dict[str, Any]]
    modifiers: Modifiers | None = None  # None for the caller's own rule
    tree: policy_tree.Node | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Policy(Generic[Frame]):
    """What `Analysis.policy` returns: a rule for each group, method and outcome."""

    on: tuple[Name, ...]
    _rule: Any
    _several: bool  # whether there are more than two arms
    _results: Results
    _rows: Sequence[Estimate]
    _choices: Sequence[_Choice | str]

    def __repr__(self) -> str:
        (first, *others) = self._choices
        if others or isinstance(first, str):
            return f"<Policy: {len(self._choices):,} rules on {listed(self.on)}>"
        return "\n".join(f"{leaf['action']}: {leaf['rule']} ({leaf['share']:.0%})" for leaf in first.leaves)

    def tidy(self, level: float | None = None) -> Frame:
        """What the rule gains for each row, net of cost, `versus` treating none and treating all.

        A learned rule is valued on rows that it did not train on.
        """
        findings = findings_of(self._rows, (each if isinstance(each, str) else each.values for each in self._choices))
        own = {"versus": pl.String, "share_treated": pl.Float64}
        return answer(self._results, findings, own, level_of(self._results, level))

    def rules(self) -> Frame:
        """Each leaf's `rule` in words, its `action`, and its `share` of the fitted rows."""
        records = [
            (row, leaf)
            for row, choice in zip(self._rows, self._choices, strict=True)
            for leaf in ([{"note": choice}] if isinstance(choice, str) else choice.leaves)
        ]
        return table(self._results, records, _RULES)

    def predict(self, frame: Other) -> Other:
        """`frame` plus `treat`: a Boolean, or with more than two arms the arm's label.

        Unseen levels and missing values count as average, and a row of a group with no rule gets null.
        """
        source = open_memory(frame)
        check_like_fit(self._results, source, self.on)
        stems = column_stems(self._rows, "treat")
        columns = {stem: np.full(len(source), None, object) for stem in dict.fromkeys(stems)}
        check_free(columns, source.names)
        given = None if self._rule is None else source.series(self._rule)
        for stem, choice, rows in zip(stems, self._choices, matched(self._results, self._rows, source), strict=True):
            if isinstance(choice, str) or not len(rows):
                continue
            if choice.tree is not None and choice.modifiers is not None:
                arms = choice.tree.arms(choice.modifiers.replay(source, rows))
            else:
                assert given is not None
                arms = policy_inputs.arms_given(given.gather(rows), choice.arms)
            columns[stem][rows] = np.array([*(choice.arms if self._several else (False, True)), None], object)[arms]
        dtype = pl.String if self._several else pl.Boolean
        return source.with_columns({name: pl.Series(values.tolist(), dtype=dtype) for name, values in columns.items()})


def policy(
    results: Results, on: Columns, cost: Any, rule: Any, depth: int, min_share: float, minimize: bool
) -> Policy[Any]:
    source = in_memory(results, "policy")
    if (on is None) == (rule is None):
        raise DMLError("Pass on= to learn a rule from some columns, or rule= to value one of your own, but not both.")
    check_number("depth", depth, 1, 4, whole=True)
    check_not_wild(results, "policy")
    check_number("min_share", min_share, 0.001, 0.5)
    rule, names = (
        (None, further_columns(results, on, "on")) if rule is None else policy_inputs.rule_column(results, rule)
    )
    encode = encoder(results, names) if rule is None else None
    given = None if rule is None else source.series(rule)

    # The contrasts of one treatment are the arms of one choice.
    contrasts: dict[tuple[Any, ...], list[Estimate]] = defaultdict(list)
    for row in applicable(results, "policy"):
        contrasts[row.group, row.request.labels, row.term, row.outcome].append(row)
    choices = {replace(rows[0], labels={**rows[0].labels, "contrast": None}): rows for rows in contrasts.values()}
    several = len({(row.term, row.contrast) for row in results.rows}) > len(results.plan.roles.d)
    arms = {arm for row in choices if row.evidence for arm in row.evidence.census.labels[row.term][1:]}
    costs = policy_inputs.costs(results, cost, arms)

    def work(row: Estimate, evidence: Evidence) -> _Choice:
        labels, repeats = evidence.census.labels[row.term], Scored.each(evidence)
        rewards = np.zeros((len(repeats), len(labels), evidence.batch.size))
        for arm, each in enumerate(choices[row], 1):
            assert each.evidence is not None
            signals = np.array([scored.terms.outcome for scored in Scored.each(each.evidence)])
            rewards[:, arm] = (-signals if minimize else signals) - costs(labels[arm], repeats[0].batch.positions)
        problem = _Problem(row, labels, several, repeats, rewards)
        if encode is not None:
            return _learned(problem, evidence, encode(row, evidence), source, depth, min_share)
        assert given is not None
        return _given(problem, given)

    rows = list(choices)
    return Policy(names, rule, several, replace(results, asked=names), rows, answer_each(results, rows, work))


def _given(problem: _Problem, rule: pl.Series) -> _Choice:
    chosen = policy_inputs.arms_given(rule.gather(problem.repeats[0].batch.positions), problem.arms)
    if missing := int((chosen < 0).sum()):
        raise DMLError(f"rule= is null for {missing:,} of the fitted rows. Say what they get, with fill_null.")
    leaves = [problem.leaf("as given", arm, chosen == arm) for arm in np.unique(chosen)]
    return _Choice(problem.arms, problem.values([chosen] * len(problem.repeats)), leaves)


def _learned(
    problem: _Problem, evidence: Evidence, modifiers: Modifiers, source: MemorySource, depth: int, min_share: float
) -> _Choice:
    """Learn a tree, and value each fold under the tree of the folds before it.

    Were every fold to train the others' trees too, a chance pattern would count twice, and the interval would be too
    narrow just where no rule gains anything.
    """
    check_split(evidence)
    block, batch = modifiers.block, problem.repeats[0].batch

    def grow(rewards: Floats, rows: Ints) -> policy_tree.Node:
        part = block.take(rows)
        return policy_tree.grow(modifiers.layout, part, rewards[:, rows], batch.weights[rows], depth, min_share)

    held_out = np.full((len(problem.repeats), batch.size), -1)
    for out, scored, rewards in zip(held_out, problem.repeats, problem.rewards, strict=True):
        for _, training, test in scored.forward_steps():
            out[test] = grow(rewards, training).arms(block.take(test))
    tree = grow(problem.rewards.mean(axis=0), np.arange(batch.size))
    leaves = [problem.leaf(describe(path, modifiers, source), arm, rows) for path, arm, rows in tree.leaves(block)]
    return _Choice(problem.arms, problem.values(list(held_out)), leaves, modifiers, tree)
