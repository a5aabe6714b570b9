"""A small arm's outcome model, which may start from a larger arm's."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from dmlframe.core.batches import Arm, Target
from dmlframe.learners.base import Learner
from dmlframe.learners.stack import stack
from dmlframe.learners.task import Fitted, Sum, Task


@dataclass(frozen=True)
class Borrowing:
    """A stack of the learner on the arm alone, and of the lender's model plus the learner on what that leaves."""

    learner: Learner
    lender: Arm

    @property
    def identity(self) -> Hashable:
        return type(self).__name__, self.learner.identity, self.lender

    def cross_fit(self, task: Task) -> Fitted:
        own = task.fit(self.learner)
        blend = stack(task, {"own": self.learner, "borrowed": _Shifted(self.learner, self.lender)})
        blend.members, blend.kept = own.members, own.kept
        return blend


class _Shifted(Borrowing):
    def cross_fit(self, task: Task) -> Fitted:
        lent, target = replace(task, arm=self.lender).fit(self.learner), task.target
        left = Target(target.name, lambda batch: target.versions(batch) - lent.held_out(batch), 0.0)
        return Sum(task, [(1.0, lent), (1.0, replace(task, target=left).fit(self.learner))])
