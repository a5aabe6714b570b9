"""The first stage of the partially linear model with instruments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Batch, Target
from dmlframe.errors import InapplicableError
from dmlframe.inference.weak import Instrument
from dmlframe.learners.given import Given
from dmlframe.learners.task import Fitted, Known
from dmlframe.models.base import Context, treatment_targets
from dmlframe.models.propensity import assignment


class FirstStage(NamedTuple):
    treatments: Sequence[Fitted]  # from the controls
    instruments: Callable[[Batch], Floats] | None = None  # one for each treatment, free of the controls
    fits: Sequence[Fitted] = ()
    instrument: Instrument | None = None


def residuals(fits: Sequence[Fitted], batch: Batch) -> Floats:
    return fits[0].residual(batch)[None] if len(fits) == 1 else np.array([fit.residual(batch) for fit in fits])


def first_stage(context: Context) -> FirstStage:
    design, targets = context.design, treatment_targets(context.design)
    if design.instruments:
        fits = [fit for part in design.instruments for fit in assignment(context, "z", part, part.targets)]
        treatments = context.together([partial(context.fit, "d", target) for target in targets])
        return FirstStage(treatments, partial(residuals, fits), fits, Instrument())
    if context.propensity is not None:
        raise InapplicableError("propensity= is the chance of one instrument's arms, but z= holds several instruments.")
    if isinstance(context.learners.d, Given):
        return _projected(context, targets)
    if context.within is not None and not (context.learners.d.linear and context.learners.z.linear):
        raise InapplicableError(
            "More instruments than treatments, with absorb=, need a linear learner such as 'lasso'."
        )
    return _learned(context, targets)


def _learned(context: Context, targets: Sequence[Target]) -> FirstStage:
    """The instrument is Ê[D|Z,X] less its own prediction from X, and that same prediction is taken off D."""
    design = context.design
    features = context.work.once(("both", design.controls), lambda: design.controls.beside(design.excluded))
    count = context.folds.count

    def stages(target: Target) -> tuple[Fitted, Fitted]:
        full = replace(context.task("d", target, features=features), keep_models=True).fit(context.learners.d)
        token = object()

        # Fold k learns from fold k's own first stage: another fold's has seen the rows that k holds out.
        def versions(batch: Batch) -> Floats:
            block = features.block(batch)
            return np.array([full.predict(block, np.full(batch.size, fold, np.int32)) for fold in range(count)])

        expected = Target(
            target.name, lambda batch: batch.once(token, versions), target.centre, False, target.scale, count=count
        )
        return full, context.fit("z", context.work.once(("expected", full), lambda: expected))

    fulls, parts = zip(*context.work.sample.each(stages, targets), strict=True)
    treatments = [Known(context.task("d", target), part.held_out) for target, part in zip(targets, parts, strict=True)]
    offered = design.excluded.layout.width - len(design.excluded.layout.levels)
    instrument = Instrument(learned=True)
    if count == 1:
        is_instrument = np.array([source in design.schema.roles.z for _, source in features.layout.columns])
        used = (
            offered
            if fulls[0].kept is None
            else int(np.any([fit.kept for fit in fulls], axis=(0, 1))[is_instrument].sum())
        )
        instrument = Instrument(max(used, 1), offered)
    return FirstStage(treatments, partial(residuals, parts), fulls, instrument)


def _projected(context: Context, targets: Sequence[Target]) -> FirstStage:
    """Residuals that the caller made: two-stage least squares on them, with no constant."""
    excluded = context.design.excluded
    treatments = [context.fit("d", target) for target in targets]

    def sums(batch: Batch) -> tuple[Floats, Floats]:
        values = excluded.layout.dense(excluded.block(batch))
        return (values * batch.weights) @ values.T, (values * batch.weights) @ residuals(treatments, batch).T

    squares, products = context.work.sample.reduce(sums)
    size = np.sqrt(squares.diagonal())[:, None]
    slopes = np.linalg.lstsq(squares / size / size.T, products / size, rcond=1e-11)[0] / size
    count = excluded.layout.width
    return FirstStage(
        treatments, lambda batch: slopes.T @ excluded.layout.dense(excluded.block(batch)), (), Instrument(count, count)
    )
