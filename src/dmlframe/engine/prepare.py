"""One group's rows, checked, encoded and split: ready for any model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmlframe.batches import Target
from dmlframe.design import limits
from dmlframe.design.absorb import Within, within
from dmlframe.design.build import Design, build
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.splitting import check_folds, identify_rows, make_folds
from dmlframe.engine.plan import Plan
from dmlframe.errors import DMLError, listed
from dmlframe.folds import Folds, salt
from dmlframe.inference.sandwich import Sandwich
from dmlframe.learners.regression import Regression
from dmlframe.learners.task import Task, Workspace
from dmlframe.models.base import Context, Learners
from dmlframe.moments import totals
from dmlframe.samples import Sample

_COPY, _SPANNED = 1e-8, 1e-11  # unexplained shares of variance below which a target is one control, or a sum of them
_ROUNDED_COPY = 1e-4  # only a warning, since last period's outcome can come this close
_WIDEST_CHECK = 500


@dataclass(frozen=True, eq=False)
class Prepared:
    plan: Plan
    design: Design
    within: Within | None
    work: Workspace
    sandwich: Sandwich

    def contexts(self, repeat: int, learners: list[Learners]) -> tuple[list[Context], tuple[str, ...]]:
        """A context for each choice of learners on one repeat's folds, and any notes on those folds."""
        plan, design = self.plan, self.design
        folds = make_folds(design, plan.folds, plan.seed, repeat)
        if folds.count == 1:
            plan.check_unsplit()
        learns = not plan.given and any(request.crossed for request in plan.requests)
        checks = [lambda: check_folds(design, folds)] if learns else []
        fitted = design if self.within is None else self.within.design
        if repeat == 0 and not plan.given:
            inner = max(each.inner_folds for chosen in learners for each in chosen)
            checks.append(lambda: _check_identified(fitted, self.work, folds, inner))
        notes = tuple(note for found in design.sample.sharing_passes(*checks) for note in found)
        options = salt(plan.seed, repeat), self.within, plan.score, plan.propensity, plan.clip
        return [Context(fitted, self.work, folds, chosen, *options) for chosen in learners], notes


def prepare(raws: Sample[Raw], schema: Schema, profile: Profile, plan: Plan) -> Prepared:
    limits.check_values(schema, profile)
    limits.check_rows(schema, profile)
    design = build(raws, schema, profile)
    limits.check_members(design)
    if not plan.given:
        design = identify_rows(design)
    swept = within(design, plan.bytes_allowed) if schema.roles.absorb else None
    clusters = tuple(len(keyed.ids) for keyed in design.clusters)
    targets = (design if swept is None else swept.design).targets
    work = Workspace(design.sample, design.rows, targets, bool(clusters), plan.max_train_rows, plan.bytes_allowed)
    return Prepared(plan, design, swept, work, Sandwich(plan.vcov, design.rows, clusters))


def _check_identified(design: Design, work: Workspace, folds: Folds, inner: int) -> tuple[str, ...]:
    """Refuse a target that the controls reproduce. No learner would show it reliably: each leaves some noise."""
    layout = design.controls.layout
    if not layout.width:
        return ()
    task = Task(work, folds.whole, design.controls, design.targets[0], 0)
    moments, first = task.moments(inner)
    gram = moments.gram(folds.whole.training[0])
    used, mass = first + len(design.targets), gram.sums[-1, 0]
    columns = np.arange(first, used)
    products = totals(gram, np.arange(used) if moments.summed and layout.width <= _WIDEST_CHECK else columns)[:, :used]
    means, spread = gram.sums[-1, :used] / mass, gram.spread[:used]
    rows = slice(used - len(products), None)
    correlations = (products / mass - means[rows, None] * means) / spread[rows, None] / spread
    left = 1 - correlations[-len(columns) :, 1:first] ** 2
    if left.min() < _COPY:
        target, control = np.unravel_index(left.argmin(), left.shape)
        raise DMLError(
            f"Control {layout.columns[control][1]!r} is a copy of {design.targets[target].name!r}, up to its units. "
            "Leave it out of x=."
        )
    if len(products) > len(columns) and design.rows > 1.5 * layout.width + 10:
        # A cheap screen: a slight ridge lets one factorisation go through collinear controls.
        np.fill_diagonal(correlations, 1 + 1e-9)
        unexplained = np.linalg.cholesky(correlations[1:, 1:])[first - 1 :, first - 1 :]
        for target, share in zip(design.targets, np.square(unexplained).sum(axis=1), strict=True):
            if share < 1e-5:
                _refuse_if_spanned(Task(work, folds.whole, design.controls, target, 0), target)
    return tuple(
        f"Control {layout.columns[shares.argmin()][1]!r} is all but a copy of {outcome.name!r} "
        f"(R² = {1 - shares.min():.6f}). If it was worked out from the outcome, leave it out of x=."
        for outcome, shares in zip(design.outcomes, left, strict=False)
        if shares.min() < _ROUNDED_COPY
    )


def _refuse_if_spanned(task: Task, target: Target) -> None:
    regression, layout = Regression(task, 0), task.features.layout
    solution = regression.refit(np.ones(layout.width, bool))
    if regression.squared_error(solution) < _SPANNED * regression.target_spread**2:
        sizes = np.abs(solution.coefs[1:]) * np.where(np.isfinite(regression.spread), regression.spread, 0)
        names = dict.fromkeys(
            layout.columns[column][1] for column in np.flatnonzero(sizes > 1e-4 * regression.target_spread)
        )
        raise DMLError(f"{target.name!r} is fully explained by the controls {listed(names)}: no effect is identified.")
