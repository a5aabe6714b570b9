"""What an estimand is given, and what it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Arm, Batch, Features, Layout, Target
from dmlframe.core.errors import InapplicableError
from dmlframe.core.folds import Folds, salt
from dmlframe.design.absorb import Within
from dmlframe.design.build import Design, Treatment
from dmlframe.design.census import Census
from dmlframe.design.columns import labels_of_pair
from dmlframe.inference.scores import Root, Score, Terms
from dmlframe.inference.weak import Instrument
from dmlframe.learners.base import Learner
from dmlframe.learners.panel import Panel
from dmlframe.learners.steadiness import steadied
from dmlframe.learners.task import CrossFitter, Fitted, Member, Task, Workspace

T = TypeVar("T")
RowValues = Callable[[Batch], Any]  # arrays whose last axis is the batch's rows


class Learners(NamedTuple):
    y: Learner
    d: Learner
    z: Learner


class Chances(NamedTuple):
    """A known propensity for each arm, by the arm as the caller wrote it."""

    shares: tuple[tuple[Any, float], ...]
    columns: tuple[tuple[Any, int], ...]  # places in `Batch.propensity`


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
    propensity: float | str | Chances | None
    clip: float
    census: Census
    method: str
    doses: Mapping[Hashable, tuple[float, ...]]  # the values of each numeric treatment that has only a few
    repeat: int
    vcov: str
    refold: Callable[[int], Folds] | None = None  # further splits, under `repeats="auto"`
    fewest_splits: int = 1
    keeps: bool = False  # whether later questions may follow
    keep_models: bool = False  # whether fits will be asked for `held_out_at`
    learned: Mapping[Target, Sequence[Fitted]] = field(default_factory=dict)  # outcomes whose arms have models already

    @property
    def plain(self) -> Design:
        """The design before any effects were swept out."""
        return self.design if self.within is None else self.within.plain

    def task(self, role: str, target: Target, arm: Arm | None = None, features: Features | None = None) -> Task:
        seed = salt(self.seed, Learners._fields.index(role))
        return Task(self.work, self.folds, features or self.design.controls, target, seed, arm, self.keep_models)

    def fit(self, role: str, target: Target, arm: Arm | None = None, learner: CrossFitter | None = None) -> Fitted:
        """Predict a target from the controls, by default with the learner of its role."""
        task, own, refold = self.task(role, target, arm), getattr(self.learners, role), self.refold
        fitter = learner or (own if self.within is None or own.linear else Panel(own, self.within))
        first = task.fit(fitter)
        if refold is None or self.folds.count == 1 or target.count > 1:
            return first
        return steadied(first, lambda split: replace(task, folds=refold(split)).fit(fitter), self.fewest_splits)

    def together(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Run jobs side by side: on threads in memory, and sharing their passes on a stream."""
        return self.work.sample.each(lambda job: job(), jobs)

    def unsplit(self, learner: Learner | None = None) -> Context:
        """The context with no folds, and optionally with one learner for every role."""
        learners = self.learners if learner is None else Learners(learner, learner, learner)
        return replace(self, folds=self.folds.whole, learners=learners)

    def labels(self, part: Treatment, contrast: str | None, per_unit: bool = True) -> dict[str, Any]:
        """The labels of one coefficient. That of a numeric treatment with a few values is easily taken for a
        comparison of arms, so its `unit` is shown as the contrast, unless they are two that differ by 1.
        """
        values, labels = self.doses.get(part.name, ()), {"term": part.name, "contrast": contrast}
        if len(values) < 2 or (len(values) == 2 and values[1] - values[0] == 1):
            return labels
        low, high = labels_of_pair(values[0], values[1])
        return labels | {"unit": "per unit" if per_unit else f"{high} - {low}"}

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


class Nuisance(NamedTuple):
    """What a result keeps of one learned function: how well it predicts, and what the learner chose."""

    target: Hashable
    arm: str | None
    sums: Floats  # weighted: the mass; the centred target, its square and its squared error; and in an arm, its size
    kept: Mask | None
    members: tuple[Member, ...]
    splits: int
    notes: tuple[str, ...]
    learned_from: int  # rows, or 0 if its R² is not to be judged
    layout: Layout
    order: tuple[Hashable, ...]  # the controls as the caller listed them

    @staticmethod
    def sums_of(fit: Fitted, batch: Batch) -> Floats:
        task = fit.task
        weights, observed, scale = task.weights(batch), task.observed(batch), task.target.scale
        centred, error = observed - task.target.centre, observed - fit.held_out(batch)
        weighted, size = weights * centred, weights @ np.abs(task.target.observed(batch)) if task.arm else 0.0
        squares = scale**2 * (weighted @ centred), scale**2 * ((weights * error) @ error)
        return np.array([weights.sum(), scale * weighted.sum(), *squares, size])

    @staticmethod
    def of(fit: Fitted, sums: Floats) -> Nuisance:
        task = fit.task
        chosen = fit.kept, fit.members, fit.splits, fit.notes, task.rows if fit.judged else 0
        arm = task.arm.label if task.arm else None
        return Nuisance(task.target.name, arm, sums, *chosen, task.features.layout, task.features.order)

    @staticmethod
    def measured(fit: Fitted) -> Nuisance:
        """The summary of a fit, from a pass of its own over the rows."""
        return Nuisance.of(fit, fit.task.sample.reduce(partial(Nuisance.sums_of, fit)))

    @property
    def rmse(self) -> float:
        return math.sqrt(self.sums[3] / self.sums[0])

    @property
    def r2(self) -> float:
        mass, total, squares, errors, _ = self.sums.tolist()
        variation = squares - total**2 / mass
        return 1 - errors / variation if variation > 1e-12 * squares else math.nan


