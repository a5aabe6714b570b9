"""Effects from any learner: the DR-learner for `ate` (Kennedy), and the R-learner for `coef` (Nie and Wager)."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from dmlframe.core import folds as splitting
from dmlframe.core.arrays import Floats, Ints, spans
from dmlframe.core.batches import Batch, Block, Features, Layout, Target, bare_batch
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds, salt
from dmlframe.core.samples import BATCH_ROWS, Resident
from dmlframe.core.workers import Workers
from dmlframe.design.roles import Name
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
_LEAST_WEIGHT = 0.03  # of the mean; it shrinks differences between effects by at most as much


def objection(plan: Plan, request: Request, takes_instruments: bool = False) -> str | None:
    if plan.roles.z and not takes_instruments:
        return "This learner cannot fit effects that rest on instruments. Use 'causal_forest', or a projection."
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

    @property
    def label(self) -> str:
        return self.learner.label

    def predict(self, block: Block) -> Floats:
        """The mean of the folds' models, which is steadier than one more model of all the rows."""
        return np.median([by_fold(fit, block).mean(axis=0) for fit in self.fits], axis=0)

    def held_out_at(self, repeat: int, rows: Ints, block: Block) -> Floats:
        """The effects of some fitted rows by models that did not train on them, had they the values in `block`."""
        return self.fits[repeat].predict(block, self.weighted[repeat].block[rows])

    def levelled(self) -> Floats:
        """The held-out effects, with each fold's model moved to the mean level of all the models.

        A model's level is the other folds' mean effect, so it is lowest for the fold that did best, and would rank
        the rows backwards. Levels are measured on all the rows, which keeps real differences between the folds.
        """
        block, effects = self.modifiers.block, []
        for scored, fit, held_out in zip(self.weighted, self.fits, self.held_out, strict=True):
            levels, mass = np.zeros(fit.task.folds.count), 0.0
            for part in spans(scored.batch.size, BATCH_ROWS):
                weights = scored.batch.weights[part] * scored.terms.regressors[0, part] ** 2
                levels, mass = levels + by_fold(fit, _copied(block, part)) @ weights, mass + weights.sum()
            levels /= mass
            deviations = held_out - levels[scored.block]
            # Rounding error differs by fold too, and a sort would find it.
            deviations[np.abs(deviations) < 1e-12 * np.abs(levels).max()] = 0
            deviations += levels.mean()
            effects.append(deviations)
        return effects[0] if len(effects) == 1 else np.median(effects, axis=0)

    @cached_property
    def forward(self) -> list[Floats]:
        """For each repeat, each fold's effects from a model of the folds before it alone. The first has NaN.

        Out-of-fold values cannot test themselves: every fold both trains and tests, so a chance pattern counts
        twice, and a stack has weighed its members on the rows that it predicts (Wager's sequential validation).
        """
        return [self._forward(repeat, scored) for repeat, scored in enumerate(self.weighted)]

    def _forward(self, repeat: int, scored: Scored) -> Floats:
        out = np.full(scored.batch.size, np.nan)
        # With two-way clusters, the first folds may hold a row or two, and a learner's own folds would then be empty.
        steps = [step for step in scored.forward_steps() if len(step[1]) >= 2 * _STEP_FOLDS]
        if not steps:
            raise DMLError(
                f"No fold has {2 * _STEP_FOLDS} rows before it to learn from, so the learner cannot be tested. "
                "Use cate(on) without learner=."
            )
        for fold, training, test in steps:
            out[test] = self._refitted(repeat, training, test, salt(scored.repeat.seed, _PURPOSE, fold))
        return out

    def _refitted(self, repeat: int, training: Ints, test: Ints, seed: int) -> Floats:
        """The effects of the rows `test`, from a model of the rows `training`."""
        part, block = self.weighted[repeat].take(training), self.modifiers.block
        task = _task(self.plan, part, fresh_folds(part, seed), self.modifiers.layout, block.take(training), seed)
        effects = task.fit(self.learner).predict(block.take(test), np.zeros(len(test), np.int32))
        task.work.release()
        return effects


def by_fold(fit: Fitted, block: Block) -> Floats:
    """(folds, rows): what each fold's model predicts."""
    size = block.numbers.shape[1]
    return np.array([fit.predict(block, np.full(size, fold, np.int32)) for fold in range(fit.task.folds.count)])


def _copied(block: Block, rows: slice) -> Block:
    """A run of the rows, laid out as kernels need them."""
    return Block(np.ascontiguousarray(block.numbers[:, rows]), np.ascontiguousarray(block.codes[:, rows]))


def _controls(batch: Batch) -> Block:
    """Copied anew each time: remembering it would hold every column twice."""
    return _copied(batch.controls, slice(None))


def offers_read(plan: Plan, on: Collection[Name]) -> tuple[str, ...]:
    """Of all that a fit could keep beside its score, what `learn` may ask for."""
    return ("residuals", "precision") if set(plan.roles.x) <= set(on) else ("residuals",)


