"""The causal forest: a learner's effects, corrected by honest trees on what it left, with an error for each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Batch, Block, Layout
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import Folds, hash_order, salt
from dmlframe.core.workers import Workers
from dmlframe.effects import meta_learners
from dmlframe.effects.meta_learners import MetaLearner, by_fold, cross_fitted, fresh_folds
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.scored import Scored
from dmlframe.inference import weak
from dmlframe.inference.scores import Terms
from dmlframe.inference.summary import over_repeats
from dmlframe.learners.base import Learner
from dmlframe.learners.causal_forest import CausalForest
from dmlframe.learners.forest import Tree
from dmlframe.learners.honest_forest import Bits, HonestForest, Local, Training, grow_forest
from dmlframe.learners.names import as_learner
from dmlframe.planning.plan import Plan
from dmlframe.results.values import Estimate, Evidence

_FOREST, _COMPLIANCE = 4, 5  # the purposes of seeds, after the meta-learner's
_FEWEST_ROWS = 50
_MEASURED = 1000  # rows on which the two parts of the variance are compared


def correction(local: Local, jackknife: float) -> Floats:
    """What the trees add. After a good start they find mostly noise, so a correction counts as far as it is clear."""
    return local.clear if jackknife else local.effect


def combined(starts: Sequence[Floats], locals_: Sequence[Local], jackknife: float) -> tuple[Floats, Floats]:
    """The effect and its standard error, from each repeat's (folds, rows) of the start and its trees' estimate."""
    effects, errors = [], []
    for start, local in zip(starts, locals_, strict=True):
        added = correction(local, jackknife)
        # Trees smooth, so where they find that the start was wrong, about as much again may be left.
        of_start = jackknife * start.var(axis=0) + added**2 if jackknife else 0.0
        effects.append(start.mean(axis=0) + added)
        errors.append(np.sqrt(local.variance + of_start))
    return over_repeats(np.array(effects), np.array(errors))


@dataclass(frozen=True, eq=False)
class ForestLearner(MetaLearner):
    """A fitted causal forest. Its `learner`, `fits` and `held_out` are of the start, which the trees correct."""

    settings: CausalForest
    forests: Sequence[HonestForest]  # for each repeat
    unseen: Sequence[Bits]  # the bags that each fitted row is out of

    @property
    def label(self) -> str:
        return self.settings.label

    @property
    def jackknife(self) -> float:
        """What turns the variance between the folds' starts into the start's own. A constant's error is corrected."""
        share = float(self.weighted[0].repeat.folds.training.mean())
        return 0.0 if self.settings.start is None else share / (1 - share)

    @cached_property
    def dof(self) -> float:
        """Satterthwaite's, for a typical row. A few folds measure the start's variance only roughly."""
        scored, forest = self.weighted[0], self.forests[0]
        block = self.modifiers.block.take(hash_order(scored.batch.ids)[:_MEASURED])
        parts = np.array([self.jackknife * by_fold(self.fits[0], block).var(axis=0), forest.at(block).variance])
        shares = (parts / np.maximum(parts.sum(axis=0), np.finfo(float).tiny)).mean(axis=1)
        dofs = np.array([round(self.jackknife) or 1, len(forest.grove) // forest.bag - 1])
        return float(np.fmin(1 / max((shares**2 / dofs).sum(), 1e-9), self.row.dof))

    def at(self, block: Block) -> tuple[Floats, Floats]:
        """The effect and its standard error."""
        found = [forest.at(block, workers=Workers(self.plan.threads)) for forest in self.forests]
        return combined([by_fold(fit, block) for fit in self.fits], found, self.jackknife)

    def predict(self, block: Block) -> Floats:
        return self.at(block)[0]

    def held_out_at(self, repeat: int, rows: Ints, block: Block) -> Floats:
        return super().held_out_at(repeat, rows, block) + self._out_of_bag(repeat, rows, block)

    def levelled(self) -> Floats:
        block, rows = self.modifiers.block, np.arange(self.weighted[0].batch.size)
        corrections = [self._out_of_bag(repeat, rows, block) for repeat in range(len(self.forests))]
        return super().levelled() + np.median(corrections, axis=0)

    def _out_of_bag(self, repeat: int, rows: Ints, block: Block) -> Floats:
        local = self.forests[repeat].at(block, self.unseen[repeat][:, rows], Workers(self.plan.threads))
        return correction(local, self.jackknife)

    def _refitted(self, repeat: int, training: Ints, test: Ints, seed: int) -> Floats:
        exact, weighted = self.repeats[repeat].take(training), self.weighted[repeat].take(training)
        layout, block, new = self.modifiers.layout, self.modifiers.block.take(training), self.modifiers.block.take(test)
        folds = Folds.crossed(fresh_folds(weighted, seed).split)
        fit, start = cross_fitted(self.plan, weighted, folds, layout, block, seed, self.learner)
        forest, _ = _grown(self.plan, self.settings, exact, weighted, start, layout, block, salt(seed, _FOREST))
        return combined([by_fold(fit, new)], [forest.at(new)], self.jackknife)[0]


def learn(plan: Plan, row: Estimate, evidence: Evidence, modifiers: Modifiers, settings: CausalForest) -> ForestLearner:
    """Cross-fit the start on the fit's own folds, and grow each repeat's trees on what its held-out effects leave."""
    if (size := round(evidence.batch.stands_for.sum())) < _FEWEST_ROWS:
        raise DMLError(f"A causal forest needs {_FEWEST_ROWS} rows, and there are {size}. Use cate(on) alone.")
    learner = Tree(prune=1.0) if settings.start is None else as_learner(settings.start)  # such a tree is the mean
    if plan.roles.z:

        def signal(scored: Scored) -> Scored:
            return _linearised(plan, scored, evidence.coefficient, modifiers, learner)

        start = meta_learners.learn(plan, row, evidence, modifiers, learner, flexible=True, signal=signal)
        exact = [_one_treatment(scored, evidence.coefficient) for scored in Scored.each(evidence)]
        alert = f"{weak.describe(row.weak)}: the forest's intervals may not cover." if row.weak else None
        start = replace(start, repeats=exact, note=" ".join(filter(None, [start.note, alert])) or None)
    else:
        start = meta_learners.learn(plan, row, evidence, modifiers, learner, flexible=True)
    grown = [
        _grown(plan, settings, *each, modifiers.layout, modifiers.block, salt(each[0].repeat.seed, _FOREST))
        for each in zip(start.repeats, start.weighted, start.held_out, strict=True)
    ]
    forests, unseen = zip(*grown, strict=True)
    return ForestLearner(**vars(start), settings=settings, forests=forests, unseen=unseen)


def _one_treatment(scored: Scored, own: int) -> Scored:
    """One coefficient's score: without the other treatments' effects, and with an instrument that moves it alone."""
    (outcome, regressors, instruments), root = scored.terms, scored.repeat.solution.root
    others = np.delete(root.estimate, own) @ np.delete(regressors, own, axis=0)
    if len(regressors) > 1:
        instruments = root.bread[own : own + 1] @ instruments
    return replace(scored, terms=Terms(outcome - others, regressors[own : own + 1], instruments))


def _linearised(plan: Plan, scored: Scored, own: int, modifiers: Modifiers, learner: Learner) -> Scored:
    """A regression whose slope is the effect: one Newton step from the fit's estimate θ.

    Its regressor is what the instrument moves the treatment by, which is learned first, since compliance varies. Its
    outcome is θ times that, plus the score's residual.
    """
    scored, level = _one_treatment(scored, own), scored.repeat.solution.estimate[own]
    outcome, (treatment,), instrument = scored.terms
    first, seed = replace(scored, terms=Terms(treatment, instrument, instrument)), salt(scored.repeat.seed, _COMPLIANCE)
    moved = instrument * cross_fitted(plan, first, scored.folds, modifiers.layout, modifiers.block, seed, learner)[1]
    return replace(scored, terms=Terms(outcome + level * (moved[0] - treatment), moved, moved), noise=None)


def _grown(
    plan: Plan,
    settings: CausalForest,
    exact: Scored,
    weighted: Scored,
    start: Floats,
    layout: Layout,
    block: Block,
    seed: int,
) -> tuple[HonestForest, Bits]:
    """Trees on the `exact` score less the `start`'s effects, with the weights and the instrument of `weighted`."""
    batch = weighted.repeat.sandwich.independent(weighted.batch)
    order, (outcome, (treatment,), _) = hash_order(batch.ids), exact.terms
    training = Training(
        block=block.take(order),
        levels=layout.sizes,
        outcome=(outcome - start * treatment)[order],
        treatment=treatment[order],
        instrument=weighted.terms.instruments[0, order],
        weights=batch.weights[order],
        clusters=[batch.cluster_places(way)[1][order] for way in range(len(batch.clusters))],
        counts=None if batch.counts is None else np.ceil(batch.counts[order]).astype(np.int64),
        originals=_originals(batch, order),
    )
    features = settings.features(len(layout.sources))
    forest, unseen = grow_forest(training, settings.trees, settings.min_leaf, features, seed, Workers(plan.threads))
    return forest, unseen[:, order.argsort()]


def _originals(batch: Batch, order: Ints) -> list[Ints]:
    """Under `frequencies`, a number that the copies of a row share, so that no leaf holds only those.

    A table of 0/1 outcomes and treatments is exempt: it counts people, and has at most four rows for any leaf's cell.
    """
    if batch.counts is None or len(batch.clusters) or all(len(np.unique(each)) <= 2 for each in batch.targets):
        return []
    _, first, place = np.unique(batch.positions[order], return_index=True, return_inverse=True)
    return [first[place]]
