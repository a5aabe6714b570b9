"""What a learner is asked to do, and what it hands back."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from dmlframe.core import moments
from dmlframe.core.arrays import Codes, Floats, Mask
from dmlframe.core.batches import Arm, Batch, Block, Features, Target
from dmlframe.core.folds import Folds
from dmlframe.core.interrupts import aside
from dmlframe.core.moments import Moments
from dmlframe.core.pieces import piecewise
from dmlframe.core.samples import Sample
from dmlframe.core.workers import single_threaded_here

T = TypeVar("T")

_FEWEST_IN_A_BUNDLE = 16
_QUICK = 100_000  # values, on which no kernel takes a second


@dataclass(frozen=True, eq=False)
class Combination(Target):
    """A weighted sum of other targets, whose cross-products follow from theirs with no pass over the rows."""

    parts: tuple[tuple[float, Target], ...] = ()

    @staticmethod
    def of(name: Hashable, parts: Sequence[tuple[float, Target]]) -> Combination:
        def versions(batch: Batch) -> Floats:
            return sum(factor * (part.versions(batch) - part.centre) for factor, part in parts)  # type: ignore[return-value]

        token = object()
        return Combination(name, lambda batch: batch.once(token, versions), 0.0, parts=tuple(parts))


class _Scratch(NamedTuple):
    """The outermost fit under way, and room for what serves only it and the fits within it."""

    task: Task
    room: Workspace


_scratch: ContextVar[_Scratch | None] = ContextVar("scratch", default=None)


class CrossFitter(Protocol):
    @property
    def identity(self) -> Hashable: ...

    def cross_fit(self, task: Task) -> Fitted: ...


class ByValue:
    """A base for a `CrossFitter` that is a frozen dataclass, so that equal ones share their fits."""

    @property
    def identity(self) -> Hashable:
        return self


@dataclass(eq=False)
class Workspace:
    """One group's rows, and the work on them that is worth sharing between targets, methods and learners."""

    sample: Sample[Batch]
    rows: int
    companions: tuple[Target, ...]  # targets whose cross-products are worth making together; outcomes first
    clustered: bool
    max_train_rows: int | None
    memory_limit: float
    clusters: int | None = None  # the fewest in any cluster column
    outcomes: int = 1  # how many of the companions are
    width: int = 0  # of the controls
    pieces: bool = False  # whether some of the rows stand for many, under `frequencies`
    memo: dict[Hashable, Any] = field(default_factory=dict)
    decided: dict[Hashable, Any] = field(default_factory=dict)  # by the first repeat, for all of them

    @cached_property
    def bundles(self) -> list[tuple[Target, ...]]:
        """The companions of one pass each: some outcomes, and all the rest.

        No product of two outcomes is ever needed, and their number grows as a square. Bundles are of one length, so
        the last may overlap, and a treatment has the same column in each.
        """
        size = min(max(_FEWEST_IN_A_BUNDLE, self.width), self.outcomes)
        starts = (min(start, self.outcomes - size) for start in range(0, self.outcomes, size))
        return [self.companions[start : start + size] + self.companions[self.outcomes :] for start in starts]

    def bundle_of(self, *targets: Target) -> tuple[Target, ...] | None:
        """The first bundle that holds all of these."""
        return next((bundle for bundle in self.bundles if all(target in bundle for target in targets)), None)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, done once however many threads ask."""
        if key not in self.memo:
            with self.memo.setdefault((key, "lock"), self.sample.lock()):
                if key not in self.memo:
                    self.memo[key] = make()
        return self.memo[key]

    def forget(self) -> None:
        """Drop the shared work and what the batches remember of it, once a split is done with."""
        self.memo.clear()
        for batch in self.sample.resident or ():
            batch.memo.clear()

    def release(self) -> None:
        """Let go of the rows, leaving models that can only predict."""
        self.memo.clear()
        del self.sample

    def __getstate__(self) -> dict[str, Any]:
        """Functions sent to other machines may mention a task; its rows and shared work stay here."""
        return {**self.__dict__, "sample": None, "memo": {}}


@dataclass(frozen=True, eq=False)
class Task:
    """Predict `target` from `features` with a model for each fold, trained on the rows of `arm` if there is one."""

    work: Workspace
    folds: Folds
    features: Features
    target: Target
    seed: int
    arm: Arm | None = None
    keep_models: bool = False  # whether models will be asked about rows other than their held-out ones
    may_be_saved: bool = False  # whether its models may leave the process, and so must not repeat any row

    @property
    def sample(self) -> Sample[Batch]:
        return self.work.sample

    @property
    def rows(self) -> int:
        return self.work.rows if self.arm is None else self.arm.rows

    @property
    def stores_models(self) -> bool:
        return self.keep_models or self.sample.resident is None

    @property
    def units(self) -> int:
        """The independent rows or clusters."""
        return min(self.rows, self.work.clusters or self.rows)

    @property
    def may_be_noisy(self) -> bool:
        """Whether the independent units are few enough that the learner's own noise is worth measuring."""
        return self.folds.count > 1 and self.units < max(5000, 100 * self.features.layout.width)

    def weights(self, batch: Batch) -> Floats:
        return batch.weights if self.arm is None else batch.weights * self.arm.mask(batch)

    def training_weights(self, batch: Batch, fold: int) -> Floats:
        def trains(batch: Batch) -> Mask:
            rows = self.folds.trains(batch, fold)
            return rows if self.arm is None else rows & self.arm.mask(batch)

        return batch.weights * batch.once((self.folds, self.arm, fold), trains)

    def observed(self, batch: Batch) -> Floats:
        """The values that held-out predictions aim at."""
        versions = self.target.versions(batch)
        return versions[0] if len(versions) == 1 else versions[self.folds.held_out(batch), np.arange(batch.size)]

    def fit(self, learner: CrossFitter) -> Fitted:
        """Cross-fit, unless an equal learner has already done this task."""
        key = (learner.identity, self.folds, self.features, self.target, self.arm, self.keep_models)
        return self.work.once(key, lambda: self._cross_fit(learner))

    def _cross_fit(self, learner: CrossFitter) -> Fitted:
        """A kernel on many values would keep the main thread from seeing Ctrl-C, so there another thread runs it."""
        token = _scratch.set(self._scratch or _Scratch(self, replace(self.work, memo={})))
        try:
            large = self.sample.resident is not None and self.rows * self.features.layout.width > _QUICK
            if large and threading.current_thread() is threading.main_thread():
                return aside(single_threaded_here()(lambda: learner.cross_fit(self)))
            return learner.cross_fit(self)
        finally:
            _scratch.reset(token)

    @property
    def _scratch(self) -> _Scratch | None:
        return found if (found := _scratch.get()) is not None and found.task.work is self.work else None

    def each_fold(self, function: Callable[[int], T]) -> list[T]:
        return self.sample.each(function, range(self.folds.count))

    def whole(self) -> Task:
        return replace(self, folds=self.folds.whole)

    def alone(self, fold: int) -> Task:
        """One fold's training rows as a task of one block, whose sums leave the other rows out."""
        merged, target = self.folds.split.merged, self.target
        trains = Target("training", lambda batch: np.sign(self.training_weights(batch, fold))[None], 0.0)
        version = replace(target, versions=lambda batch: target.values(batch, fold)[None], count=1)
        return replace(self, folds=Folds.crossed(merged), target=version, arm=Arm(trains, 1.0, self.rows, "training"))

    def moments(self, inner: int = 1) -> tuple[Moments, int]:
        """Cross-products with `inner` inner folds (1: any number), and the column of the target's first version."""
        work, scratch = self.work, self._scratch
        room = work if scratch is None else scratch.room
        # Features that a learner has derived for its own target are of no use to the others.
        # With more columns than rows, the products are only a copy of the rows, and not worth keeping either.
        wide = self.sample.resident is not None and self.features.layout.width > max(work.rows, 100)
        if scratch is None or scratch.task.features is self.features:
            if bundle := work.bundle_of(self.target):
                found = self.moments_of(bundle, inner, room if wide else work)
                return found, 1 + found.features + bundle.index(self.target)
            parts = self.target.parts if isinstance(self.target, Combination) else ()
            bundle = work.bundle_of(*(part for _, part in parts)) if parts and not wide else None
            if bundle and (shared := self.moments_of(bundle, inner)).combines:
                factors = {bundle.index(part): factor for factor, part in parts}
                return room.once((self.target, shared), lambda: shared.combined(factors)), 1 + shared.features
        found = self.moments_of((self.target,), inner, room)
        return found, 1 + found.features

    def moments_of(self, targets: tuple[Target, ...], inner: int, room: Workspace | None = None) -> Moments:
        """Cross-products with these targets, which are kept in `room`, by default for all of the group's tasks."""
        work, split = room or self.work, self.folds.split
        key = split, self.features, targets, self.arm

        def rows(batch: Batch) -> tuple[Floats, Floats, Codes, Codes]:
            values = np.concatenate([target.versions(batch) for target in targets])
            return values, self.weights(batch), split.block(batch), split.inner(batch, inner)

        def make() -> Moments:
            centres = [target.centre for target in targets for _ in range(target.count)]
            shape = split.blocks, inner
            made = moments.measure(self.sample, self.features, centres, rows, shape, work.rows, work.memory_limit)
            work.memo.setdefault((key, 1), made)
            return made

        return work.once((key, inner), make)


