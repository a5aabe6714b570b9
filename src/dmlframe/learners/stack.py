"""Learners that combine others, from their out-of-fold predictions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dmlframe.core.arrays import Codes, Floats
from dmlframe.core.batches import Batch, Block
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds
from dmlframe.core.memory import hand_back
from dmlframe.learners.base import Learner
from dmlframe.learners.names import labelled
from dmlframe.learners.task import CrossFitter, Fitted, Member, Sum, Task

_EDGE = 1e-6  # how near a probability may come to 0 or 1
_RIDGE = 1e-6  # shares the weight evenly between members that agree, where rounding would otherwise decide


@dataclass(eq=False)
class Stack(Learner):
    """Short-stacking: the average of the members, with non-negative weights, of least out-of-fold squared error.

    Attributes:
        learners: Names, learners or scikit-learn estimators; a dict also labels them.
    """

    name = "stack"

    learners: Sequence[Any] | Mapping[str, Any]

    def check(self) -> None:
        if not labelled(self.learners):
            raise DMLError(f"{type(self).__name__} needs at least one learner.")

    def checked_copy(self) -> Self:
        return replace(super().checked_copy(), learners=labelled(self.learners))

    @property
    def inner_folds(self) -> int:
        return max(member.inner_folds for member in labelled(self.learners).values())

    @property
    def classifies(self) -> bool:
        return any(member.classifies for member in labelled(self.learners).values())

    @property
    def takes_missing(self) -> bool:
        return all(member.takes_missing for member in labelled(self.learners).values())

    @property
    def identity(self) -> Hashable:
        return type(self), tuple((label, member.identity) for label, member in labelled(self.learners).items())

    @property
    def label(self) -> str:
        return f"{self.name}({', '.join(labelled(self.learners))})"

    def cross_fit(self, task: Task) -> Fitted:
        return stack(task, labelled(self.learners), best_only=isinstance(self, Best))


@dataclass(eq=False)
class Best(Stack):
    """The member of least out-of-fold squared error, for each target. Takes the settings of `Stack`."""

    name = "best"


def with_held_out_rows(task: Task) -> Task:
    """The task with folds, since even one model for all the rows needs them to compare its members on."""
    return (
        task
        if task.folds.count > 1
        else task.work.once(("crossed", task), lambda: replace(task, folds=Folds.crossed(task.folds.split)))
    )


def stack(task: Task, members: Mapping[str, CrossFitter], best_only: bool = False) -> Blend:
    """Cross-fit every member, and average them with the weights of least out-of-fold squared error."""
    crossed = with_held_out_rows(task)

    def fit_member(member: CrossFitter) -> Fitted:
        hand_back(task.work.rows)  # each member's arrays would otherwise come on top of what the last one freed
        return crossed.fit(member)

    fits = task.sample.sharing_passes(*(partial(fit_member, member) for member in members.values()))

    def summarise(batch: Batch) -> tuple[Floats, float]:
        errors = np.array([_bounded(task, fit.held_out(batch)) for fit in fits]) - crossed.observed(batch)
        weights = task.weights(batch)
        return (errors * weights) @ errors.T, float(weights.sum())

    products, mass = task.sample.reduce(summarise)
    losses = products.diagonal() / mass
    weights = np.eye(len(fits))[(losses <= losses.min() * (1 + 1e-10)).argmax()] if best_only else _mixture(products)
    used = [(weight, task.fit(member)) for weight, member in zip(weights, members.values(), strict=True) if weight > 0]
    table = (Member(*row) for row in zip(members, losses * task.target.scale**2, weights, strict=True))
    blend = Blend(task, used, tuple(table), float(weights @ products @ weights) / mass * task.target.scale**2)
    blend.member_tokens = tuple(fit.token for fit in fits)
    blend.kept = next((fit.kept for fit in fits if fit.kept is not None and crossed is task), None)
    return blend


def forget_members(blend: Blend, inner: Blend) -> None:
    """Keep a stack's own held-out predictions, in place of a column for each member and for a stack `inner` to it.

    The members must have kept their models, from which they would predict again if they were asked.
    """
    tokens = {*blend.member_tokens, inner.token} - {blend.token}

    def replace_them(batch: Batch) -> None:
        blend.held_out(batch)
        for token in tokens:
            batch.memo.pop(token, None)

    blend.task.sample.each(replace_them, blend.task.sample.resident or ())
    hand_back(blend.task.work.rows)


def _mixture(products: Floats) -> Floats:
    """Minimise w'·products·w over w ≥ 0 with Σw = 1, which keeps predictions in step with the target's origin."""
    size = np.sqrt(products.diagonal())
    if size.min() == 0:
        return np.eye(len(size))[size.argmin()]
    if len(size) == 2:
        return mixture_of_two(products)
    from scipy.optimize import nnls

    # With u = size·w, the solution is in proportion to that of: minimise u'Cu/2 − u'(1/size) over u ≥ 0.
    root = np.linalg.cholesky(products / np.outer(size, size) + _RIDGE * np.eye(len(size)))
    weights = nnls(root.T, np.linalg.solve(root, size.min() / size))[0] / size
    return weights / weights.sum()


def mixture_of_two(products: Floats) -> Floats:
    """The same for two members with some error, in closed form. Any leading axes are separate problems."""
    weights = np.maximum(products.diagonal(0, -1, -2)[..., ::-1] * (1 + _RIDGE) - products[..., 0, 1:], 0)
    return weights / weights.sum(axis=-1, keepdims=True)


def _bounded(task: Task, predictions: Floats) -> Floats:
    return predictions.clip(_EDGE, 1 - _EDGE) if task.target.binary else predictions


class Blend(Sum):
    """A stack's members, each kept within 0 and 1 if the target is."""

    member_tokens: tuple[object, ...] = ()  # under which batches remember the members' predictions

    def __init__(
        self, task: Task, parts: Sequence[tuple[float, Fitted]], members: tuple[Member, ...], loss: float
    ) -> None:
        super().__init__(task, parts)
        self.members, self.loss = members, loss

    def predict(self, block: Block, models: Codes) -> Floats:
        return self._total(lambda fit: _bounded(self.task, fit.predict(block, models)))

    def _held_out(self, batch: Batch) -> Floats:
        return self._total(lambda fit: _bounded(self.task, fit.held_out(batch)))

    def held_out_at(self, batch: Batch, block: Block) -> Floats:
        return self._total(lambda fit: _bounded(self.task, fit.held_out_at(batch, block)))
