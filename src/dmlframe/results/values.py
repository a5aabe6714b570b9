"""A finished fit: all that tables, charts and later questions may see. It holds no learner's model, and it pickles."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

from dmlframe.core.arrays import Floats, Hashes
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Sample
from dmlframe.design.absorb import Effects
from dmlframe.design.build import Treatment
from dmlframe.design.census import Census
from dmlframe.design.limits import FEWEST_CLUSTERS_IN_ARM
from dmlframe.design.roles import Roles
from dmlframe.equations.base import Nuisance, Own, RowValues
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Solution
from dmlframe.inference.summary import over_repeats
from dmlframe.inference.weak import AndersonRubin, Instrument, is_weak
from dmlframe.inference.wild import WildTest, why_not
from dmlframe.planning.plan import Plan
from dmlframe.planning.requests import Request
from dmlframe.sources.base import Groups, Source


@dataclass(frozen=True, eq=False)
class Repeat:
    """One equation, solved on one repeat's folds."""

    solution: Solution
    sandwich: Sandwich
    folds: Folds
    seed: int
    nuisances: Mapping[str, Sequence[Nuisance]]  # by role
    instrument: Instrument | None
    tests: Sequence[AndersonRubin]  # for each coefficient, with instruments
    wild: Sequence[WildTest]  # for each coefficient, under `vcov="wild"`
    by_fold: Floats | None  # (folds, coefficients), where DML1 was asked for
    alerts: tuple[str, ...]
    withheld: str | None  # why there is no variance
    own: Own
    offers: Sequence[Mapping[str, Any]] = ()  # for each coefficient; `Equation` lists them

    def holding(self, values_of: Callable[[RowValues], Any]) -> Repeat:
        """The same with each function of the rows replaced by its values, which lets go of the learners' models."""

        def held(item: Any) -> Any:
            return partial(_constant, values_of(item)) if callable(item) else item

        root, split = self.solution.root, self.folds.split
        score = replace(root.score, **{name: held(vars(root.score)[name]) for name in ("terms", "leverage", "noise")})
        return replace(
            self,
            solution=self.solution._replace(root=root._replace(score=replace(score, partialled=None))),
            folds=Folds(Split(split.blocks, held(split.place)), self.folds.training),
            offers=[{name: held(item) for name, item in each.items()} for each in self.offers],
        )


def _constant(values: Any, batch: Batch) -> Any:
    return values


@dataclass(frozen=True, eq=False)
class Evidence:
    """What an estimate rests on.

    In memory, `sample` is one batch of weights, clusters and positions, and the repeats hold arrays for it. On a
    stream the repeats work their arrays out as each batch passes, so a pickle keeps only what is summed already.
    """

    sample: Sample[Batch] | None
    roles: Roles
    census: Census
    dropped: int
    controls: int  # columns, once they are encoded
    effects: Effects | None  # the absorbed ones
    doses: Mapping[Hashable, Mapping[Hashable, Floats]]  # in memory, each treatment's continuous targets
    repeats: Sequence[Repeat] = ()
    coefficient: int = 0
    arms: tuple[int, ...] | None = None  # that it compares; by default all
    estimates: Sequence[float] = ()  # of each repeat
    assigned: Sequence[Treatment] = ()  # on a stream, the treatments and instruments, which read their arms and doses
    clusters: tuple[Hashes, ...] = ()  # and the sorted ids in each cluster column

    @property
    def rows(self) -> Sample[Batch]:
        if self.sample is None:
            raise DMLError("This question reads the rows of a lazy frame, which a pickle does not hold. Fit again.")
        return self.sample

    @property
    def batch(self) -> Batch:
        """All the rows of a fit in memory."""
        (only,) = self.rows.resident or ()
        return only

    @property
    def offers(self) -> Mapping[str, Any]:
        """What the equation offers to later questions, in the first repeat."""
        return self.repeats[0].offers[self.coefficient]

    def __getstate__(self) -> dict[str, Any]:
        if self.sample is None or self.sample.resident is not None:
            return vars(self)
        repeats = [each.holding(lambda _: None) for each in self.repeats]
        return vars(self) | {"sample": None, "repeats": repeats, "assigned": (), "clusters": ()}