class Member(NamedTuple):
    """One candidate of a stack."""

    label: str
    loss: float
    weight: float


class Fitted(ABC):
    """A model for each fold of a task."""

    notes: tuple[str, ...] = ()
    kept: Mask | None = None  # (folds, columns), for a learner that selects
    members: tuple[Member, ...] = ()
    judged = True  # whether a poor out-of-fold R² calls for a warning
    splits = 1  # how many splits its predictions are averaged over
    widening = 1.0  # what choices that it made on all the rows multiply a variance by
    noise: float | None = None  # see `steadiness.noise_share`
    rivals: Callable[[Batch], Floats] | None = None  # the difference between two models that fit about equally well

    def __init__(self, task: Task) -> None:
        self.task = task
        self.token = object()  # stands for it in a batch's memo, without keeping it alive

    @abstractmethod
    def predict(self, block: Block, models: Codes) -> Floats:
        """Each row's prediction by the model numbered beside it."""

    def held_out(self, batch: Batch) -> Floats:
        """Each row's prediction by the model that did not see it."""
        return batch.once(self.token, self._held_out)

    def _held_out(self, batch: Batch) -> Floats:
        models = self.task.folds.held_out(batch)
        return piecewise(self.task.features.block(batch), lambda span, piece: self.predict(piece, models[span]))

    def held_out_at(self, batch: Batch, block: Block) -> Floats:
        """The held-out predictions, had the rows these features. The task must keep its models."""
        return self.predict(block, self.task.folds.held_out(batch))

    def disagreement(self, batch: Batch) -> Floats:
        """For each row, the difference between the predictions of the two models that follow its own."""
        return batch.once((self.token, "disagreement"), self._disagreement)

    def _disagreement(self, batch: Batch) -> Floats:
        block, folds = self.task.features.block(batch), self.task.folds
        first, second = (folds.following(batch, step) for step in (1, 2))
        return piecewise(
            block, lambda span, piece: self.predict(piece, first[span]) - self.predict(piece, second[span])
        )

    def predicted(self, batch: Batch) -> Floats:
        """The held-out predictions in the target's own units."""
        return self.task.target.offset + self.task.target.scale * self.held_out(batch)

    def unscaled_residual(self, batch: Batch) -> Floats:
        """What the held-out predictions leave, in the units that the learner saw."""
        return self.task.observed(batch) - self.held_out(batch)

    def residual(self, batch: Batch) -> Floats:
        """What the held-out predictions leave, in the target's own units."""
        residual = self.unscaled_residual(batch)
        return residual if self.task.target.scale == 1 else residual * self.task.target.scale


