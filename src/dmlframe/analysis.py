"""A finished fit, for asking more without fitting again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

import polars as pl

from dmlframe.design.roles import Columns, Name
from dmlframe.effects.balance import balance
from dmlframe.effects.cate import cate
from dmlframe.effects.groups import group_effects
from dmlframe.effects.policy import Policy, policy
from dmlframe.effects.predictions import predictions
from dmlframe.effects.questions import level_of
from dmlframe.effects.sensitivity import sensitivity
from dmlframe.engine.fit import fit_other_rows, refit_without
from dmlframe.planning.plan import check_report
from dmlframe.report import summary
from dmlframe.report.balance import plot_balance
from dmlframe.report.charts import Chart, Rows
from dmlframe.report.curve import Cate
from dmlframe.report.discontinuity import plot_discontinuity
from dmlframe.report.overlap import plot_overlap
from dmlframe.report.residuals import plot_residuals
from dmlframe.report.sensitivity import plot_sensitivity
from dmlframe.results import details
from dmlframe.results.event_studies import with_per
from dmlframe.results.tidy import tidy
from dmlframe.results.values import Results

Frame = TypeVar("Frame")


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(Generic[Frame]):
    """What `analyze` returns. Every table inherits the fit's clusters, weights, repeats and groups."""

    _results: Results

    def __repr__(self) -> str:
        return summary.as_text(self._results)

    def _repr_html_(self) -> str:
        return summary.as_notebook(self._results)

    def tidy(self, level: float | None = None, adjust: str | None = None, joint: bool = False, per: Any = ...) -> Frame:
        """The result, as `fit` gives it.

        Args:
            level: The intervals' level. By default the fit's.
            adjust: `holm`, `bonferroni`, `bh` or `romano_wolf` adds `p_adjusted`. By default the fit's.
            joint: Whether the intervals of one method and learner cover all at once.
            per: For a `DiD`, another way to average its effects, as that estimand takes it. By default the fit's.
        """
        plan = self._results.plan
        level, adjust = plan.level if level is None else level, plan.adjust if adjust is None else adjust
        check_report(level, adjust)
        return tidy(self._results if per is ... else with_per(self._results, per), level, adjust, joint)

    def glance(self) -> Frame:
        """Diagnostics and settings, for each row of the result."""
        return details.glance(self._results)

    def splits(self) -> Frame:
        """The estimate of each repeat (where `fold` is null) and of each of its folds."""
        return details.splits(self._results)

    def selected(self) -> Frame:
        """The controls that each lasso kept for each `target`, and in what `share` of the folds."""
        return details.selected(self._results)

    def learners(self) -> Frame:
        """Each `member` of a stack for each `target`, with its out-of-fold mean squared error (`loss`) and `weight`."""
        return details.learners(self._results)

    def balance(self) -> Frame:
        """Each `control`'s standardised difference between the arms, `before` and `after` the fit's weights.

        It also gives each arm's effective size. For a continuous treatment the two columns are the control's
        correlation with the treatment, and with what partialling out leaves of it.
        """
        return balance(self._results)

    def predictions(self) -> Frame:
        """The fitted rows with their `fold`, held-out predictions, propensities and `score`, for each fit and repeat.

        `row` is the position in the frame that was analyzed. A pandas index and any `key` column come along.
        """
        return predictions(self._results)

    def group_effects(
        self,
        column: Columns,
        level: float | None = None,
        joint: bool = False,
        adjust: str | None = None,
        shrink: bool = False,
    ) -> Frame:
        """The effect in each level of a column, from this one fit. `p_equal` tests that the levels' effects are equal.

        Args:
            column: One or several columns, fixed before treatment. Null is a level.
            level: The intervals' level. By default the fit's.
            joint: Whether the intervals of one fit's levels cover all at once.
            adjust: `holm`, `bonferroni`, `bh` or `romano_wolf` adds `p_adjusted`. By default the fit's.
            shrink: Whether to add `shrunk`, each level's empirical Bayes estimate, with `shrunk_low` and `shrunk_high`.
                Those intervals cover on average over the levels, and `joint` does not change them.
        """
        adjust = self._results.plan.adjust if adjust is None else adjust
        return group_effects(self._results, column, level_of(self._results, level), joint, adjust, shrink)

    def cate(
        self,
        on: Columns,
        *,
        basis: Literal["linear", "spline"] | None = None,
        knots: int | None = None,
        learner: Any = None,
    ) -> Cate[Frame]:
        """The effect as a function of some columns: a projection with bands, or any learner's fit.

        Args:
            on: Names or selectors of columns that were fixed before treatment.
            basis: `linear`, the default, or a natural cubic `spline` in each number.
            knots: Of each spline. By default 5.
            learner: Such as `"auto"`, in place of a basis. It is the DR-learner for `ate` and the R-learner for `coef`.
                `"causal_forest"` also gives each row an interval, and takes instruments.
        """
        fitted = cate(self._results, on, basis, knots, learner)
        return Cate(**vars(replace(fitted, _fit_again=fit_other_rows)))

    def policy(
        self,
        on: Columns | Cate[Any] = None,
        *,
        budget: float | None = None,
        cost: float | str | Mapping[Any, float | str] = 0.0,
        rule: Name | pl.Expr = None,
        depth: int = 2,
        min_share: float = 0.05,
        minimize: bool = False,
    ) -> Policy[Frame]:
        """Whom to treat, by a shallow tree or a CATE's ranking, and what that is worth. It needs `estimand="ate"`.

        Args:
            on: The columns that the tree may use; or a `cate` of this analysis, to treat the rows whose predicted
                effect passes the cost by most.
            budget: The largest share of the rows to treat, by weight and within each group.
            cost: Of treating one row, in the outcome's units: a number, a column, or a dict with one for each arm.
            rule: Your own rule to value, in place of `on`: a column or an expression, Boolean or of arms' labels.
            depth: The most conditions on a path, from 1 to 4.
            min_share: The least share of the rows in a leaf.
            minimize: Whether a lower outcome is better.
        """
        return policy(self._results, on, budget, cost, rule, depth, min_share, minimize)

    def sensitivity(
        self,
        cf_y: float | Iterable[float] = 0.03,
        cf_d: float | Iterable[float] = 0.03,
        rho: float = 1.0,
        benchmark: Any = None,
        level: float | None = None,
        gain: Literal["predictions", "losses"] = "predictions",
        times: float | Iterable[float] = 1,
    ) -> Frame:
        """Bounds on the effect under an unobserved confounder, their one-sided limits, and robustness values.

        Args:
            cf_y: The share of the outcome's residual variance that the confounder explains. A list gives a grid.
            cf_d: The same for the treatment; for `ate` and `att`, the share of the Riesz representer's variance.
            rho: How closely its two effects line up. 1 is the worst case.
            benchmark: A control, or a list or dict of controls or of lists of them. Each adds a row for a confounder as
                strong as it is, with every term that is computed from it, and costs one more fit.
            level: Of each one-sided limit. By default the fit's.
            gain: Whether a benchmark is measured by the change in `predictions`, or as DoubleML does, in `losses`.
            times: How many times as much variance as each benchmark the confounder explains. A list gives a row each.
        """
        return sensitivity(
            self._results, refit_without, cf_y, cf_d, rho, benchmark, level_of(self._results, level), gain, times
        )

    def plot_balance(self, rows: Rows = None, top: int | None = 30) -> Chart:
        """A Love plot of `balance`: each control's imbalance before and after the fit's weights.

        Args:
            rows: Which fits get a panel, as positions in `tidy()`. By default the first 12.
            top: The most controls to draw, of which the least balanced are chosen. None draws all.
        """
        return plot_balance(self._results, rows, top)

    def plot_overlap(self, rows: Rows = None) -> Chart:
        """Weighted histograms of the propensity in each arm, before clipping. For `late`, the arms are those of `z`.

        Args:
            rows: Which fits get a panel, as positions in `tidy()`. By default the first 12.
        """
        return plot_overlap(self._results, rows)

    def plot_residuals(self, rows: Rows = None, bins: int = 20) -> Chart:
        """The outcome's residual against the treatment's, as weighted means in bins, with the estimate as a line.

        If no row is a `coef`, it shows the errors of each arm's outcome model against its predictions.

        Args:
            rows: Which fits get a panel, as positions in `tidy()`. By default the first 12.
            bins: The most points in a panel, or for each arm.
        """
        return plot_residuals(self._results, rows, bins)

    def plot_discontinuity(self, rows: Rows = None, bins: int = 15) -> Chart:
        """The outcome's weighted means in bins of an `RD`'s running variable, with the fitted curves and their jump.

        A fuzzy design gets a second panel, for the treatment.

        Args:
            rows: Which fits get a panel, as positions in `tidy()`. By default the first 12.
            bins: The most points on each side of the cutoff.
        """
        return plot_discontinuity(self._results, rows, bins)

    def plot_sensitivity(
        self,
        rows: Rows = None,
        rho: float = 1.0,
        benchmark: Any = None,
        level: float | None = None,
        times: float | Iterable[float] = 1,
    ) -> Chart:
        """The bounds of `sensitivity` as `cf_y` = `cf_d` grows, with the robustness value and any benchmarks marked.

        Args:
            rows: Which fits get a panel, as positions in `tidy()`. By default the first 12.
            rho: As in `sensitivity`.
            benchmark: As in `sensitivity`. Each is drawn at the equal share that gives the same bias.
            level: As in `sensitivity`.
            times: As in `sensitivity`. Each multiple of each benchmark gets a line.
        """
        level = level_of(self._results, level)
        return plot_sensitivity(self._results, refit_without, rows, rho, benchmark, level, times)
