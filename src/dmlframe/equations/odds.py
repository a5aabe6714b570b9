"""What a log odds ratio needs learned: the treatment's centre m(X), and the outcome's log odds t(X) at that centre.

The model is then P(Y = 1) = expit(t(X) + θ·(D − m(X))). Its score is orthogonal if m is the mean of D with the weights
p(1 − p), since a row whose outcome is all but certain says little about θ.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Block, Features, Target
from dmlframe.core.errors import InapplicableError
from dmlframe.equations.base import Context, treatment_targets
from dmlframe.equations.propensity import assignment
from dmlframe.learners.sklearn_adapter import NoWeightsError
from dmlframe.learners.steadiness import as_steady_as
from dmlframe.learners.task import Fitted, Sum

_EDGE = 1e-12
_UNSEEN = 0.05  # the chance that stands in for a prediction of none at all, as a share of the mean


class Centred(NamedTuple):
    """Some rows' held-out predictions. Treatments are in the units of `Doses`."""

    log_odds: Floats  # (rows,): had the treatments been at their centres
    centres: Floats  # (treatments, rows)
    deviations: Floats  # (treatments, rows): the treatments less their centres


class Doses(NamedTuple):
    """The treatments as a learner sees them: 0 and 1, or standardised so that no penalty depends on their units."""

    targets: Sequence[Target]
    origins: Floats  # (treatments, 1)
    spreads: Floats  # (treatments, 1)

    @staticmethod
    def of(context: Context) -> Doses:
        targets = treatment_targets(context.design)
        origins = np.array([[0.0 if each.binary else each.centre] for each in targets])
        unscaled = Doses(targets, origins, np.ones_like(origins))
        if all(each.binary for each in targets):
            return unscaled
        squares = context.work.sample.reduce(lambda batch: unscaled.values(batch) ** 2 @ batch.weights)
        spreads = np.where([each.binary for each in targets], 1.0, np.sqrt(squares / context.design.rows))
        return unscaled._replace(spreads=spreads[:, None])

    def scaled(self, values: Sequence[Floats]) -> Floats:
        return (np.array(values) - self.origins) / self.spreads

    def values(self, batch: Batch) -> Floats:
        return self.scaled([each.values(batch) for each in self.targets])

    @property
    def means(self) -> Floats:
        return self.scaled([np.array([each.centre]) for each in self.targets])

    @property
    def units(self) -> Floats:
        """(treatments, 1): one of these units, in the frame's own."""
        return self.spreads * [[each.scale] for each in self.targets]

    def beside(self, controls: Features) -> Features:
        """The controls and then the treatments, which no lasso may shrink: the controls would take up their effect."""
        names = [each.name for each in self.targets]
        return controls.beside(Features.of_numbers(names, self.means[:, 0], self.values, penalised=False))


@dataclass(frozen=True, eq=False)
class Odds:
    """The learned models of one outcome's log odds and of its treatments' centres."""

    doses: Doses
    outcome: Fitted  # P(Y = 1 | D, X)
    treatments: Sequence[Fitted]
    predict: Callable[[Batch], Centred]
    propensity: Fitted | None = None  # where that is what was learned of the treatment
    token: object = field(default_factory=object)

    def centred(self, batch: Batch) -> Centred:
        return batch.once(self.token, self.predict)


def learn_odds(context: Context, outcome: Target) -> Odds:
    design = context.design

    def with_doses() -> tuple[Doses, Features]:
        return (doses := Doses.of(context)), doses.beside(design.controls)

    doses, features = context.work.once(("with doses", design.controls), with_doses)
    fit_outcome = partial(
        replace(context, design=replace(design, controls=features), keep_models=True).fit, "y", outcome
    )
    two_arms = len(doses.targets) == 1 and doses.targets[0].binary
    if two_arms and (context.score == "auto" or context.propensity is not None):
        chance, propensity = context.together([fit_outcome, partial(_plain_fit, context, doses.targets[0])])
        return Odds(doses, chance, [propensity], partial(_between_arms, context, doses, chance, propensity), propensity)
    treatments = _weighted_fits(context, chance := fit_outcome(), doses.targets)
    return Odds(doses, chance, treatments, partial(_at_centres, context, doses, chance, treatments))