class Known(Fitted):
    """Predictions that need no learning."""

    judged = False

    def __init__(self, task: Task, values: float | Callable[[Batch], Floats]) -> None:
        super().__init__(task)
        self.values = values

    def predict(self, block: Block, models: Codes) -> Floats:
        assert not callable(self.values)
        return np.full(len(models), self.values)

    def _held_out(self, batch: Batch) -> Floats:
        return self.values(batch) if callable(self.values) else np.full(batch.size, self.values)

    def disagreement(self, batch: Batch) -> Floats:
        return np.zeros(batch.size)


class Sum(Fitted):
    """A constant plus a weighted sum of other fits. The first of them says what was selected and stacked."""

    def __init__(self, task: Task, parts: Sequence[tuple[float, Fitted]], constant: float = 0.0) -> None:
        super().__init__(task)
        self.parts, self.constant = parts, constant
        self.kept, self.members, self.rivals = parts[0][1].kept, parts[0][1].members, parts[0][1].rivals
        self.notes = tuple(dict.fromkeys(note for _, fit in parts for note in fit.notes))

    def _total(self, values: Callable[[Fitted], Floats]) -> Floats:
        return sum(weight * values(fit) for weight, fit in self.parts)  # type: ignore[return-value]

    def predict(self, block: Block, models: Codes) -> Floats:
        return self.constant + self._total(lambda fit: fit.predict(block, models))

    def _held_out(self, batch: Batch) -> Floats:
        return self.constant + self._total(lambda fit: fit.held_out(batch))

    def held_out_at(self, batch: Batch, block: Block) -> Floats:
        return self.constant + self._total(lambda fit: fit.held_out_at(batch, block))

    def disagreement(self, batch: Batch) -> Floats:
        return self._total(lambda fit: fit.disagreement(batch))
