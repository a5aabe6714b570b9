"""What a model is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Arm, Batch, Features, Target
from dmlframe.core.folds import Folds, salt
from dmlframe.design.absorb import Within
from dmlframe.design.build import Design
from dmlframe.design.census import Census
from dmlframe.inference.scores import Score, Terms
from dmlframe.inference.weak import Instrument
from dmlframe.learners.base import Learner
from dmlframe.learners.panel import Panel
from dmlframe.learners.steadiness import steadied
from dmlframe.learners.task import CrossFitter, Fitted, Task, Workspace

if TYPE_CHECKING:
    from dmlframe.models.overlap import Overlap
    from dmlframe.models.propensity import Propensity


class Learners(NamedTuple):
    y: Learner
    d: Learner
    z: Learner


@dataclass(frozen=True, eq=False)
class Context:
    """One group on one split, with one learner for each role."""

    design: Design
    work: Workspace
    folds: Folds
    learners: Learners
    seed: int
    within: Within | None
    score: str
    propensity: float | str | None
    clip: float
    census: Census
    refold: Callable[[int], Folds] | None = None  # further splits, under `repeats="auto"`
    fewest_splits: int = 1

    @property
    def plain(self) -> Design:
        """The design before any effects were swept out."""
        return self.design if self.within is None else self.within.plain

    def task(self, role: str, target: Target, arm: Arm | None = None, features: Features | None = None) -> Task:
        seed = salt(self.seed, Learners._fields.index(role))
        return Task(self.work, self.folds, features or self.design.controls, target, seed, arm)

    def fit(self, role: str, target: Target, arm: Arm | None = None, learner: CrossFitter | None = None) -> Fitted:
        """Predict a target from the controls, by default with the learner of its role."""
        task, own, refold = self.task(role, target, arm), getattr(self.learners, role), self.refold
        fitter = learner or (own if self.within is None or own.linear else Panel(own, self.within))
        first = task.fit(fitter)
        if refold is None or self.folds.count == 1 or target.count > 1:
            return first
        return steadied(first, lambda split: replace(task, folds=refold(split)).fit(fitter), self.fewest_splits)

    def together(self, jobs: Sequence[Callable[[], Fitted]]) -> list[Fitted]:
        return self.work.sample.each(lambda job: job(), jobs)

    def unsplit(self, learner: Learner | None = None) -> Context:
        learners = self.learners if learner is None else Learners(learner, learner, learner)
        return replace(self, folds=self.folds.whole, learners=learners)

    def scored(
        self, terms: Callable[[Batch], Terms], others: int = 0, leverage: Callable[[Batch], Floats] | None = None
    ) -> Score:
        """A score whose final regression also counts the absorbed effects."""
        if self.within is None:
            return Score(_remembered(terms), others, leverage)
        effects = self.within.effects

        def total_leverage(batch: Batch) -> Floats:
            if leverage is None:
                return effects.leverage
            return effects.leverage + leverage(batch) - batch.weights / batch.weights.sum()  # both hold the constant

        return Score(_remembered(terms), max(others, 1) + effects.parameters, total_leverage)


def _remembered(terms: Callable[[Batch], Terms]) -> Callable[[Batch], Terms]:
    token = object()
    return lambda batch: batch.once(token, terms)


@dataclass(frozen=True, eq=False)
class Equation:
    """A score, with the names of its coefficients and the fits that it came from."""

    outcome: Target
    labels: tuple[tuple[Hashable, str | None], ...]  # (term, contrast) of each coefficient
    score: Score
    folds: Folds
    fits: Mapping[str, Sequence[Fitted]] = field(default_factory=dict)  # by role
    instrument: Instrument | None = None
    propensity: Propensity | None = None
    untreated: Callable[[Batch], Floats] | None = None  # stands to the untreated mean as the outcome does to θ
    overlap: Overlap | None = None
    arms: tuple[int, ...] | None = None  # the arms that it compares; by default all


def labels_of(design: Design) -> tuple[tuple[Hashable, str | None], ...]:
    return tuple((treatment.name, contrast) for treatment in design.treatments for contrast in treatment.contrasts)


def treatment_targets(design: Design) -> list[Target]:
    return [target for treatment in design.treatments for target in treatment.targets]