def _plain_fit(context: Context, target: Target) -> Fitted:
    part = next(each for each in context.design.treatments if target in each.targets)
    return assignment(context, "d", part, [target])[0]


def _weighted_fits(context: Context, chance: Fitted, targets: Sequence[Target]) -> list[Fitted]:
    """The treatments' means with the weights p(1 − p)."""

    def weights(batch: Batch) -> Floats:
        held = chance.held_out(batch).clip(1e-6, 1 - 1e-6)
        return batch.weights * held * (1 - held)

    mean = context.work.sample.reduce(lambda batch: weights(batch).sum()) / context.design.rows
    # The batches share their memos with the originals, so these fits' held-out predictions serve both.
    sample = context.work.sample.map(lambda batch: replace(batch, weights=weights(batch) / mean))
    work = replace(context.work, sample=sample, companions=(chance.task.target, *targets), outcomes=1, memo={})
    weighted = replace(context, work=work, design=replace(context.design, sample=sample))
    fits = context.together([partial(_weighted_fit, context, weighted, target) for target in targets])
    work.memo.clear()
    return fits


def _weighted_fit(context: Context, weighted: Context, target: Target) -> Fitted:
    """By default the weights only shift a plain fit, since with rare events they leave few rows to find curves in."""
    try:
        if target.binary or context.score != "auto":
            return _plain_fit(weighted, target)
        plain = _plain_fit(context, target)
        shift = weighted.fit("d", Target(target.name, lambda batch: plain.residual(batch)[None], 0.0))
        return as_steady_as(plain, Sum(weighted.task("d", target), [(1.0, plain), (1.0, shift)]))
    except NoWeightsError:
        if context.score == "auto":  # recalibration then does the part of the shift that follows the log odds
            return _plain_fit(context, target)
        raise InapplicableError(
            f"With a named score=, estimand='log_odds' learns the treatment with weights, which "
            f"{context.learners.d.label} cannot take. Use score='auto', or another learner_d=."
        ) from None


def _log_odds_at(context: Context, chance: Fitted, batch: Batch, doses: Floats) -> Floats:
    predicted = chance.held_out_at(batch, context.design.controls.block(batch).beside(Block.of(doses)))
    # A forest's leaf may hold no event, and a line may pass 0 or 1.
    share = chance.task.target.centre
    predicted = np.where(
        predicted <= 0, _UNSEEN * share, np.where(predicted >= 1, 1 - _UNSEEN * (1 - share), predicted)
    )
    return special.logit(predicted.clip(_EDGE, 1 - _EDGE))


def _between_arms(context: Context, doses: Doses, chance: Fitted, propensity: Fitted, batch: Batch) -> Centred:
    """With two arms the weighted mean follows from the propensity, which other estimands share or the caller knows."""
    arms = np.array([_log_odds_at(context, chance, batch, np.full((1, batch.size), arm)) for arm in (0.0, 1.0)])
    treated = propensity.held_out(batch).clip(_EDGE, 1 - _EDGE)
    masses = np.array([1 - treated, treated]) / (1 + np.cosh(arms))
    centre = masses[1:] / masses.sum(axis=0)
    return Centred(arms[0] + centre[0] * (arms[1] - arms[0]), centre, doses.values(batch) - centre)


def _at_centres(context: Context, doses: Doses, chance: Fitted, fits: Sequence[Fitted], batch: Batch) -> Centred:
    centres = doses.scaled([fit.held_out(batch) for fit in fits])
    # Trees know nothing of a value between 0 and 1, so an arm's log odds are mixed in by its share.
    binary = np.array([each.binary for each in doses.targets])
    base = np.where(binary[:, None], 0.0, centres)
    log_odds = untreated = _log_odds_at(context, chance, batch, base)
    for place in np.flatnonzero(binary):
        treated = _log_odds_at(context, chance, batch, base + np.eye(len(base))[:, place, None])
        log_odds = log_odds + centres[place] * (treated - untreated)
    return Centred(log_odds, centres, doses.values(batch) - centres)
