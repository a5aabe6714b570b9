"""The first stage of the partially linear model with instruments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Batch, Block, Target
from dmlframe.errors import InapplicableError
from dmlframe.inference.weak import Instrument
from dmlframe.learners.base import Learner
from dmlframe.learners.given import Given
from dmlframe.learners.penalised import Lasso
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
    return _selected(context, targets) if context.folds.count == 1 else _learned(context, targets)


def _with_instruments(context: Context, target: Target, learner: Learner) -> Fitted:
    design = context.design
    features = context.work.once(("both", design.controls), lambda: design.controls.beside(design.excluded))
    return replace(context.task("d", target, features=features), keep_models=True).fit(learner)


def _expected(context: Context, full: Fitted, block: Callable[[Batch], Block]) -> Target:
    """Fold k learns from fold k's own first stage: another fold's has seen the rows that k holds out."""
    target, count, token = full.task.target, context.folds.count, object()

    def versions(batch: Batch) -> Floats:
        values = block(batch)
        return np.array([full.predict(values, np.full(batch.size, fold, np.int32)) for fold in range(count)])

    made = Target(
        target.name, lambda batch: batch.once(token, versions), target.centre, False, target.scale, count=count
    )
    return context.work.once(("expected", full), lambda: made)


def _learned(context: Context, targets: Sequence[Target]) -> FirstStage:
    """A linear first stage combines the instruments, and the combination is then treated as a single instrument is.

    It holds nothing of the controls. If it did, whatever part of them a learner then missed would pass for a strong
    instrument, and bring their confounding with it.
    """
    design, learners = context.design, context.learners
    controls, combiner = design.controls.layout, learners.d if learners.d.linear else Lasso()

    def instruments_alone(batch: Batch) -> Block:
        typical = np.broadcast_to(controls.centre[:, None], (len(controls.centre), batch.size))
        return Block(typical, np.full((len(controls.levels), batch.size), -1, np.int32)).beside(
            design.excluded.block(batch)
        )

    def stages(target: Target) -> tuple[Fitted, Fitted, Fitted]:
        plain = context.work.once(("plain", target), lambda: replace(target, binary=False))
        full = _with_instruments(context, plain, combiner)
        return context.fit("d", target), full, context.fit("z", _expected(context, full, instruments_alone))

    treatments, fulls, parts = zip(*context.work.sample.each(stages, targets), strict=True)
    return FirstStage(treatments, partial(residuals, parts), fulls, Instrument(learned=True))


def _selected(context: Context, targets: Sequence[Target]) -> FirstStage:
    """Without folds, the instrument is Ê[D|Z,X] less its own prediction from X, which is also taken off D."""
    design = context.design
    fulls = [_with_instruments(context, target, context.learners.d) for target in targets]
    features = fulls[0].task.features
    parts = [context.fit("z", _expected(context, full, features.block)) for full in fulls]
    treatments = [Known(context.task("d", target), part.held_out) for target, part in zip(targets, parts, strict=True)]
    offered = design.excluded.layout.width - len(design.excluded.layout.levels)
    is_instrument = np.array([source in design.schema.roles.z for _, source in features.layout.columns])
    kept = [fit.kept for fit in fulls if fit.kept is not None]
    used = int(np.any(kept, axis=(0, 1))[is_instrument].sum()) if kept else offered
    return FirstStage(treatments, partial(residuals, parts), fulls, Instrument(max(used, 1), offered))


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