@dataclass(frozen=True, eq=False)
class Estimate:
    """One row of a result, or of the answer to a later question."""

    group: int
    request: Request
    outcome: Hashable
    labels: Mapping[str, Any]  # `term`, `contrast`, and whatever its estimand adds
    n_obs: int | None
    notes: tuple[str, ...] = ()
    warns: bool = False  # whether a note calls for a warning
    estimate: float = math.nan  # of a ratio, its log
    std_error: float = math.nan
    dof: float = math.nan
    skew: float = 0.0  # how fast the variance grows with the effect, where events are few
    weak: Sequence[AndersonRubin] = ()  # of each repeat, where these give the interval
    wild: Sequence[WildTest] = ()  # the same
    unbounded: bool = False  # the instruments say nothing at all
    evidence: Evidence | None = None
    details: Mapping[str, Any] = field(default_factory=dict)  # the columns of a later question's own table
    joint_level: float | None = None  # replaces the level in a simultaneous interval

    @property
    def term(self) -> Hashable:
        return self.labels["term"]

    @property
    def contrast(self) -> str | None:
        return self.labels["contrast"]

    @property
    def note(self) -> str | None:
        return " ".join(self.notes) or None

    @property
    def failed(self) -> bool:
        return math.isnan(self.estimate) and not self.unbounded

    def finding(self, details: Mapping[str, Any], n_obs: int | None, note: str | None, *numbers: float) -> Estimate:
        """A row of a later question's answer, under this row's labels. `numbers` are its estimate, error and dof."""
        labelled = self.group, self.request, self.outcome, self.labels, n_obs, (note,) if note else (), False
        return replace(Estimate(*labelled, *numbers), details=details)  # type: ignore[arg-type]

    def with_interval(
        self, estimates: Sequence[float], solutions: Sequence[Solution], j: int, tests: Sequence[AndersonRubin]
    ) -> Estimate:
        """The row with its numbers, from coefficient `j` of each repeat's solution and any first-stage test."""
        estimate, std_error = over_repeats(estimates, [math.sqrt(each.covariance[j, j]) for each in solutions])
        dof, skew = float(median(each.dofs[j] for each in solutions)), median(each.skews[j] for each in solutions)
        tests = tests if is_weak(tests) else ()
        return replace(self, estimate=estimate, std_error=std_error, dof=dof, skew=float(skew), weak=tests)

    def bootstrapped(
        self, sandwich: Sandwich, estimates: Sequence[float], tests: Sequence[WildTest], in_arm: int
    ) -> Estimate:
        """The row with the wild bootstrap's test of each repeat, if that was asked for, or else the reason why not."""
        if sandwich.wild is None or self.weak:
            return self
        in_arm = min([in_arm, *(test.holding for test in tests)])
        if reason := why_not(sandwich, self.dof, in_arm):
            # An arm of fewer clusters has an interval only if its variance was borrowed from the others.
            dof = min(self.dof, in_arm - 1) if in_arm >= FEWEST_CLUSTERS_IN_ARM else self.dof
            return replace(self, notes=(*self.notes, reason), dof=dof)
        centred = [replace(test, estimate=estimate) for test, estimate in zip(tests, estimates, strict=True)]
        return replace(self, wild=centred, skew=0.0)


@dataclass(frozen=True, eq=False)
class Results:
    """Every row of a fit, with the frame from which questions read further columns."""

    source: Source
    plan: Plan
    groups: Groups
    rows: tuple[Estimate, ...]
    asked: tuple[Hashable, ...] = ()  # further columns, on which a CATE or a policy was fitted
    every: tuple[Estimate, ...] = ()  # also the rows that only another `per` would show

    def __getstate__(self) -> dict[str, Any]:
        """Narrow the source, so that a pickle holds only the columns that were used."""
        source = self.source.narrowed(dict.fromkeys([*self.plan.roles.used, *self.asked]))
        return vars(self) | {"source": source, "groups": self.groups.detached()}
