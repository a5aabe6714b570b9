"""The estimators that fit the whole sample at once: least squares and the three lasso methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Features, Layout, Target
from dmlframe.core.moments import check_memory, slopes_from, totals
from dmlframe.equations.base import Context, Equation, labels_of, treatment_targets
from dmlframe.equations.baseline import remainder_of, restored
from dmlframe.equations.instruments import residuals
from dmlframe.equations.partially_linear import partially_linear
from dmlframe.inference.scores import Partialled, Terms
from dmlframe.learners.linear_model import LinearModel
from dmlframe.learners.penalised import OLS, Lasso
from dmlframe.learners.regression import Regression
from dmlframe.learners.task import Fitted

# A control that is picked for fitting the outcome's noise has a t² near 4, so it hides three more rows' error than
# the final regression counts.
_SEARCH_COST = 3
_NO_CONTROLS = Features.of_numbers((), (), lambda batch: np.empty((0, batch.size)))


def _whole(context: Context) -> Context:
    return replace(context.unsplit(), score="partialling_out", propensity=None)


def unadjusted(context: Context) -> list[Equation]:
    return ols(replace(context, design=replace(context.design, controls=_NO_CONTROLS)))


def ols(context: Context, columns: Mask | None = None) -> list[Equation]:
    """Least squares on the controls, or on some `columns` of them; two-stage least squares with instruments."""
    context = _whole(context).unsplit(OLS() if columns is None else _Restricted(tuple(np.flatnonzero(columns))))
    fitted = context.fit("d", treatment_targets(context.design)[0])
    assert isinstance(fitted, LinearModel)
    return partially_linear(context, *_projection(fitted, columns))


def partialling_out(context: Context) -> list[Equation]:
    return partially_linear(_whole(context))


def double_selection(context: Context) -> list[Equation]:
    """Least squares on the controls that either lasso keeps."""
    learner = context.learners.y
    if context.score == "auto" and isinstance(learner, Lasso) and learner.penalty is None:
        return _tuned_selection(_whole(context))
    context, equations = _whole(context), []
    for lassos in partially_linear(context):
        kept = _kept(context, [*lassos.fits["y"], *lassos.fits["d"]])
        alone = replace(context, design=replace(context.design, outcomes=(lassos.outcome,)))
        equations.append(replace(ols(alone, kept)[0], fits=lassos.fits))
    return equations


def _tuned_selection(context: Context) -> list[Equation]:
    """Double selection whose second lasso sees Y − θ₀D, with θ₀ from least squares on what the first keeps.

    A cross-validated lasso keeps controls for their noise too. On Y itself that noise holds θ times the treatment's,
    so it would keep just those that shrink the estimate.
    """
    design, targets = context.design, treatment_targets(context.design)
    treatments = context.together([partial(context.fit, "d", target) for target in targets])
    first = _kept(context, treatments)

    def equation(outcome: Target) -> Equation:
        alone = replace(context, design=replace(design, outcomes=(outcome,)))
        (pilot,) = ols(alone, first)
        sums = context.work.sample.reduce(pilot.score.sums)
        slopes = slopes_from(sums.jacobian, sums.moment) * [target.scale / outcome.scale for target in targets]
        baseline = context.fit("y", remainder_of(outcome, slopes, treatments))
        lasso, both = restored(context, outcome, baseline, slopes, treatments), first | _kept(context, [baseline])
        added = int((both & ~first).sum()) / max(design.rows - int(both.sum()), 1)
        lasso.widening = min(1 + _SEARCH_COST * added, 2.0)
        return replace(ols(alone, both)[0], fits={"y": [lasso], "d": treatments, "z": []})

    return [equation(outcome) for outcome in design.outcomes]


def _kept(context: Context, lassos: Sequence[Fitted]) -> Mask:
    return np.array([fit.kept for fit in lassos]).max(axis=(0, 1)) | context.design.controls.unpenalised


def debiased_lasso(context: Context) -> list[Equation]:
    """θ = b + v'e / v'D, with b and e from a lasso of Y on (D, X), and v from a linear lasso of D on X."""
    context = _whole(context)
    design, targets = context.design, treatment_targets(context.design)
    scales = np.array([[target.scale] for target in targets])
    names, centres = [target.name for target in targets], [target.centre for target in targets]
    treatments = Features.of_numbers(names, centres, lambda batch: [target.values(batch) for target in targets])
    features = context.work.once(("debiased", design.controls), lambda: treatments.beside(design.controls))
    nodewise = [_linear_fit(context, "d", target, design.controls) for target in targets]

    def equation(outcome: Target) -> Equation:
        lasso = _linear_fit(context, "y", outcome, features)
        assert isinstance(lasso, LinearModel)
        slopes = lasso.coefs[0, 1 : 1 + len(targets)] * outcome.scale

        def terms(batch: Batch) -> Terms:
            centred = treatments.block(batch).numbers - treatments.layout.centre[:, None]
            return Terms(lasso.residual(batch) + slopes @ centred, centred * scales, residuals(nodewise, batch))

        return Equation(
            outcome, labels_of(context), context.scored(terms), context.folds, {"y": [lasso], "d": nodewise}
        )

    return [equation(outcome) for outcome in design.outcomes]


def _linear_fit(context: Context, role: str, target: Target, features: Features) -> Fitted:
    learner = getattr(context.learners, role)
    if target.binary and getattr(learner, "logistic", False):
        learner = replace(learner, logistic=False)
    return context.task(role, target, features=features).fit(learner)


class _Restricted(OLS):
    """Least squares on some of the columns."""

    def __init__(self, columns: tuple[int, ...]) -> None:
        self.columns = columns

    @property
    def identity(self) -> tuple[type, tuple[int, ...]]:
        return _Restricted, self.columns

    def offered(self, layout: Layout) -> Mask:
        return np.isin(np.arange(layout.width), self.columns)


def _projection(fitted: LinearModel, offered: Mask | None) -> tuple[int, Callable[[Batch], Floats], Partialled]:
    """The rank of the constant and the controls, each row's leverage in a regression on them, and their span."""
    features, layout = fitted.task.features, fitted.task.features.layout
    regression = Regression(fitted.task, 0)
    columns = np.append(0, 1 + np.flatnonzero(np.isfinite(regression.spread) & (True if offered is None else offered)))
    check_memory(40.0 * len(columns) * layout.width, fitted.task.work.memory_limit, layout)
    products = totals(regression.gram, columns)[:, columns]
    size = np.sqrt(products.diagonal())
    values, vectors = np.linalg.eigh(products / np.outer(size, size))
    spanned = values > 1e-11
    whiten = np.zeros((1 + layout.width, spanned.sum()))
    whiten[columns] = vectors[:, spanned] / np.sqrt(values[spanned]) / size[:, None]
    used = np.flatnonzero(whiten[1 : 1 + len(layout.names)].any(axis=1))
    dense = np.append(0, 1 + used)
    with_dense, between = whiten[dense] @ whiten.T, whiten @ whiten.T if layout.levels else None

    def leverage(batch: Batch) -> Floats:
        block = features.block(batch)
        rows = np.ones((len(dense), batch.size))
        np.subtract(block.numbers[used], layout.centre[used, None], out=rows[1:])
        pulls = with_dense[:, dense] @ rows
        ones = block.codes + layout.first[:, None]
        for level in ones:
            pulls += 2 * with_dense[:, level]
        total = np.einsum("ji,ji->i", pulls, rows)
        if between is not None:
            total += sum(between[level, other] for level in ones for other in ones)
        return total * batch.weights

    def spelled_out(batch: Batch) -> Floats:
        rows = np.vstack([np.ones(batch.size), layout.dense(features.block(batch))])
        rows[1 : 1 + len(layout.names)] -= layout.centre[:, None]
        return rows

    return int(spanned.sum()), leverage, Partialled(spelled_out, whiten)
