"""An arm's outcome model under the default learner, which may borrow what the other arms' rows show."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Codes, Floats
from dmlframe.core.batches import Arm, Batch, Block, Features, Target
from dmlframe.learners.adaptive import AdaptiveSplines
from dmlframe.learners.auto import SAMPLE, Auto, has_curves
from dmlframe.learners.stack import stack
from dmlframe.learners.task import ByValue, CrossFitter, Fitted, Sum, Task

_AMPLE_ROWS = 5000  # rows in an arm that has no need to start from a larger arm's model
_AMPLE_IF_POOLED = 1000  # or so many, where the pooled splines already bring the other arms' curves


@dataclass(frozen=True)
class Borrowing(ByValue):
    """A stack of the default learner on the arm alone, and of up to two ways to borrow.

    One is a single surface for all the arms, which finds a rare jump or a steep tail that one arm barely reaches. The
    other is the largest arm's model, plus the learner on what that leaves.
    """

    arms: tuple[Arm, ...]

    def cross_fit(self, task: Task) -> Fitted:
        own, lender = task.fit(Auto()), max(self.arms, key=lambda arm: arm.rows)
        members: dict[str, CrossFitter] = {"own": Auto()}
        if pools(task):
            members["pooled"] = Pooled(self.arms)
        if task.arm != lender and task.rows < (_AMPLE_IF_POOLED if pools(task) else _AMPLE_ROWS):
            members["shifted"] = _Shifted(lender)
        if len(members) == 1:
            return own
        blend = stack(task, members)
        if pools(task):
            # Where one fits far worse than the other, their difference is mostly that one's error.
            losses, pooled = [member.loss for member in blend.members[:2]], task.fit(Pooled(self.arms))
            trust = min(losses) / max(*losses, 1e-300)
            blend.rivals = lambda batch: trust * (own.predicted(batch) - pooled.predicted(batch))
        blend.members, blend.kept = own.members, own.kept
        return blend


def pools(task: Task) -> bool:
    """Whether an arm's stack has the pooled splines. An arm that fills their sample by itself gains nothing."""
    return task.rows < SAMPLE and has_curves(task)


@dataclass(frozen=True)
class _Shifted(ByValue):
    """The default learner on the `lender` arm, plus the same on what that leaves in the task's own arm."""

    lender: Arm

    def cross_fit(self, task: Task) -> Fitted:
        lent, target = replace(task, arm=self.lender).fit(Auto()), task.target
        left = Target(target.name, lambda batch: target.versions(batch) - lent.held_out(batch), 0.0)
        return Sum(task, [(1.0, lent), (1.0, replace(task, target=left).fit(Auto()))])


@dataclass(frozen=True)
class Pooled(ByValue):
    """Adaptive splines on all the rows, with the arm as one more control. Every arm's task shares the one fit."""

    arms: tuple[Arm, ...]

    def cross_fit(self, task: Task) -> Fitted:
        features = task.work.once(("with arms", task.features, self), lambda: task.features.beside(self._dummies()))
        pooled, splines = replace(task, features=features, arm=None), AdaptiveSplines(SAMPLE)
        return _InArm(task, pooled.fit(splines), np.array([arm == task.arm for arm in self.arms[1:]], float))

    def _dummies(self) -> Features:
        names = tuple(f"[{arm.label}]" for arm in self.arms[1:])

        def dummies(batch: Batch) -> Floats:
            return np.array([arm.mask(batch) for arm in self.arms[1:]], float)

        return Features.of_numbers(names, np.zeros(len(names)), dummies)


class _InArm(Fitted):
    """A pooled model's predictions, had every row been in one arm."""

    def __init__(self, task: Task, pooled: Fitted, dummies: Floats) -> None:
        super().__init__(task)
        self.pooled, self.dummies = pooled, dummies

    def predict(self, block: Block, models: Codes) -> Floats:
        return self.pooled.predict(block.beside(Block.of(self.dummies[:, None].repeat(len(models), axis=1))), models)
