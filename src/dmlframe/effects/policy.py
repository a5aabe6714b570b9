"""Whom to treat, and what that is worth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from dmlframe.core.errors import DMLError, check_flag, check_number, listed, one_of
from dmlframe.core.workers import threads_for
from dmlframe.design.computed import inputs_of
from dmlframe.design.roles import Columns, Name
from dmlframe.effects import policy_choices, policy_inputs, policy_scorers
from dmlframe.effects.cate import Cate
from dmlframe.effects.columns import further_columns
from dmlframe.effects.meta_learners import check_split
from dmlframe.effects.modifiers import column_stems, encoder
from dmlframe.effects.policy_choices import Choice, Problem
from dmlframe.effects.policy_conditions import groups_of
from dmlframe.effects.policy_expression import expression_of
from dmlframe.effects.policy_scorers import GroupChoice, Rankings
from dmlframe.effects.policy_sql import DIALECTS, DialectName, sql_of
from dmlframe.effects.policy_stored import GivenRule, StoredPolicy, unit_of
from dmlframe.effects.questions import (
    answer,
    answer_each,
    applicable,
    check_not_wild,
    findings_of,
    in_memory,
    level_of,
    warn_of,
)
from dmlframe.effects.scored import Scored
from dmlframe.results.tidy import table
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.saving import files
from dmlframe.saving.scoring import check_columns, extended
from dmlframe.sources import open_source

Frame = TypeVar("Frame")
Other = TypeVar("Other")
_RULES = {"n_obs": pl.Int64, "note": pl.String, "share": pl.Float64, "rule": pl.String, "action": pl.String}


@dataclass(frozen=True, eq=False, repr=False)
class Policy(files.PicklesAsFile, Generic[Frame]):
    """What `Analysis.policy` returns: a rule for each group, method and outcome.

    Attributes:
        on: The columns that `predict` reads, beside any of `by`.
    """

    on: tuple[Name, ...]
    _stored: StoredPolicy
    _results: Results | None = None  # a loaded policy has none
    _rows: Sequence[Estimate] = ()
    _choices: Sequence[Choice | str] = ()

    @classmethod
    def _opened(cls, stored: StoredPolicy) -> Self:
        names = [each.name for each in stored.scorer.inputs]
        is_given = any(isinstance(part.predictor, GivenRule) for part in stored.scorer.parts)
        return cls(tuple(inputs_of(names) if is_given else names), stored)

    def _fit(self, question: str) -> Results:
        if self._results is None:
            raise DMLError(
                f"{question}() needs the fitted rows, and a policy that was saved or pickled holds none: it can only "
                "predict, and write its rule. Ask before saving, or pickle the Analysis, which keeps its rows."
            )
        return self._results

    def __repr__(self) -> str:
        return self._stored.summary

    def tidy(self, level: float | None = None) -> Frame:
        """What the rule gains for each row, net of cost, `versus` treating none and treating all.

        A learned rule is valued on rows that it did not train on.
        """
        results = self._fit("tidy")
        findings = findings_of(self._rows, (each if isinstance(each, str) else each.values for each in self._choices))
        return answer(results, findings, {"versus": pl.String, "share_treated": pl.Float64}, level_of(results, level))

    def rules(self) -> Frame:
        """Each leaf's `rule` in words, its `action`, and its `share` of the fitted rows."""
        records = [
            (row, leaf)
            for row, choice in zip(self._rows, self._choices, strict=True)
            for leaf in ([{"note": choice}] if isinstance(choice, str) else choice.leaves)
        ]
        return table(self._fit("rules"), records, _RULES)

    def predict(self, frame: Other, *, n_jobs: int | None = None) -> Other:
        """`frame` plus `treat`: a Boolean, or with more than two arms the arm's label.

        Unseen levels and missing values count as average, and a row of a group with no rule gets null.

        Args:
            frame: Any kind of frame, with the `on` and `by` columns. A lazy one is scored when the result is read.
            n_jobs: The threads for a frame in memory. By default the fit's, or for a loaded policy all usable cores.
        """
        source, fit = open_source(frame), self._results
        check_columns(self._stored.scorer, source, None if fit is None else fit.source)
        threads = fit.plan.threads if fit is not None and n_jobs is None else threads_for(n_jobs)
        return extended(self._stored.scorer, source, self._stored.answer, threads)

    def to_expression(self, column: str | None = None) -> nw.Expr:
        """A tree's rule as a narwhals expression, which gives the column that `predict` adds.

        Args:
            column: Which one, such as `treat_spend`, if there is a rule for each of several outcomes or methods.
        """
        name, groups = groups_of(self._stored, column)
        return expression_of(groups).alias(name)

    def to_sql(self, dialect: DialectName, column: str | None = None) -> str:
        """A tree's rule as a SQL expression, which gives the column that `predict` adds.

        Args:
            dialect: `duckdb`, `spark` or `postgresql`.
            column: Which one, such as `treat_spend`, if there is a rule for each of several outcomes or methods.
        """
        chosen = DIALECTS[one_of("dialect", dialect, DIALECTS)]
        return sql_of(groups_of(self._stored, column)[1], chosen)

    def save(self, path: files.Location) -> None:
        """Write a model file for `dmlframe.load`. It holds no rows and no code.

        Args:
            path: A local file. An old one is replaced only once the new one is whole.
        """
        files.save(self._stored, path)


