"""Whether the variation that a learner predicts is real, judged on rows that come after those it trained on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.core.samples import merge
from dmlframe.effects.groups import level_effects
from dmlframe.effects.meta_learners import MetaLearner, check_split
from dmlframe.effects.projection import Projection
from dmlframe.effects.scored import Scored
from dmlframe.inference.scores import Sums
from dmlframe.inference.summary import over_repeats
from dmlframe.kernels.hashing import scramble
from dmlframe.planning.plan import Plan
from dmlframe.results.values import Estimate

_TIES = 0x71E5  # keeps the order of tied rows apart from the folds


@dataclass(frozen=True, eq=False)
class Forward:
    """A projection's effects for each fold from the folds before it alone, as `MetaLearner.forward` has a learner's."""

    plan: Plan
    row: Estimate
    repeats: Sequence[Scored]
    forward: Sequence[Floats]


def forward_of(plan: Plan, model: MetaLearner | Projection) -> MetaLearner | Forward:
    """The model with `forward`: each fold's effects, as predicted from the folds before it alone."""
    if not isinstance(model, Projection):
        return model
    evidence = model.row.evidence
    assert evidence is not None
    check_split(evidence)
    values, repeats = model.basis.values(model.modifiers.block), Scored.each(evidence)
    forward = np.full((len(repeats), evidence.batch.size), np.nan)
    for scored, out in zip(repeats, forward, strict=True):
        of_block = cache(partial(_block_sums, scored, values))
        for _, training, test in scored.forward_steps():
            sums = merge([of_block(block) for block in np.flatnonzero(np.bincount(scored.block[training])).tolist()])
            # The first folds may lack a level, which then counts as average. The scales keep units out of that choice.
            scale = np.sqrt(np.abs(sums.jacobian.diagonal())).clip(min=1e-150)
            solved = np.linalg.lstsq(sums.jacobian / np.outer(scale, scale), sums.moment / scale, rcond=1e-10)[0]
            out[test] = (solved / scale).reshape(-1, len(values))[evidence.coefficient] @ values.take(test, axis=1)
    if np.isnan(forward).all(axis=1).any():
        raise DMLError("No fold has rows before it to learn from, so the projection cannot be judged out of fold.")
    return Forward(plan, model.row, repeats, list(forward))


def _block_sums(scored: Scored, basis: Floats, block: int) -> Sums:
    """What the rows of one block of the folds add to a projection."""
    rows = np.flatnonzero(scored.block == block)
    part = replace(scored, noise=None, leverage=None).take(rows).times(basis.take(rows, axis=1))
    return part.score.sums(part.batch)


def quantile_effects(model: MetaLearner | Forward, count: int, joint: float | None) -> list[Estimate]:
    """The effect in each of `count` groups of equal weight, from the lowest predictions to the highest."""
    pairs = list(zip(model.repeats, model.forward, strict=True))
    levels = [_quantiles(scored, predictions, count) for scored, predictions in pairs]
    pooled = replace(model.row, request=model.row.request._replace(method="dml2"))  # the first fold has no rows here
    findings = []
    assert model.row.evidence is not None
    # The learner's score has one treatment. With several, each quantile solves for them all, as a group's effect does.
    scores = model.repeats if len(model.repeats[0].repeat.solution.estimate) == 1 else Scored.each(model.row.evidence)
    for finding in level_effects(model.plan, pooled, scores, levels, joint):
        code = finding.details["level"]
        means = [
            np.average(predictions[rows], weights=_precision(scored)[rows])
            for (scored, predictions), codes in zip(pairs, levels, strict=True)
            if (rows := codes == code).any()
        ]
        details = {**finding.details, "quantile": code + 1, "predicted": float(np.median(means))}
        findings.append(replace(finding, request=model.row.request, details=details))
    return findings


def _quantiles(scored: Scored, predictions: Floats, count: int) -> Ints:
    """Each row's quantile within its fold, since each fold's model has a level and a spread of its own."""
    codes, batch = np.full(len(predictions), -1), scored.batch
    for rows in _fold_members(scored, predictions):
        order = rows[np.lexsort([scramble(batch.ids[rows], _TIES), predictions[rows]])]
        weights = batch.weights[order]
        codes[order] = (weights.cumsum() - weights / 2) / weights.sum() * count
    return codes


def _fold_members(scored: Scored, predictions: Floats) -> list[Ints]:
    """The rows of each fold that has predictions."""
    return [np.flatnonzero(scored.block == fold) for fold in np.unique(scored.block[~np.isnan(predictions)])]


def _precision(scored: Scored) -> Floats:
    return scored.batch.weights * scored.terms.regressors[0] ** 2


def calibration(model: MetaLearner) -> Estimate:
    """The slope of the signal on the prediction: 0 if the predicted variation is noise, and 1 if it is to scale."""
    slopes, flat = [], "The learner predicts the same effect for every row."
    for scored, predictions in zip(model.weighted, model.forward, strict=True):
        centred, instrument = np.zeros((2, len(predictions)))
        precision = _precision(scored)
        for trained, rows in enumerate(_fold_members(scored, predictions), 1):
            centred[rows] = predictions[rows] - np.average(predictions[rows], weights=precision[rows])
            spread = np.sqrt(np.average(centred[rows] ** 2, weights=precision[rows]))
            # A fold counts by how much its model had to learn from, and not by how widely that model guesses.
            if spread > 1e-9 * np.abs(predictions[rows]).max():
                instrument[rows] = centred[rows] / spread * trained**0.5
        rows = np.flatnonzero(~np.isnan(predictions))
        if instrument.any():
            ones = np.ones(len(rows))
            part = scored.take(rows).times(np.array([ones, centred[rows]]), np.array([ones, instrument[rows]]))
            try:
                solution = part.solve()
            except InapplicableError:
                flat = "The learner's predictions vary in hardly more than one cluster."
            else:
                slopes.append((float(solution.estimate[1]), float(solution.std_error[1])))
    if 2 * len(slopes) <= len(model.repeats):
        return model.row.finding({}, len(rows), flat)
    return model.row.finding({}, len(rows), None, *over_repeats(*zip(*slopes, strict=True)), solution.dofs[1])