def cross_fitted(
    plan: Plan, scored: Scored, folds: Folds, layout: Layout, block: Block, seed: int, learner: Learner
) -> tuple[Fitted, Floats]:
    """A model of the effect for each fold, and their held-out predictions."""
    task = _task(plan, scored, folds, layout, block, seed)
    fit = task.fit(learner)
    held_out = np.concatenate(task.sample.each(fit.held_out, task.sample.resident or ()))
    task.work.release()
    return fit, held_out


def learn(
    plan: Plan,
    row: Estimate,
    evidence: Evidence,
    modifiers: Modifiers,
    learner: Learner,
    flexible: bool = False,
    signal: Callable[[Scored], Scored] | None = None,
) -> MetaLearner:
    """Cross-fit a learner to one row's signal, on the fit's own folds.

    `flexible` says that the effects will take any shape, whatever the learner. `signal` makes it from a score.
    """
    check_split(evidence)
    repeats, weighted, fits, held_out, block = [], [], [], [], modifiers.block
    # Weighing doubly robust signals by their precision keeps a few extreme propensities from steering the fit. That
    # leaves the target as it is only if the weights are a function of `on`, and the learner can take any shape.
    roles = evidence.roles
    flexible = flexible or learner.name == "auto"
    weighs = flexible and not roles.propensity and set(roles.x) <= set(modifiers.schema.roles.x)
    for scored in Scored.each(evidence):
        offers, batch = scored.repeat.offers[evidence.coefficient], scored.batch
        scored = signal_of(scored, evidence) if signal is None else signal(scored)
        if weighs and "precision" in offers:
            batch = replace(batch, weights=batch.weights * offers["precision"](batch))
        given = _steadied(scored, scored.repeat.solution.estimate[evidence.coefficient]) if flexible else scored
        weighted.append(replace(given, batch=batch))
        seed = salt(scored.repeat.seed, _PURPOSE)
        try:
            fit, effects = cross_fitted(plan, weighted[-1], scored.folds, modifiers.layout, block, seed, learner)
        except DMLError as error:
            if "residuals" in offers and "weights" in str(error):
                raise DMLError(f"The R-learner always weights its rows, even without weights=. {error}") from None
            raise
        held_out.append(effects)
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


def _steadied(scored: Scored, level: float) -> Scored:
    """Top up the weight of rows whose treatment is all but known, with a vote for the overall effect, `level`.

    Where a whole region lacks overlap, a flexible fit would otherwise follow the ratio of two residuals near zero.
    """
    outcome, (treatment,), instruments = scored.terms
    floor = np.sqrt(_LEAST_WEIGHT * np.average(treatment**2, weights=scored.batch.weights))
    raised = np.copysign(np.maximum(np.abs(treatment), floor), treatment)
    pulled = np.where(raised == treatment, outcome, level * raised + (outcome - level * treatment) * treatment / raised)
    return replace(scored, terms=Terms(pulled, raised[None], instruments))


def _task(plan: Plan, scored: Scored, folds: Folds, layout: Layout, block: Block, seed: int) -> Task:
    """The weighted regression whose fit is the effect.

    Σ(u − θ(x)v)² is the squared error of θ(x) for u/v, with weights v². The DR-learner is the case v = 1.
    """
    outcome, (treatment,), _ = scored.terms
    rows = scored.batch
    # A floor on |v| keeps the ratio finite. Such a row has next to no weight.
    floor = 1e-4 * np.abs(treatment).mean()

    def batch(part: slice) -> Batch:
        floored = np.copysign(np.maximum(np.abs(treatment[part]), floor), treatment[part])
        bare = bare_batch(rows.weights[part] * floored**2, rows.ids[part], rows.clusters[:, part], rows.positions[part])
        view = Block(block.numbers[:, part], block.codes[:, part])
        return replace(bare, controls=view, targets=outcome[None, part] / floored, start=part.start)

    sample = Resident([batch(part) for part in spans(rows.size, BATCH_ROWS)], Workers(plan.threads))
    mass = sum(each.weights.sum() for each in sample.batches)
    centre = sum(each.weights @ each.targets[0] for each in sample.batches) / mass
    for each in sample.batches:
        np.divide(each.weights, mass / rows.size, out=each.weights)
    target = Target("the effect", attrgetter("targets"), float(centre))
    work = Workspace(sample, rows.size, (target,), len(rows.clusters) > 0, plan.max_train_rows, plan.bytes_allowed)
    features = Features(layout, _controls)
    return Task(work, folds, features, target, seed, keep_models=True, may_be_saved=True)


def fresh_folds(scored: Scored, seed: int) -> Folds:
    """One model of all these rows, over blocks on which it can be tuned."""
    batch = scored.batch
    if len(batch.clusters):
        ids = batch.cluster_places(0)[0]
        if len(ids) >= _STEP_FOLDS and scored.repeat.sandwich.stretches is not None:
            return Folds.crossed(splitting.split_periods(ids, _STEP_FOLDS, 0)).whole
        if len(ids) >= _STEP_FOLDS:
            return Folds.crossed(splitting.split_clusters(0, ids, None, _STEP_FOLDS, seed)).whole
    return Folds.crossed(splitting.split_rows(batch.ids, None, None, _STEP_FOLDS, seed)).whole