class Check(NamedTuple):
    """A summary of each batch of a solved equation, and then a verdict, given the root and its standard error.

    The verdict is a bias that the interval must allow for, and any note. To refuse, it raises `InapplicableError`.
    """

    summarise: Callable[[Root, Batch], Any]
    judge: Callable[[Any, Root, float], tuple[float, str | None]]

    @staticmethod
    def known(bias: float, note: str | None) -> Check:
        """A check whose verdict needs no pass over the rows."""
        return Check(lambda root, batch: None, lambda summary, root, error: (bias, note))


class Own(NamedTuple):
    """An equation's own row count, notes and corrections, in place of those that its design would give."""

    rows: int | None = None  # in place of the design's count
    withheld: str | None = None  # why it has no interval
    remarks: tuple[str, ...] = ()  # notes that call for no warning
    corrected: bool = False  # whether its residuals hold the correction that HC1, HC2 or HC3 asks for
    reference: bool = False  # whether it is zero by construction, and so has no error
    nuisances: Mapping[str, Sequence[Nuisance]] | None = None  # by role, in place of `fits` on all the rows
    inflation: float = 1.0  # of the variance, for the dependence between the folds of those


@dataclass(frozen=True, eq=False)
class Equation:
    """A score, with the labels of its coefficients and the fits that it came from.

    `offers(root, coefficient)` gives what later questions may use, as plain values or as `RowValues`:

    - `riesz`: the outcome's residual, the Riesz representer, the debiased term of its second moment, the row's
      relative influence on the population, and for arms who is in each. An error stands in if there is none.
    - `residuals`: of the outcome, the treatment and any other treatments. Without it, the score is the signal.
    - `partialled`: true if the score regresses one residual on another.
    - `arms`, `members`, `chances`: two arms' names, who is in each, and the second's propensity before clipping.
    - `weights`: of the rows that the effect is about, and of the two arms. `kept`: the rows that a trim left.
    - `left_out`: a note for each level on the rows that were not `kept`.
    - `directions`: functions of the dose and their slopes, which `rebalancing.py` balances along a further column.
    - `own_part`: what each row's fit there owes to its own outcome.
    - `levels`, `scale`: what `scales.py` needs to compare the arms afresh on some of the rows.
    - `bounds`, `clipped`, `precision`: where propensities are clipped, for which rows, and a signal's precision.
    - `modelled`, `errors`: which of the arms have an outcome model, and its predictions and residuals there.
    - `untreated`: stands to the untreated mean as the score's outcome does to the effect.
    - `facts`: more columns for `glance`.
    """

    outcome: Target
    labels: Sequence[dict[str, Any]]  # of each coefficient: `term`, `contrast`, and any that become further columns
    score: Score
    folds: Folds
    fits: Mapping[str, Sequence[Fitted]] = field(default_factory=dict)  # by role
    instrument: Instrument | None = None
    arms: tuple[int, ...] | None = None  # the arms that it compares; by default all
    screen: Callable[[Mapping[str, Sequence[Nuisance]]], None] = lambda nuisances: None  # may refuse before solving
    leftovers: Callable[[], list[float]] = list  # what the learners missed, as `leftovers.py` measures it
    checks: Sequence[Check] = ()
    offers: Callable[[Root, int], dict[str, Any]] = lambda root, coefficient: {}
    own: Own = field(default_factory=Own)
    untreated: RowValues | None = None  # as in `offers`, for building further equations on this one


def labels_of(context: Context) -> list[dict[str, Any]]:
    """Of a regression on every treatment."""
    return [context.labels(part, contrast) for part in context.design.treatments for contrast in part.contrasts]


def treatment_targets(design: Design) -> list[Target]:
    return [target for treatment in design.treatments for target in treatment.targets]


def refused(equation: Equation, cause: str) -> Equation:
    """The equation, made to give nulls with a cause, while the others of its request go on."""

    def screen(nuisances: Mapping[str, Sequence[Nuisance]]) -> None:
        raise InapplicableError(cause)

    return replace(equation, screen=screen)
