"""Least squares and the cross-validated members of the lasso family."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from dmlframe.core.arrays import Mask
from dmlframe.core.batches import Layout
from dmlframe.core.errors import InapplicableError, check_number, one_of
from dmlframe.learners.base import Learner
from dmlframe.learners.linear_model import LinearModel, Solution
from dmlframe.learners.logistic_folds import side_by_side
from dmlframe.learners.regression import Regression
from dmlframe.learners.solver import Penalty, plain_lasso
from dmlframe.learners.task import Task


@dataclass(eq=False)
class OLS(Learner):
    """Least squares, for a 0/1 target too. Collinear columns are dropped."""

    name = "ols"
    linear = True
    _logit: ClassVar[bool] = False

    def offered(self, layout: Layout) -> Mask:
        return np.ones(layout.width, bool)

    def cross_fit(self, task: Task) -> LinearModel:
        logistic, offered = self._logit and task.target.binary, self.offered(task.features.layout)
        width = int(offered.sum()) - len(task.features.layout.levels)
        if width + 2 >= (rows := round(task.rows * task.folds.training.mean())):
            raise InapplicableError(
                f"Least squares cannot fit {width:,} controls on {rows:,} rows. Use a lasso learner or method."
            )
        if not (solutions := side_by_side(task) if logistic and offered.all() else None):
            task.moments()
            solutions = task.each_fold(lambda fold: Regression(task, fold, logistic).refit(offered))
        return LinearModel(task, solutions, logistic, selects=False)


@dataclass(eq=False)
class Linear(OLS):
    """Least squares, or unpenalised logistic regression for a 0/1 target."""

    name = "linear"
    _logit = True


@dataclass(eq=False)
class Lasso(Learner):
    """Minimises RSS/2n + penalty·‖β‖₁ on standardised columns, or half the mean deviance for a 0/1 target.

    Attributes:
        penalty: λ on glmnet's scale. By default it is the one of least cross-validated loss.
        cv: Inner folds, within each training set.
        tune: "fold" chooses λ in each training set; "once" chooses it on the whole sample.
        penalties: How many values of λ to try.
        logistic: Whether a 0/1 target gets a logistic fit.
    """

    name = "lasso"
    linear = True
    selects = True

    penalty: float | None = None
    cv: int = 10
    tune: str = "fold"
    penalties: int = 100
    logistic: bool = True

    def check(self) -> None:
        check_number("penalty", self.penalty, 0, optional=True)
        check_number("cv", self.cv, 2, 100, whole=True)
        check_number("penalties", self.penalties, 2, 10_000, whole=True)
        one_of("tune=", self.tune, ("fold", "once"))

    @property
    def inner_folds(self) -> int:
        return self.cv if self.penalty is None else 1

    def _share(self) -> float:
        return 1.0

    def _solve(self, regression: Regression, penalty: Penalty) -> Solution:
        return regression.solve(regression.standard_loadings(), penalty)

    def cross_fit(self, task: Task) -> LinearModel:
        logistic = self.logistic and task.target.binary

        def fit(task: Task, value: float | None) -> list[Solution]:
            if type(self) is Lasso and not logistic and task.moments(self.inner_folds)[0].entries is None:
                return plain_lasso(task, Penalty(value, count=self.penalties), self.inner_folds)

            def one(fold: int) -> Solution:
                regression = Regression(task, fold, logistic, self.inner_folds)
                unit = regression.target_spread if self.penalty is None and not logistic else 1.0
                return self._solve(regression, Penalty(value, self._share(), self.penalties, unit))

            task.moments(self.inner_folds)
            return task.each_fold(one)

        once = self.penalty is None and self.tune == "once"
        return LinearModel(
            task, fit(task, fit(task.whole(), None)[0].penalty if once else self.penalty), logistic, self.selects
        )


@dataclass(eq=False)
class PostLasso(Lasso):
    """A lasso, then a fit without penalty on the columns that it kept. Takes the settings of `Lasso`."""

    name = "post_lasso"

    def _solve(self, regression: Regression, penalty: Penalty) -> Solution:
        lasso = super()._solve(regression, penalty)
        return regression.refit(lasso.coefs[1:] != 0)._replace(penalty=lasso.penalty)


@dataclass(eq=False)
class AdaptiveLasso(Lasso):
    """A lasso that divides each column's penalty by its size in a first, cross-validated lasso (Zou 2006)."""

    name = "adaptive_lasso"

    @property
    def inner_folds(self) -> int:
        return self.cv

    def _solve(self, regression: Regression, penalty: Penalty) -> Solution:
        first = np.abs(super()._solve(regression, replace(penalty, value=None)).coefs[1:])
        # On standardised columns both the coefficient and its first size carry the spread, which cancels.
        loadings = np.divide(1, first, out=np.full(len(first), np.inf), where=first > 0)
        return regression.solve(np.where(regression.task.features.unpenalised, 0.0, loadings), penalty)


@dataclass(eq=False)
class Ridge(Lasso):
    """Minimises RSS/2n + penalty/2·‖β‖² on standardised columns. Takes the settings of `Lasso`."""

    name = "ridge"
    selects = False

    def _share(self) -> float:
        return 0.0


@dataclass(eq=False)
class ElasticNet(Lasso):
    """Minimises RSS/2n + penalty·(l1_ratio·‖β‖₁ + (1 − l1_ratio)/2·‖β‖²). Takes the settings of `Lasso` too.

    When the penalty is tuned, the target is standardised as well, as in glmnet, so that its units do not matter.
    """

    name = "elastic_net"

    l1_ratio: float = 0.5

    def check(self) -> None:
        super().check()
        check_number("l1_ratio", self.l1_ratio, 0, 1)

    def _share(self) -> float:
        return float(self.l1_ratio)
