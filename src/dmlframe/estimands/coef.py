"""The coefficient of the partially linear model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError, listed
from dmlframe.design.roles import Roles
from dmlframe.equations import regressions
from dmlframe.equations.base import Context, Equation, Nuisance
from dmlframe.equations.curvature import curvature_checks
from dmlframe.equations.instruments import residuals
from dmlframe.equations.partially_linear import partially_linear
from dmlframe.estimands.base import Estimand
from dmlframe.inference.scores import Root, inverse

_UNSPLIT: dict[str, Any] = {
    "unadjusted": regressions.unadjusted,
    "ols": regressions.ols,
    "partialling_out": regressions.partialling_out,
    "double_selection": regressions.double_selection,
    "debiased_lasso": regressions.debiased_lasso,
}


@dataclass(frozen=True)
class Coef(Estimand):
    """θ in Y = θD + g(X) + U. If effects vary, it weights each row by how much its treatment varies given X."""

    name, title, treatment, instruments = "coef", "Coefficient", "regressors", "optional"
    answers = ("subsets", "projection", "signal", "sensitivity")
    takes_means = True
    in_bulk = True

    def objection(self, method: str, roles: Roles) -> str | None:
        if roles.z and method in ("double_selection", "debiased_lasso"):
            return f"method={method!r} takes no instruments. With z=, use 'partialling_out', 'ols' or 'dml2'."
        return None

    def equations(self, context: Context) -> list[Equation]:
        return [
            replace(
                each,
                screen=partial(check_variation, context, each),
                checks=curvature_checks(context, each),
                offers=partial(_offers, context, each),
            )
            for each in _UNSPLIT.get(context.method, partially_linear)(context)
        ]


def check_variation(context: Context, equation: Equation, nuisances: Mapping[str, Sequence[Nuisance]]) -> None:
    """Refuse a treatment that a learner predicts all but perfectly: only the learner's own error would be left."""
    flexible, siblings = not context.learners.d.linear, context.design.schema.siblings
    for labels, fit, nuisance in zip(equation.labels, equation.fits["d"], nuisances["d"], strict=True):
        if flexible and (controls := context.plain.formulas.get(labels["term"])):
            cause = f"{labels['term']!r} is fully explained by the controls, since it follows from {listed(controls)}"
        elif nuisance.r2 > (0.98 if fit.task.target.binary else 1 - 1e-7):
            cause = f"{nuisance.target!r} is all but fully explained by the controls (R² = {nuisance.r2:.4f})"
        else:
            continue
        remedy = (
            "Leave out any control that follows from it, and list its own square or interactions in d=. In a "
            "difference in differences, move the group and the period from x= to absorb=."
        )
        if siblings and flexible:
            remedy = f"With a named score=, the other treatments ({listed(siblings)}) are controls: use score='auto'."
        raise InapplicableError(f"{cause}: no effect is identified. {remedy}")


def _offers(context: Context, equation: Equation, root: Root, coefficient: int) -> dict[str, Any]:
    direction, treatments = context.design.rows * inverse(root.sums.squares)[coefficient], list(equation.fits["d"])
    own, labels = treatments.pop(coefficient), equation.labels[coefficient]

    def riesz(batch: Batch) -> Floats:
        representer, residual = direction @ root.score.terms(batch).instruments, root.influence(batch).residual[0]
        return np.array([residual, representer, 2 * direction[coefficient] - representer**2, np.zeros(batch.size)])

    offers: dict[str, Any] = {"riesz": riesz, "partialled": True}
    if context.method not in _UNSPLIT:
        score = "partialling_out" if context.learners.y.classifies else "doubly_robust"
        offers["facts"] = {"score": score if context.score == "auto" else context.score}
        offers["residuals"] = partial(residuals, [equation.fits["y"][0], own, *treatments])
    part = next(each for each in context.design.treatments if each.name == labels["term"])
    if part.arms and context.method != "unadjusted":  # a treatment that effects were swept out of has no arms
        pair = (0, 1 + part.contrasts.index(labels["contrast"]))
        offers |= {"chances": own.held_out, "members": partial(part.members, pair), "arms": part.titles(pair)}
    return offers
