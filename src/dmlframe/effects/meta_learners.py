"""Effects from any learner: the DR-learner for `ate` (Kennedy), and the R-learner for `coef` (Nie and Wager)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from dmlframe.core import folds as splitting
from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Block, Features, Layout, Target, bare_batch
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds, salt
from dmlframe.core.samples import BATCH_ROWS, Resident
from dmlframe.core.workers import Workers
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.scored import Scored
from dmlframe.effects.support import absorbed_note
from dmlframe.inference.scores import Terms
from dmlframe.learners.base import Learner
from dmlframe.learners.task import Fitted, Task, Workspace
from dmlframe.planning.plan import Plan
from dmlframe.planning.requests import Request
from dmlframe.results.values import Estimate, Evidence

_PURPOSE = 3  # the seeds before it belong to the learners of y, d and z
_STEP_FOLDS = 5


def objection(plan: Plan, request: Request) -> str | None:
    if plan.roles.z:
        return "A learner cannot fit effects that rest on instruments. Use cate(on) without learner=, or group_effects."
    if not request.crossed:
        return (
            f"A learner fits effects from cross-fitted residuals, and method={request.method!r} has none. Use 'dml2'."
        )
    return None


def check_split(evidence: Evidence) -> None:
    if evidence.repeats[0].folds.count == 1:
        raise DMLError("Out-of-fold values need a fit with at least two folds, and this one has folds=1.")


@dataclass(frozen=True, eq=False)
class MetaLearner:
    plan: Plan
    row: Estimate
    modifiers: Modifiers
    learner: Learner
    repeats: Sequence[Scored]
    weighted: Sequence[Scored]  # the same, with the weights that the learner was given
    fits: Sequence[Fitted]
    held_out: Sequence[Floats]  # for each repeat, each fitted row's effect from the model that did not train on it
    note: str | None

    def predict(self, block: Block) -> Floats:
        """The mean of the folds' models, which is steadier than one more model of all the rows."""
        size, means = block.numbers.shape[1], []
        for fit in self.fits:
            count = fit.task.folds.count
            means.append(sum(fit.predict(block, np.full(size, fold, np.int32)) for fold in range(count)) / count)
        return np.median(np.array(means), axis=0)

    def levelled(self) -> Floats:
        """The held-out effects, with each fold's model moved to the mean level of all the models.

        A model's level is the other folds' mean effect, so it is lowest for the fold that did best, and would rank
        the rows backwards. Levels are measured on all the rows, which keeps real differences between the folds.
        """
        block, effects = self.modifiers.block, []
        for scored, fit, held_out in zip(self.weighted, self.fits, self.held_out, strict=True):
            models = (np.full(scored.batch.size, fold, np.int32) for fold in range(fit.task.folds.count))
            weights = scored.batch.weights * scored.terms.regressors[0] ** 2
            levels = np.array([np.average(fit.predict(block, model), weights=weights) for model in models])
            deviations = held_out - levels[scored.block]
            # Rounding error differs by fold too, and a sort would find it.
            deviations[np.abs(deviations) < 1e-12 * np.abs(levels).max()] = 0
            effects.append(levels.mean() + deviations)
        return np.median(effects, axis=0)

    @cached_property
    def forward(self) -> list[Floats]:
        """For each repeat, each fold's effects from a model of the folds before it alone. The first has NaN.

        Out-of-fold values cannot test themselves: every fold both trains and tests, so a chance pattern counts
        twice, and a stack has weighed its members on the rows that it predicts (Wager's sequential validation).
        """
        return list(map(self._forward, self.weighted))

    def _forward(self, scored: Scored) -> Floats:
        block, out = self.modifiers.block, np.full(scored.batch.size, np.nan)
        # With two-way clusters, the first folds may hold a row or two, and a learner's own folds would then be empty.
        steps = [step for step in scored.forward_steps() if len(step[1]) >= 2 * _STEP_FOLDS]
        if not steps:
            raise DMLError(
                f"No fold has {2 * _STEP_FOLDS} rows before it to learn from, so the learner cannot be tested. "
                "Use cate(on) without learner=."
            )
        for fold, training, test in steps:
            part, seed = scored.take(training), salt(scored.repeat.seed, _PURPOSE, fold)
            task = _task(self.plan, part, _fresh_folds(part, seed), self.modifiers.layout, block.take(training), seed)
            out[test] = task.fit(self.learner).predict(block.take(test), np.zeros(len(test), np.int32))
            task.work.release()
        return out


