"""The first stage of the partially linear model with instruments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Block, Target
from dmlframe.core.errors import InapplicableError
from dmlframe.equations.base import Context, treatment_targets
from dmlframe.equations.propensity import assignment
from dmlframe.inference.weak import Instrument
from dmlframe.learners.base import Learner
from dmlframe.learners.given import Given
from dmlframe.learners.linear_model import LinearModel, Solution
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.plugin import PluginLasso
from dmlframe.learners.regression import Regression
from dmlframe.learners.task import Fitted, Known


class FirstStage(NamedTuple):
    treatments: Sequence[Fitted]  # from the controls
    instruments: Callable[[Batch], Floats] | None = None  # one for each treatment, free of the controls
    fits: Sequence[Fitted] = ()
    instrument: Instrument | None = None


def residuals(fits: Sequence[Fitted], batch: Batch) -> Floats:
    return fits[0].residual(batch)[None] if len(fits) == 1 else np.array([fit.residual(batch) for fit in fits])


def first_stage(context: Context) -> FirstStage:
    """The treatments' models, and for each treatment one instrument made from those in `z`."""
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
    freedom = max(_freedom(context, full, combiner) for full in fulls)
    return FirstStage(treatments, partial(residuals, parts), fulls, Instrument(1, _offered(context), True, freedom))


def _selected(context: Context, targets: Sequence[Target]) -> FirstStage:
    """Without folds, the instrument is Ê[D|Z,X] less its own prediction from X, which is also taken off D."""
    fulls = [_with_instruments(context, target, context.learners.d) for target in targets]
    features = fulls[0].task.features
    parts = [context.fit("z", _expected(context, full, features.block)) for full in fulls]
    treatments = [Known(context.task("d", target), part.held_out) for target, part in zip(targets, parts, strict=True)]
    offered, is_instrument = _offered(context), _is_instrument(context, fulls[0])
    kept = [fit.kept for fit in fulls if fit.kept is not None]
    used = int(np.any(kept, axis=(0, 1))[is_instrument].sum()) if kept else offered
    freedom = max(_freedom(context, full, context.learners.d) for full in fulls)
    instrument = Instrument(max(used, 1), offered, freedom=_in_sample(context, freedom, used))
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
    instrument = Instrument(count, count, freedom=_in_sample(context, count, count))
    return FirstStage(treatments, lambda batch: slopes.T @ excluded.layout.dense(excluded.block(batch)), (), instrument)


def _offered(context: Context) -> int:
    layout = context.design.excluded.layout
    return layout.width - len(layout.levels)


def _is_instrument(context: Context, full: Fitted) -> Mask:
    return np.array([source in context.design.schema.roles.z for _, source in full.task.features.layout.columns])


def _in_sample(context: Context, freedom: float, used: int) -> float:
    """Allow for residuals that understate the noise, by the share of the rows that the instruments used up."""
    return freedom * context.design.rows / max(context.design.rows - used, 1)


def _freedom(context: Context, full: Fitted, learner: Learner) -> float:
    """The degrees of freedom that a first stage spent on the instruments: one for each kept, and any for the search."""
    if full.kept is None:
        return _offered(context)
    kept = full.kept & _is_instrument(context, full)
    spent = kept.sum(axis=1).astype(float)
    # A lasso's shrinkage pays for its search, and a refit undoes the shrinkage.
    if isinstance(learner, PluginLasso) and learner.post and isinstance(full, LinearModel) and not full.logistic:
        spent += full.task.each_fold(lambda fold: _search(context, full, learner, fold, kept[fold]))
    return max(float(spent.mean()), 1.0)


def _search(context: Context, full: LinearModel, learner: PluginLasso, fold: int, kept: Mask) -> float:
    """The degrees of freedom that went into choosing the columns `kept`: the sum of each t statistic times its luck.

    The luck is the part of the statistic that is noise, given that it passed the lasso's threshold. For a margin m over
    the threshold, its likeliest value is about exp(−m²/2)/m: nothing for a clear pass, and all of it for a bare one.
    On average it is no more than if the instruments were equally good, and the luckiest had been kept.
    """
    share = kept.sum() / _is_instrument(context, full).sum()
    if share in (0, 1):
        return 0.0
    regression, coefs = Regression(full.task, fold), full.coefs[fold]
    rows = float(regression.mass[-1])
    noise = math.sqrt(max(regression.squared_error(Solution(coefs)), 1e-200) / rows)
    statistics = np.abs(coefs[1:][kept]) * regression.spread[kept] / noise
    chance = learner.gamma or 0.1 / math.log(max(rows, 2))
    threshold = -learner.c * NormalDist().inv_cdf(chance / (2 * regression.width))
    margins = np.maximum(statistics - threshold, 1e-9)
    luck = np.minimum(np.exp(-(margins**2) / 2) / margins, statistics)
    luckiest = NormalDist().pdf(NormalDist().inv_cdf(share)) / share
    return float(min(statistics @ luck, statistics.sum() * luckiest))
