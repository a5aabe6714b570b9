"""Y = θD + g(X) + U, by the score (u − θv)v on the residuals u of Y and v of D."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Target
from dmlframe.equations.base import Context, Equation, labels_of, treatment_targets
from dmlframe.equations.baseline import outcome_fit
from dmlframe.equations.instruments import FirstStage, first_stage, residuals
from dmlframe.equations.leftovers import error_correlations
from dmlframe.equations.propensity import assignment
from dmlframe.inference.scores import Partialled, Terms, root_of
from dmlframe.learners.task import Fitted


def partially_linear(
    context: Context,
    others: int = 0,
    leverage: Callable[[Batch], Floats] | None = None,
    controls: Partialled | None = None,
) -> list[Equation]:
    """An equation for each outcome. The further arguments describe controls that were fitted on these same rows."""
    design = context.design
    # Whatever the learner, the residuals of all the rows have about no mean.
    controls = controls or Partialled(lambda batch: np.ones((1, batch.size)), np.full((1, 1), design.rows**-0.5))
    controls = controls._replace(sweep=context.within.effects.sweep if context.within else None)
    stage: FirstStage
    if context.score == "auto":
        stage = _treatment_stage(context)
        done = context.together([partial(outcome_fit, context, each, stage.treatments) for each in design.outcomes])
    else:
        jobs: list[Any] = [partial(context.fit, "y", outcome) for outcome in design.outcomes]
        found: list[Any] = context.together([*jobs, partial(_treatment_stage, context)])
        *done, stage = found

    def equation(outcome: Fitted) -> Equation:
        def terms(batch: Batch) -> Terms:
            regressors = residuals(stage.treatments, batch)
            return Terms(
                outcome.residual(batch), regressors, stage.instruments(batch) if stage.instruments else regressors
            )

        score = replace(context.scored(terms, others, leverage), partialled=controls)
        fits = {"y": [outcome], "d": stage.treatments, "z": stage.fits}
        plain = Equation(
            outcome.task.target,
            labels_of(context),
            score,
            context.folds,
            fits,
            stage.instrument,
            leftovers=partial(error_correlations, context, outcome, stage.treatments),
        )
        return _iv_type(context, plain) if context.score == "iv_type" else plain

    return [equation(outcome) for outcome in done]


def _treatment_stage(context: Context) -> FirstStage:
    if context.design.schema.roles.z:
        return first_stage(context)
    return FirstStage(
        [fit for part in context.design.treatments for fit in assignment(context, "d", part, part.targets)]
    )


def _iv_type(context: Context, plain: Equation) -> Equation:
    """The score (Y − θD − ĝ(X))v, where ĝ is cross-fitted to Y − θ₀D and θ₀ solves the first score."""
    first = root_of(plain.score, context.work.sample.reduce(plain.score.sums)).estimate
    outcome = plain.outcome
    targets = treatment_targets(context.design)

    # A continuous D is centred, so that its origin does not matter.
    def centred(batch: Batch) -> Floats:
        return np.array([target.scale * (target.values(batch) - _origin(target)) for target in targets])

    def remainder(batch: Batch) -> Floats:
        return outcome.scale * outcome.versions(batch) - first @ centred(batch)

    shift = first @ [target.scale * (target.centre - _origin(target)) for target in targets]
    baseline = context.fit("y", Target(outcome.name, remainder, outcome.scale * outcome.centre - float(shift)))

    def terms(batch: Batch) -> Terms:
        left = outcome.scale * outcome.values(batch) - baseline.held_out(batch)
        return Terms(left, centred(batch), plain.score.terms(batch).instruments)

    return replace(plain, score=replace(plain.score, terms=terms))


def _origin(target: Target) -> float:
    return 0.0 if target.binary else target.centre
