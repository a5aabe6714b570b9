"""The default learner: a stack whose members depend on the size of the problem."""

from __future__ import annotations

from dataclasses import dataclass

from dmlframe.learners.base import Learner
from dmlframe.learners.boosting import Boosting
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.spline import SplineLasso
from dmlframe.learners.stack import stack
from dmlframe.learners.task import Fitted, Task


@dataclass(eq=False)
class Auto(Learner):
    """A stack of lassos, a lasso on splines and products, and boosted trees."""

    name = "auto"

    @property
    def inner_folds(self) -> int:
        return 10

    def cross_fit(self, task: Task) -> Fitted:
        return stack(task, {"lasso": Lasso(), "spline_lasso": SplineLasso(), "boosting": Boosting()})
