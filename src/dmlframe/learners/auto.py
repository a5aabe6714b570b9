"""The default learner: a stack whose members depend on the size of the problem, and on whether lines will do."""

from __future__ import annotations

from dataclasses import dataclass

from dmlframe.learners.adaptive import AdaptiveSplines, has_few_variables
from dmlframe.learners.base import Learner
from dmlframe.learners.bends import Nonlinearity, nonlinearity_left
from dmlframe.learners.boosting import Boosted, Boosting, boost_all_folds
from dmlframe.learners.cell_means import CellMeans
from dmlframe.learners.kernel_ridge import KernelRidge
from dmlframe.learners.linear_model import LinearModel
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.plugin import PluginLasso
from dmlframe.learners.regression import Regression
from dmlframe.learners.spline import GuardedSplineLasso
from dmlframe.learners.stack import Blend, forget_members, stack, with_held_out_rows
from dmlframe.learners.task import ByValue, CrossFitter, Fitted, Member, Task

FEWEST_FOR_CURVES = 50
FEWEST_FOR_TREES = 200
SAMPLE = 50_000  # rows that splines and trees train on, since cross-products do not serve them
_MANY_VALUES = 40_000  # rows times columns
_SAVED_TREES = 600  # keeps a model file under 2 MB; only a signal with next to no noise asks for more
_AMPLE = 100_000  # rows on which, at 1,000 to a column, a lasso shrinks too little for a refit to gain


@dataclass(eq=False)
class Auto(Learner):
    """A stack of lassos, splines and boosted trees, as far as the rows call for them and can support them."""

    name = "auto"

    @property
    def inner_folds(self) -> int:
        return Lasso.cv

    def cross_fit(self, task: Task) -> Fitted:
        smooth = task.fit(_Smooth())
        assert isinstance(smooth, Blend)
        fit = self._with_trees(task, smooth)
        if task.rows > SAMPLE and task.folds.count > 1 and task.sample.resident is not None:
            forget_members(fit, smooth)
        return CellMeans(fit) if task.work.pieces else fit

    def _with_trees(self, task: Task, smooth: Blend) -> Blend:
        """The `smooth` stack, or a stack of its members and boosted trees if those add something."""
        # Trees may find something in a category's rare levels, which the test for curves does not see.
        calls_for_trees = task.features.layout.levels or _nonlinearity(task) == Nonlinearity.CLEAR
        if task.rows < FEWEST_FOR_TREES or not calls_for_trees:
            return smooth
        # Trees first try what the others left. Alone they cost far more, so they grow only if that finds much.
        crossed, on_residuals = with_held_out_rows(task), _Trees(on_residuals=True)
        probe = crossed.fit(on_residuals)
        if not isinstance(probe, Boosted):
            smooth.members += (Member("boosted_residuals", smooth.loss, 0.0),)
            return smooth
        members = {**_smooth_members(task), "boosted_residuals": on_residuals}
        if probe.gain > 0.01 + 20 / task.rows:
            members["boosting"] = _Trees(on_residuals=False)
        return stack(task, members)


def _nonlinearity(task: Task) -> Nonlinearity:
    """What a lasso leaves. Where the controls are too many to test, the members screen for themselves."""
    if task.rows < FEWEST_FOR_CURVES or not task.features.layout.width:
        return Nonlinearity.NONE
    return _left_by(task, Lasso()) if has_few_variables(task) else Nonlinearity.CLEAR


def _left_by(task: Task, learner: CrossFitter) -> Nonlinearity:
    fit = with_held_out_rows(task).fit(learner)
    return task.work.once(("bend", fit), lambda: nonlinearity_left(fit, SAMPLE))


def has_curves(task: Task) -> bool:
    """Whether the rows call for adaptive splines, and can support them."""
    return task.rows >= FEWEST_FOR_TREES and has_few_variables(task) and _nonlinearity(task) == Nonlinearity.CLEAR


def _smooth_members(task: Task) -> dict[str, CrossFitter]:
    """Every member that the rows call for, other than trees."""
    members: dict[str, CrossFitter] = {"lasso": Lasso()}
    width, binary = task.features.layout.width, task.target.binary
    if width and not (binary and task.rows > max(_AMPLE, 1000 * width)):
        members["plugin_lasso"] = _PluginLogit() if binary else PluginLasso()
    curves: dict[str, CrossFitter] = {}
    if has_curves(task):
        curves["adaptive_splines"] = splines = AdaptiveSplines(SAMPLE)
        if not binary:
            curves["kernel_ridge"] = KernelRidge(splines)
    # On many values the spline lasso costs more than all the others, so it joins only if the splines left something.
    if _left_by(task, splines) if curves and task.rows * width > _MANY_VALUES else _nonlinearity(task):
        members["spline_lasso"] = GuardedSplineLasso()
    return members | curves


@dataclass(frozen=True)
class _PluginLogit(ByValue):
    """A logistic fit on what the linear plug-in lasso keeps. Its own line would reach 0 and 1 on ordinary rows."""

    def cross_fit(self, task: Task) -> Fitted:
        kept = task.fit(PluginLasso()).kept
        assert kept is not None
        solutions = task.each_fold(lambda fold: Regression(task, fold, logistic=True).refit(kept[fold]))
        return LinearModel(task, solutions, logistic=True, selects=True)


@dataclass(frozen=True)
class _Smooth(ByValue):
    """The stack without trees."""

    def cross_fit(self, task: Task) -> Fitted:
        return stack(task, _smooth_members(task))


@dataclass(frozen=True)
class _Trees(ByValue):
    """Boosting on a sample, tuned on the outer folds. Where it adds nothing, it is the stack of the others."""

    on_residuals: bool

    def cross_fit(self, task: Task) -> Fitted:
        smooth = task.fit(_Smooth())
        # Fine bins place a jump exactly, which matters where the trees do all the work.
        bins = 63 if self.on_residuals else min(max(20_000 // len(task.features.layout.sources), 63), 1023)
        settings = Boosting(_SAVED_TREES if task.may_be_saved else Boosting.trees, bins=bins)
        start = smooth if self.on_residuals else None
        # A fixed sample would leave a fixed bias, however many rows there were.
        affordable = task.work.memory_limit / (4 * (24 * len(task.features.layout.sources) + 500))
        most = max(int(min(task.rows / 5, affordable)), SAMPLE) if _nonlinearity(task) == Nonlinearity.CLEAR else SAMPLE
        return boost_all_folds(task, settings, most, start) or smooth
