"""The scorers of the three kinds of policy, which give each group's rows to its rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.errors import DMLError
from dmlframe.design.roles import Name
from dmlframe.effects import policy_choices, uplift
from dmlframe.effects.calibration import forward_of
from dmlframe.effects.cate import Cate
from dmlframe.effects.policy_choices import Choice, Problem
from dmlframe.effects.policy_inputs import Costs
from dmlframe.effects.policy_ranking import Cutoff, RankingRule
from dmlframe.effects.policy_stored import GivenRule, TreeRule, forks_of
from dmlframe.effects.questions import in_memory
from dmlframe.effects.scorers import ModelToStore, keys_of, scorer_of
from dmlframe.results.values import Estimate, Results
from dmlframe.saving.inputs import Input, holds
from dmlframe.saving.programs import Program
from dmlframe.saving.scoring import Part, Scorer


class GroupChoice(NamedTuple):
    """A fit that has a rule."""

    group: int
    stem: str
    choice: Choice


def of_trees(results: Results, on: Sequence[Name], stems: Sequence[str], made: Sequence[GroupChoice]) -> Scorer:
    """The scorer of learned trees."""

    def fit(group: int, stem: str, choice: Choice) -> ModelToStore:
        tree, modifiers = choice.tree, choice.modifiers
        assert tree is not None and modifiers is not None
        cut = {modifiers.layout.sources[each.column] for path, *_ in tree.leaves(modifiers.block) for each, _ in path}
        program = Program(len(on), (), tuple(place for place, name in enumerate(on) if name in cut))
        return ModelToStore(group, stem, modifiers, lambda _: TreeRule(program, choice.arms, 0), tree.arms)  # type: ignore[arg-type]

    # A fork names labels by their places among those of all the groups, which the scorer must list first.
    scorer, parts = scorer_of(results, on, stems, [fit(*each) for each in made]), []
    for part, (_, _, choice) in zip(scorer.parts, made, strict=True):
        assert choice.tree is not None and choice.modifiers is not None
        root = forks_of(choice.tree, choice.modifiers.layout, scorer.inputs)
        parts.append(replace(part, predictor=TreeRule(part.predictor.program, choice.arms, root)))
    return replace(scorer, parts=tuple(parts))


def of_given(results: Results, rule: Name, stems: Sequence[str], made: Sequence[GroupChoice]) -> Scorer:
    """The scorer of the caller's own rule."""
    dtype = in_memory(results, "policy").series(rule).dtype
    spellings = dict.fromkeys([*(arm for each in made for arm in each.choice.arms), "False", "True", "0", "1"])
    column = Input(rule, holds(dtype) or "numbers", tuple(spellings) if holds(dtype) == "labels" else ())
    rules = [GivenRule(Program(1, (), (0,)), each.choice.arms, dtype == pl.Boolean, column.labels) for each in made]
    return _with_rules(results, Scorer((column,), (), (), (), ()), stems, made, rules)


def _with_rules(
    results: Results, scorer: Scorer, stems: Sequence[str], made: Sequence[GroupChoice], rules: Sequence[Any]
) -> Scorer:
    groups = {group: place for place, group in enumerate(dict.fromkeys(each.group for each in made))}
    parts = tuple(Part(groups[each.group], each.stem, rule) for each, rule in zip(made, rules, strict=True))
    return replace(scorer, keys=keys_of(results, list(groups)), stems=tuple(dict.fromkeys(stems)), parts=parts)


@dataclass(frozen=True, eq=False)
class Rankings:
    """A CATE's models, with a scorer that also reads the columns of the costs."""

    results: Results
    models: uplift.Models
    parts: dict[Estimate, Part]
    scorer: Scorer
    costs: Costs
    minimize: bool

    @staticmethod
    def of(results: Results, cate: Cate[Any], costs: Costs, minimize: bool) -> Rankings:
        if not isinstance(cate._source, Results) or cate._source.rows is not results.rows:
            raise DMLError(
                "on= takes a CATE of this same analysis, since its value needs that CATE's folds. To value another "
                "model, add its predictions to the frame before analyze, and pass rule=pl.col('effect') > cost."
            )
        models, scorer = dict(zip(cate._rows, cate._models, strict=True)), cate._stored.scorer
        added = [Input(name, "numbers", ()) for name in dict.fromkeys(costs.names.values()) if name not in cate.on]
        scorer = replace(scorer, inputs=(*scorer.inputs, *added))
        return Rankings(results, models, uplift.parts_of(models, cate._stored), scorer, costs, minimize)

    def choice(self, problem: Problem, contrasts: Sequence[Estimate]) -> Choice:
        forward, effects = [], []
        for row in contrasts:
            if isinstance(model := self.models[row], str):
                raise DMLError(model)
            forward.append(forward_of(self.results.plan, model).forward)
            effects.append(self.parts[row].predictor)
        names, treated = [each.name for each in self.scorer.inputs], problem.arms[1:]
        costs = tuple(self.costs.numbers.get(arm, 0.0) for arm in treated)
        places = tuple(names.index(self.costs.names[arm]) if arm in self.costs.names else None for arm in treated)
        program = Program(len(names), (), tuple(range(len(names))))
        rule = RankingRule(program, problem.arms, tuple(effects), costs, places, self.minimize, Cutoff())  # type: ignore[arg-type]
        values = uplift.values_at(self.scorer, in_memory(self.results, "policy"), problem.repeats[0].batch.positions)
        return policy_choices.ranked(problem, rule, values, np.swapaxes(forward, 0, 1))

    def with_rules(self, stems: Sequence[str], made: Sequence[GroupChoice]) -> Scorer:
        return _with_rules(self.results, self.scorer, stems, made, [each.choice.ranking for each in made])
