"""The last step of a log odds ratio: a logistic regression on held-out predictions, and its score as a linear one.

Its columns are the treatments' deviations, a constant, the learned log odds and the treatments' centres. All but the
first recalibrate the learners, since log odds that are too flat would pull θ towards zero even in an experiment.
A named score has only the first.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError, listed
from dmlframe.equations.odds import Odds
from dmlframe.inference.scores import Noise, Terms, is_singular
from dmlframe.learners.linear_model import expit

_STEPS, _THERE = 40, 1e-5  # passes; and a step in standard errors, after which the linear score takes one more
_TAIL = 0.1  # a chance below this share of the mean has a slope of its own, since learners are least sure there


class _Sums(NamedTuple):
    loss: float
    gradient: Floats
    curvature: Floats
    misses: float


@dataclass(frozen=True, eq=False)
class Logistic:
    """The last logistic regression, at some coefficients."""

    odds: Odds
    recalibrates: bool
    coefs: Floats  # θ in the units of `Doses`, and then the corrections
    projection: Floats  # (treatments, columns): takes out of the deviations what the other columns explain
    misses: float = np.inf  # Σ|Y − p|: twice the events where they are rare, and near zero under separation
    token: object = field(default_factory=object)

    @property
    def count(self) -> int:
        """Of treatments."""
        return len(self.projection)

    def columns(self, batch: Batch) -> tuple[Floats, Floats]:
        """The offset and the columns."""
        return batch.once(self.token, self._columns)

    def _columns(self, batch: Batch) -> tuple[Floats, Floats]:
        (log_odds, centres, deviations), share = self.odds.centred(batch), self.odds.outcome.task.target.centre
        if not self.recalibrates:
            return log_odds, deviations
        body = log_odds.clip(special.logit(_TAIL * share), -special.logit(_TAIL * (1 - share)))
        corrections = np.ones(batch.size), body - special.logit(share), log_odds - body
        return log_odds, np.concatenate([deviations, corrections, centres - self.odds.doses.means])

    def index(self, batch: Batch) -> Floats:
        offset, columns = self.columns(batch)
        return offset + self.coefs @ columns

    def sums(self, batch: Batch) -> _Sums:
        columns, index = self.columns(batch)[1], self.index(batch)
        events, chance = self.odds.outcome.task.target.values(batch), expit(index)
        losses = np.log1p(np.exp(-np.abs(index))) + np.maximum(index, 0) - events * index
        weighted = columns * batch.weights
        curvature = (weighted * (chance * (1 - chance))) @ columns.T
        return _Sums(
            float(batch.weights @ losses), weighted @ (events - chance), curvature, np.abs(events - chance).sum()
        )

    def settled(self, curvature: Floats, misses: float) -> Logistic:
        """The model at its optimum, where the penalised likelihood has this curvature."""
        count = self.count
        explained = np.linalg.solve(curvature[count:, count:], curvature[count:, :count]).T
        return replace(self, projection=np.hstack([np.eye(count), -explained]), misses=misses)

    def noise(self, batch: Batch) -> Noise:
        """The treatments' and the outcome's residuals, scaled as in the weighted least squares of a Newton step."""
        chance = expit(self.index(batch))
        spread = np.sqrt(chance * (1 - chance))
        residuals = self.odds.doses.units * (self.projection @ self.columns(batch)[1])
        return Noise(spread * residuals, (self.odds.outcome.task.target.values(batch) - chance) / spread)

    def terms(self, batch: Batch) -> Terms:
        """The score (Y − p)(D − m), linearised at its root."""
        regressors, errors = self.noise(batch)
        slopes = self.coefs[: self.count] / self.odds.doses.units[:, 0]
        return Terms(errors + slopes @ regressors, regressors, regressors)


def fit_logistic(odds: Odds, recalibrates: bool) -> Logistic:
    """Newton's method, with a pass for each step. A step that does not raise the likelihood is halved."""
    count, sample = len(odds.doses.targets), odds.outcome.task.sample
    prior = prior_of(count, recalibrates)
    model = Logistic(odds, recalibrates, np.zeros(len(prior)), np.eye(count, len(prior)))
    products = sample.reduce(partial(_pilot_sums, model))
    step: Floats = np.zeros(len(prior))
    step[:count] = np.linalg.lstsq(products[:, 1:], products[:, 0], rcond=None)[0]
    least = np.inf
    for _ in range(_STEPS):
        trial = replace(model, coefs=model.coefs + step)
        loss, gradient, curvature, misses = sample.reduce(trial.sums)
        if (loss := loss + float(prior @ trial.coefs**2) / 2) > least * (1 + 1e-12):
            step = step / 2
            continue
        model, least, gradient, curvature = trial, loss, gradient - prior * trial.coefs, curvature + np.diag(prior)
        if is_singular(curvature):
            break
        step = np.asarray(np.linalg.solve(curvature, gradient), float)
        # Under separation the steps stay long while the standard errors grow, so both scales are asked.
        if step @ gradient < _THERE**2 and np.abs(step).max() < 0.01:
            return model.settled(curvature, misses)
    raise no_finite_fit(odds)


def prior_of(count: int, recalibrates: bool) -> Floats:
    """Precisions. A standard normal prior on each slope of a correction settles it where a prediction is constant."""
    return np.repeat([0.0, 1.0], [count + 1, count + 2]) if recalibrates else np.zeros(count)


def no_finite_fit(odds: Odds) -> InapplicableError:
    names = listed(each.name for each in odds.doses.targets)
    return InapplicableError(
        f"No finite log odds ratio fits: given the controls, what is left of {names} is zero or collinear, or tells "
        f"{odds.outcome.task.target.name!r} for certain. Leave out any control or treatment that follows from the "
        "others or from the outcome."
    )


def _pilot_sums(model: Logistic, batch: Batch) -> Floats:
    """For the slopes of the outcome's own learner, which start the steps near their end."""
    offset, columns = model.columns(batch)
    chance, deviations = model.odds.outcome.held_out(batch).clip(1e-6, 1 - 1e-6), columns[: model.count]
    weighted = deviations * (batch.weights * chance * (1 - chance))
    return weighted @ np.vstack([special.logit(chance) - offset, deviations]).T
