"""A policy without its rows: what a model file holds, and what every prediction, expression and query is made from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints, Mask
from dmlframe.core.batches import Layout
from dmlframe.design.columns import is_text
from dmlframe.effects.policy_inputs import arms_given
from dmlframe.effects.policy_tree import Cut, Node
from dmlframe.saving.inputs import Input
from dmlframe.saving.kinds import Stored, require
from dmlframe.saving.scoring import Answer, Predictor, Scorer

Unit: TypeAlias = Literal["label", "number", "boolean", "date", "timestamp", "instant", "duration", "time"]


def unit_of(dtype: pl.DataType) -> Unit:
    """What SQL must know of a column's type. An instant is a timestamp with a time zone."""
    if isinstance(dtype, pl.Datetime):
        return "instant" if dtype.time_zone else "timestamp"
    units: dict[type, Unit] = {pl.Boolean: "boolean", pl.Date: "date", pl.Duration: "duration", pl.Time: "time"}
    return "label" if is_text(dtype) else units.get(type(dtype), "number")


@dataclass(frozen=True)
class Fork(Stored):
    """A condition on one of the scorer's inputs. A branch is another fork, or the number of an arm."""

    input: int
    then: Fork | int
    otherwise: Fork | int

    def holds(self, values: Floats) -> Mask:
        raise NotImplementedError


@dataclass(frozen=True)
class Threshold(Fork):
    """Holds where a number is at most `edge`, or else `above` it, and never where it is missing."""

    kind = "threshold"

    edge: float
    above: bool

    def holds(self, values: Floats) -> Mask:
        return values > self.edge if self.above else values <= self.edge


@dataclass(frozen=True)
class Membership(Fork):
    """Holds for some places among the input's labels, of which the one past the last stands for a missing label."""

    kind = "membership"

    levels: tuple[int, ...]

    def check(self) -> None:
        require(self.levels and min(self.levels) >= 0, "a rule names no level")

    def holds(self, values: Floats) -> Mask:
        return np.isin(values, self.levels)


def _parts(branch: Fork | int) -> list[Fork | int]:
    """Every fork and leaf."""
    return [branch, *_parts(branch.then), *_parts(branch.otherwise)] if isinstance(branch, Fork) else [branch]


def forks_of(tree: Node, layout: Layout, inputs: tuple[Input, ...]) -> Fork | int:
    """A tree on the inputs themselves. A condition is for the side that missing numbers and unseen labels avoid."""
    if (cut := tree.cut) is None:
        return tree.arm
    left, right = (forks_of(branch, layout, inputs) for branch in tree.branches)
    name = layout.sources[cut.column]
    place = [each.name for each in inputs].index(name)
    if inputs[place].holds == "labels":
        *lefts, unseen = (True, False, _mean_is_left(cut, layout)) if cut.levels is None else cut.levels
        places = {label: code for code, label in enumerate([*inputs[place].labels, None])}
        pairs = zip(layout.originals[name].labels, lefts, strict=True)
        levels = tuple(places[label] for label, is_left in pairs if is_left != unseen)
        return Membership(place, right, left, levels) if unseen else Membership(place, left, right, levels)
    if layout.names[cut.column] != str(name):  # the flag of its missing values
        return Threshold(place, left, right, np.inf, False)
    if _mean_is_left(cut, layout):
        return Threshold(place, right, left, cut.threshold, True)
    return Threshold(place, left, right, cut.threshold, False)


def _mean_is_left(cut: Cut, layout: Layout) -> bool:
    return bool(layout.centre[cut.column] <= cut.threshold)


@dataclass(frozen=True, eq=False)
class Rule(Predictor):
    """One fit's choice among its `arms`, of which the first is no treatment. The program names the inputs it reads."""

    arms: tuple[str, ...]

    def check(self) -> None:
        require(len(self.arms) > 1 and not self.program.steps, "a rule has nothing to choose from")

    def choose(self, values: Floats) -> Ints:
        """Each row's arm, or -1 for none, from the (inputs, rows) values."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class TreeRule(Rule):
    kind = "tree_rule"

    root: Fork | int

    def check(self) -> None:
        super().check()
        for part in _parts(self.root):
            known = part.input in self.program.outputs if isinstance(part, Fork) else 0 <= part < len(self.arms)
            require(known, "a rule has an unknown column or arm")

    def choose(self, values: Floats) -> Ints:
        def arms(branch: Fork | int) -> Ints:
            if not isinstance(branch, Fork):
                return np.full(values.shape[1], branch)
            return np.where(branch.holds(values[branch.input]), arms(branch.then), arms(branch.otherwise))

        return arms(self.root)


@dataclass(frozen=True, eq=False)
class GivenRule(Rule):
    """The caller's own, which is the one input. That holds numbers, Booleans, or else places among `labels`."""

    kind = "given_rule"

    boolean: bool
    labels: tuple[str, ...]

    def choose(self, values: Floats) -> Ints:
        given = pl.Series(values[0], nan_to_null=True)
        if self.labels:
            given = pl.Series([*self.labels, None, "(another label)"]).gather(given.cast(pl.Int64))
        return arms_given(given.cast(pl.Boolean) if self.boolean else given, self.arms)


@dataclass(frozen=True, eq=False)
class StoredPolicy(Stored):
    """A policy as a model file holds it."""

    kind = "policy"

    scorer: Scorer
    several: bool  # whether there are more than two arms, so that `treat` holds labels
    units: tuple[str, ...]  # of each input, and then of each key
    summary: str

    def check(self) -> None:
        require(all(isinstance(part.predictor, Rule) for part in self.scorer.parts), "its models are not a policy's")
        known = len(self.units) == len(self.scorer.wanted) and set(self.units) <= set(get_args(Unit))
        require(known, "a column has an unknown type")

    def actions(self, rule: Rule) -> tuple[str | bool, ...]:
        """What `treat` holds for each of a rule's arms."""
        return rule.arms if self.several else (False, True)

    @property
    def answer(self) -> Answer:
        """The column of `predict`. A group may lack some arms, so each rule's are numbered among them all."""
        rules = [part.predictor for part in self.scorer.parts if isinstance(part.predictor, Rule)]
        actions = list(dict.fromkeys(action for rule in rules for action in self.actions(rule)))

        def numbers(rule: Rule, values: Floats) -> list[Floats]:
            return [np.array([*map(actions.index, self.actions(rule)), np.nan])[rule.choose(values)]]

        def series(places: Floats) -> pl.Series:
            choices = pl.Series([*actions, None], dtype=pl.String if self.several else pl.Boolean)
            return choices.gather(np.nan_to_num(places, nan=len(actions)).astype(np.int64))

        return Answer(("",), numbers, series)