def policy(
    results: Results,
    on: Columns | Cate[Any],
    budget: float | None,
    cost: Any,
    rule: Any,
    depth: int,
    min_share: float,
    minimize: bool,
) -> Policy[Any]:
    """The rule of `Analysis.policy`: a tree, a CATE's ranking, or the caller's own."""
    source = in_memory(results, "policy")
    _check_options(on, budget, rule, depth, min_share, minimize)
    check_not_wild(results, "policy")
    if rule is not None:
        rule, names = policy_inputs.rule_column(results, rule)
    else:
        names = on.on if isinstance(on, Cate) else further_columns(results, on, "on")
    encode = None if rule is not None or isinstance(on, Cate) else encoder(results, names)
    given = None if rule is None else source.series(rule)
    contrasts = _contrasts(results)
    several = len({(row.term, row.contrast) for row in results.rows}) > len(results.plan.roles.d)
    arms = {arm for row in contrasts if row.evidence for arm in row.evidence.census.labels[row.term][1:]}
    costs = policy_inputs.costs(results, cost, arms)
    rankings = Rankings.of(results, on, costs, bool(minimize)) if isinstance(on, Cate) else None

    def work(row: Estimate, evidence: Evidence) -> Choice:
        labels, repeats = evidence.census.labels[row.term], Scored.each(evidence)
        rewards = np.zeros((len(repeats), len(labels), evidence.batch.size))
        for arm, each in enumerate(contrasts[row], 1):
            assert each.evidence is not None
            signals = np.array([scored.terms.outcome for scored in Scored.each(each.evidence)])
            rewards[:, arm] = (-signals if minimize else signals) - costs.of(labels[arm], evidence.batch.positions)
        problem = Problem(row, labels, several, repeats, rewards, budget)
        if given is not None:
            return policy_choices.given(problem, given)
        check_split(evidence)
        if encode is not None:
            return policy_choices.learned(
                problem, encode(row, evidence), source, depth, min_share, results.plan.threads
            )
        assert rankings is not None
        return rankings.choice(problem, contrasts[row])

    choices = answer_each(results, rows := list(contrasts), work)
    stems = column_stems(rows, "treat")
    triples = zip(rows, stems, choices, strict=True)
    made = [GroupChoice(row.group, stem, choice) for row, stem, choice in triples if not isinstance(choice, str)]
    warn_of([each.choice.warning for each in made])
    if rankings is not None:
        scorer, names = rankings.with_rules(stems, made), tuple(each.name for each in rankings.scorer.inputs)
    elif rule is not None:
        scorer = policy_scorers.of_given(results, rule, stems, made)
    else:
        scorer = policy_scorers.of_trees(results, names, stems, made)
    units = tuple(unit_of(source.series(each.name).dtype) for each in scorer.wanted)
    return Policy(names, StoredPolicy(scorer, several, units, _summary(choices, names)), results, rows, choices)


def _check_options(on: Any, budget: float | None, rule: Any, depth: int, min_share: float, minimize: bool) -> None:
    if (on is None) == (rule is None):
        raise DMLError("Pass on= to learn a rule from some columns, or rule= to value one of your own, but not both.")
    check_number("budget", budget, 0, 1, optional=True)
    if budget is not None and rule is not None:
        raise DMLError("budget= limits a rule that is learned, and rule= is valued as it is. Leave one of them out.")
    check_number("depth", depth, 1, 4, whole=True)
    check_number("min_share", min_share, 0.001, 0.5)
    check_flag("minimize", minimize)


def _contrasts(results: Results) -> dict[Estimate, list[Estimate]]:
    """The contrasts of one treatment, which are the arms of one choice, under a row that stands for them all."""
    found: dict[tuple[Any, ...], list[Estimate]] = defaultdict(list)
    for row in applicable(results, "policy"):
        found[row.group, row.request.labels, row.term, row.outcome].append(row)
    return {replace(rows[0], labels={**rows[0].labels, "contrast": None}): rows for rows in found.values()}


def _summary(choices: Sequence[Choice | str], on: Sequence[Name]) -> str:
    first, *others = choices
    if others or isinstance(first, str):
        return f"<Policy: {len(choices):,} rules on {listed(on)}>"
    return "\n".join(f"{leaf['action']}: {leaf['rule']} ({leaf['share']:.0%})" for leaf in first.leaves)