def learn(plan: Plan, row: Estimate, evidence: Evidence, modifiers: Modifiers, learner: Learner) -> MetaLearner:
    """Cross-fit a learner to one row's signal, on the fit's own folds."""
    check_split(evidence)
    repeats, weighted, fits, held_out, block = [], [], [], [], modifiers.block
    # Weighing doubly robust signals by their precision keeps a few extreme propensities from steering the fit. That
    # leaves the target as it is only if the weights are a function of `on`, and the learner can take any shape.
    roles = evidence.roles
    weighs = learner.name == "auto" and not roles.propensity and set(roles.x) <= set(modifiers.schema.roles.x)
    for scored in Scored.each(evidence):
        offers, batch = scored.repeat.offers[evidence.coefficient], scored.batch
        scored = signal_of(scored, evidence)
        precision = offers["precision"](batch) if weighs and "precision" in offers else 1.0
        weighted.append(replace(scored, batch=replace(batch, weights=batch.weights * precision)))
        task = _task(plan, weighted[-1], scored.folds, modifiers.layout, block, salt(scored.repeat.seed, _PURPOSE))
        try:
            fit = task.fit(learner)
        except DMLError as error:
            if "residuals" in offers and "weights" in str(error):
                raise DMLError(f"The R-learner always weights its rows, even without weights=. {error}") from None
            raise
        held_out.append(np.concatenate(task.sample.each(fit.held_out, task.sample.resident or ())))
        task.work.release()
        repeats.append(scored)
        fits.append(fit)
    notes = [*(note for fit in fits for note in fit.notes), absorbed_note(evidence, [*block.numbers, *block.codes])]
    note = " ".join(dict.fromkeys(filter(None, notes))) or None
    return MetaLearner(plan, row, modifiers, learner, repeats, weighted, fits, held_out, note)


def signal_of(scored: Scored, evidence: Evidence) -> Scored:
    """The score with one regressor, whose coefficient is the effect in any set of rows."""
    offers = scored.repeat.offers[evidence.coefficient]
    return _partialled(scored, offers["residuals"](scored.batch)) if "residuals" in offers else scored


def _partialled(scored: Scored, residuals: Floats) -> Scored:
    """The outcome's residual on the treatment's, whatever the score, with other treatments' residuals taken out."""
    pair, others = residuals[:2], residuals[2:]
    if len(others):
        others, root = others / np.abs(others).max(axis=1, keepdims=True), np.sqrt(scored.batch.weights)
        pair = pair - np.linalg.lstsq((others * root).T, (pair * root).T, rcond=None)[0].T @ others
    treatment = pair[1:]
    return replace(scored, terms=Terms(pair[0], treatment, treatment))


def _task(plan: Plan, scored: Scored, folds: Folds, layout: Layout, block: Block, seed: int) -> Task:
    """The weighted regression whose fit is the effect.

    Σ(u − θ(x)v)² is the squared error of θ(x) for u/v, with weights v². The DR-learner is the case v = 1.
    """
    outcome, (treatment,), _ = scored.terms
    rows = scored.batch
    # A floor on |v| keeps the ratio finite. Such a row has next to no weight.
    treatment = np.copysign(np.maximum(np.abs(treatment), 1e-4 * np.abs(treatment).mean()), treatment)
    weights, values = rows.weights * treatment**2, outcome / treatment
    weights /= weights.mean()

    def batch(start: int) -> Batch:
        part = np.arange(start, min(start + BATCH_ROWS, rows.size))
        bare = bare_batch(weights[part], rows.ids[part], rows.clusters[:, part], rows.positions[part])
        return replace(bare, controls=block.take(part), targets=values[None, part], start=start)

    target = Target("the effect", attrgetter("targets"), float(np.average(values, weights=weights)))
    sample = Resident([batch(start) for start in range(0, rows.size, BATCH_ROWS)], Workers(plan.threads))
    work = Workspace(sample, rows.size, (target,), len(rows.clusters) > 0, plan.max_train_rows, plan.bytes_allowed)
    features = Features(layout, attrgetter("controls"))
    return Task(work, folds, features, target, seed, keep_models=True, may_be_saved=True)


def _fresh_folds(scored: Scored, seed: int) -> Folds:
    """One model of all these rows, over blocks on which it can be tuned."""
    batch = scored.batch
    if len(batch.clusters):
        ids = batch.cluster_places(0)[0]
        if len(ids) >= _STEP_FOLDS and scored.repeat.sandwich.stretches is not None:
            return Folds.crossed(splitting.split_periods(ids, _STEP_FOLDS, 0)).whole
        if len(ids) >= _STEP_FOLDS:
            return Folds.crossed(splitting.split_clusters(0, ids, None, _STEP_FOLDS, seed)).whole
    return Folds.crossed(splitting.split_rows(batch.ids, None, None, _STEP_FOLDS, seed)).whole
