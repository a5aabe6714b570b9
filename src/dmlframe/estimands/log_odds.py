"""The coefficient of the logistic partially linear model (Liu, Zhang and Zhou 2021)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import InapplicableError
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.roles import Roles
from dmlframe.equations.base import Context, Equation, Nuisance, Own, labels_of, refused
from dmlframe.equations.conditional_logit import within_levels
from dmlframe.equations.events import shortfall_of_events, values_of
from dmlframe.equations.leftovers import arm_correlations
from dmlframe.equations.logistic import Logistic, fit_logistic
from dmlframe.equations.odds import learn_odds
from dmlframe.estimands.base import Estimand
from dmlframe.estimands.coef import check_variation
from dmlframe.inference.scores import Noise, Root, Score, Terms
from dmlframe.learners.task import Fitted, Known


@dataclass(frozen=True)
class LogOdds(Estimand):
    """θ in P(Y = 1) = expit(θD + g(X)): a unit of D multiplies the odds by exp(θ), among rows with equal controls."""

    name, title, treatment = "log_odds", "Log odds ratio", "regressors"

    def objection(self, method: str, roles: Roles) -> str | None:
        if roles.z:
            return "estimand='log_odds' uses no instrument. With z=, use estimand='late' or 'coef'."
        if roles.absorb:
            return (
                "estimand='log_odds' takes no absorb=, since fixed effects cannot be swept out of a logistic model. "
                "Move the column to x= as a category, or use estimand='coef'."
            )
        return super().objection(method, roles)

    def equations(self, context: Context) -> list[Equation]:
        return context.work.sample.each(partial(_attempt, context), context.plain.outcomes)


def _attempt(context: Context, outcome: Target) -> Equation:
    """One outcome's refusal leaves the others their estimates."""
    try:
        return _equation(context, outcome)
    except InapplicableError as error:
        labels, cause = labels_of(context), str(error)

    def nothing(batch: Batch) -> Terms:
        return Terms(np.zeros(batch.size), *np.zeros((2, len(labels), batch.size)))

    return refused(Equation(outcome, labels, Score(nothing), context.folds), cause)


def _equation(whole: Context, outcome: Target) -> Equation:
    context, within = whole, whole.within
    if within is not None:  # the learners do without the thin levels, which the last regression takes
        controls = whole.work.once(("levels", within), within.levels)
        context = replace(whole, design=replace(within.plain, controls=controls), within=None)
    withheld, odds = shortfall_of_events(context, outcome), learn_odds(context, outcome)
    fits = {"y": [odds.outcome], "d": list(odds.treatments)}
    # Each fit is judged with the weights that it was learned with.
    jobs = (partial(Nuisance.measured, fit) for fit in fits["y"] + fits["d"])
    chance, *centres = context.work.sample.sharing_passes(*jobs)
    nuisances = {"y": [chance], "d": centres}
    model = fit_logistic(odds, recalibrates=context.score == "auto")
    model = model if within is None else within_levels(model, within)
    if withheld is None and model.misses < FEWEST_IN_ARM:
        withheld = (
            f"The treatment and the controls tell {outcome.name!r} for certain in all but a few rows, so the log odds "
            "ratio may be infinite. Leave out any control that follows from the outcome."
        )
    score = whole.scored(model.terms, others=len(model.coefs) - model.count)

    def even_noise(batch: Batch) -> Noise:
        # The sandwich skews an interval where events are rare. The log odds already are the scale that needs none.
        return Noise(score.terms(batch).instruments, np.zeros(batch.size))

    no, yes = values_of(context, outcome)
    remark = f"These are the odds of {outcome.name!r} = {yes}, against {no}."
    equation = Equation(
        outcome,
        labels_of(context),
        replace(score, noise=even_noise),
        context.folds,
        fits,
        leftovers=partial(_leftovers, context, model, chance),
        offers=partial(_offers, context, odds.propensity),
        own=Own(withheld=withheld, remarks=(remark,) if outcome.offset else (), nuisances=nuisances),
    )
    check_variation(context, equation, nuisances)
    return equation


def _leftovers(context: Context, model: Logistic, chance: Nuisance) -> list[float]:
    """What both learners missed, measured on the last regression's residuals."""
    outcome = model.odds.outcome.task.target
    # The outcome's own fit also follows the treatment, so its log odds at the centre stand in for it.
    baseline = Known(context.task("y", outcome), lambda batch: model.odds.centred(batch).log_odds)

    def noise(place: int, batch: Batch) -> Noise:
        representer, residual = model.noise(batch)
        return Noise(representer[place : place + 1], residual)

    found = [
        arm_correlations(context, [baseline], fit, partial(noise, place))[0]
        for place, fit in enumerate(model.odds.treatments)
    ]
    if not any(found):
        return found
    # The engine multiplies by the size of the outcome's plain residuals, and these were standardised.
    squares = context.work.sample.reduce(lambda batch: batch.weights @ model.noise(batch).residual ** 2)
    return [each * math.sqrt(squares / chance.sums[3]) for each in found]


def _offers(context: Context, propensity: Fitted | None, root: Root, coefficient: int) -> dict[str, Any]:
    offers: dict[str, Any] = {"partialled": True}
    if propensity is not None:
        (part,) = context.design.treatments
        offers |= {
            "chances": propensity.held_out,
            "members": partial(part.members, (0, 1)),
            "arms": part.titles((0, 1)),
        }
    return offers
