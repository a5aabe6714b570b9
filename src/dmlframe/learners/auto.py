"""The default learner: a stack whose members depend on the size of the problem."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from dmlframe.learners.base import Learner
from dmlframe.learners.boosting import Boosted, Boosting, across_folds
from dmlframe.learners.linear_model import LinearModel
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.plugin import PluginLasso
from dmlframe.learners.regression import Regression
from dmlframe.learners.spline import GuardedSplineLasso
from dmlframe.learners.stack import Blend, stack, with_held_out_rows
from dmlframe.learners.task import CrossFitter, Fitted, Member, Task

FEWEST_FOR_CURVES = 50
FEWEST_FOR_TREES = 200
MOST_FOR_TREES = 50_000


@dataclass(eq=False)
class Auto(Learner):
    """A stack of lassos, a lasso on splines and products, and boosted trees, as far as the rows can support them."""

    name = "auto"

    @property
    def inner_folds(self) -> int:
        return Lasso.cv

    def cross_fit(self, task: Task) -> Fitted:
        smooth = task.fit(_Smooth())
        if task.rows < FEWEST_FOR_TREES or not task.features.layout.width:
            return smooth
        # Trees first try what the lassos left. Alone they cost far more, so they grow only if that finds much.
        crossed, on_residuals = with_held_out_rows(task), _Trees(on_residuals=True)
        probe = crossed.fit(on_residuals)
        if not isinstance(probe, Boosted):
            assert isinstance(smooth, Blend)
            smooth.members += (Member("boosted_residuals", smooth.loss, 0.0),)
            return smooth
        members = {**_lassos(task), "boosted_residuals": on_residuals}
        if probe.gain > 0.01 + 20 / task.rows:
            members["boosting"] = _Trees(on_residuals=False)
        return stack(task, members)


def _lassos(task: Task) -> dict[str, CrossFitter]:
    members: dict[str, CrossFitter] = {"lasso": Lasso()}
    if task.features.layout.width:
        members["plugin_lasso"] = _Refitted() if task.target.binary else PluginLasso()
        if task.rows >= FEWEST_FOR_CURVES:
            members["spline_lasso"] = GuardedSplineLasso()
    return members


@dataclass(frozen=True)
class _Member:
    @property
    def identity(self) -> Hashable:
        return self


@dataclass(frozen=True)
class _Refitted(_Member):
    """A logistic fit on what the linear plug-in lasso keeps. Its own line would reach 0 and 1 on ordinary rows."""

    def cross_fit(self, task: Task) -> Fitted:
        kept = task.fit(PluginLasso()).kept
        assert kept is not None
        solutions = task.each_fold(lambda fold: Regression(task, fold, logistic=True).refit(kept[fold]))
        return LinearModel(task, solutions, logistic=True, selects=True)


@dataclass(frozen=True)
class _Smooth(_Member):
    def cross_fit(self, task: Task) -> Fitted:
        return stack(task, _lassos(task))


@dataclass(frozen=True)
class _Trees(_Member):
    """Boosting on a bounded sample, tuned on the outer folds. Where it adds nothing, it is the stack of lassos."""

    on_residuals: bool

    def cross_fit(self, task: Task) -> Fitted:
        smooth = task.fit(_Smooth())
        # Fine bins place a jump exactly, which matters where the trees do all the work.
        bins = 63 if self.on_residuals else min(max(20_000 // len(task.features.layout.sources), 63), 1023)
        settings, start = Boosting(bins=bins), smooth if self.on_residuals else None
        return across_folds(task, settings, MOST_FOR_TREES, start) or smooth
