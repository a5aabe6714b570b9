"""The stand-in for a learner where the columns are residuals already."""

from __future__ import annotations

from dataclasses import dataclass

from dmlframe.learners.base import Learner
from dmlframe.learners.task import Fitted, Known, Task


@dataclass(eq=False)
class Given(Learner):
    name = "given"
    linear = True

    def cross_fit(self, task: Task) -> Fitted:
        """Predicts zero, in the column's own units."""
        return Known(task, -task.target.offset / task.target.scale)
