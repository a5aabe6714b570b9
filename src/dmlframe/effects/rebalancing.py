"""A slope's score, balanced afresh along the columns that a question asks about.

Its weights balance the controls. A further column may move the dose's spread, and they then count its levels wrongly.
So each of the score's `directions`, times each level or term of a basis, joins the regression and the weights.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Floats, pseudo_inverse
from dmlframe.core.samples import Resident, Sample
from dmlframe.core.summing import ByLevel
from dmlframe.core.workers import SERIAL
from dmlframe.design.absorb import Effects
from dmlframe.effects.fitted_rows import Rows
from dmlframe.effects.levels import Divided, Part
from dmlframe.effects.scored import Scored
from dmlframe.inference.scores import Noise

_COLLINEAR = 1e-9  # of the largest eigenvalue of the correlations
_MOST_LEVERAGE = 0.4
_FEW_LEVELS = 12


def in_levels(sample: Sample[Divided], effects: Effects | None) -> Sample[Divided]:
    """The sample with every repeat's score balanced inside each level. It costs one pass."""
    if effects is not None and (whole := next(iter(sample.resident or ()))).parts[0].runs.division.count <= _FEW_LEVELS:
        parts = [_jointly(whole.rows, number, part, effects) for number, part in enumerate(whole.parts)]
        return sample.map(lambda old: old._replace(parts=parts))

    def held_out(rows: Rows, number: int, part: Part) -> Part:
        return part._replace(scored=_held_out(part.scored, rows.offered("own_part", number)[part.runs.order]))

    sample = sample.map(lambda old: old._replace(parts=[held_out(old.rows, *each) for each in enumerate(old.parts)]))

    def pieces(rows: Rows, number: int, part: Part) -> list[tuple[int, Floats, slice]]:
        directions = rows.offered("directions", number)
        if effects is not None:
            directions = np.concatenate([directions[:, :1], _swept(directions[:, 1:], effects)], axis=1)
        directions = directions.take(part.runs.order, axis=-1)
        return [(code, directions[..., span], span) for code, span in part.runs.spans()]

    def summarise(divided: Divided) -> tuple[ByLevel[Floats], ...]:
        return tuple(
            ByLevel({code: _sums(part.scored, own, span) for code, own, span in pieces(divided.rows, number, part)})
            for number, part in enumerate(divided.parts)
        )

    solved = [{code: _solved(sums) for code, sums in each.items()} for each in sample.reduce(summarise)]

    def balanced(rows: Rows, number: int, part: Part) -> Part:
        shifts = [_shifts(own, solved[number][code]) for code, own, _ in pieces(rows, number, part)]
        return part._replace(scored=_shifted(part.scored, np.hstack(shifts))) if shifts else part

    return sample.map(lambda old: old._replace(parts=[balanced(old.rows, *each) for each in enumerate(old.parts)]))


def _jointly(rows: Rows, number: int, part: Part, effects: Effects) -> Part:
    """Sweeping mixes the rows of different levels, so a few levels are fitted together, as a basis is."""
    runs = part.runs
    basis = np.zeros((runs.division.count, rows.batch.size))
    basis[runs.codes, runs.order] = 1
    ((scored, _),) = along(Resident([(rows, basis)], SERIAL), number, effects).resident or ()
    return part._replace(scored=scored.take(runs.order, part.scored.batch))


def along(valued: Sample[tuple[Rows, Floats]], number: int, effects: Effects | None) -> Sample[tuple[Scored, Floats]]:
    """One repeat's score, balanced along the basis that lies beside each batch. It costs one pass."""

    def parts(pair: tuple[Rows, Floats]) -> tuple[Scored, Floats]:
        rows, basis = pair
        directions = (rows.offered("directions", number)[:, :, None] * basis).reshape(2, -1, basis.shape[1])
        scored = _held_out(rows.repeats[number], rows.offered("own_part", number))
        return scored, directions if effects is None else _swept(directions, effects)

    solved = _solved(valued.reduce(lambda pair: _sums(*parts(pair), slice(None))))

    def balanced(pair: tuple[Rows, Floats]) -> tuple[Scored, Floats]:
        scored, directions = parts(pair)
        return _shifted(scored, _shifts(directions, solved)), pair[1]

    return valued.map(balanced)


def _held_out(scored: Scored, own: Floats) -> Scored:
    """The score with each row left out of its own fit, as in the directions. Else the weights follow its noise."""
    assert scored.noise is not None
    representer, residual = scored.noise
    terms = scored.terms._replace(outcome=scored.terms.outcome + representer[0] * own)
    return replace(scored, terms=terms, noise=Noise(representer, residual + own))


def _swept(directions: Floats, effects: Effects) -> Floats:
    return np.array([effects.sweep_all(directions[0]), directions[1]])


def _sums(scored: Scored, directions: Floats, span: slice) -> Floats:
    """(directions, 2 + directions): their products with the residual, what the weights miss, and their own products."""
    assert scored.noise is not None
    (values, slopes), weights, (representer, residual) = directions, scored.batch.weights[span], scored.noise
    weighted = values * weights
    missed = slopes @ weights - weighted @ representer[0, span]
    return np.column_stack([weighted @ residual[span], missed, weighted @ values.T])


def _solved(sums: Floats) -> Floats:
    """The coefficients of the residual and of the weights, beside the inverse of the products."""
    inverse = pseudo_inverse(sums[:, 2:], _COLLINEAR)
    return np.column_stack([inverse @ sums[:, :2], inverse])


def _shifts(directions: Floats, solved: Floats) -> Floats:
    """(4, rows): what each row's fit, representer and slope gain, and its leverage before its weight."""
    values, slopes = directions
    return np.vstack([solved[:, :2].T @ values, solved[:, 0] @ slopes, (solved[:, 2:] @ values * values).sum(axis=0)])


def _shifted(scored: Scored, shifts: Floats) -> Scored:
    assert scored.noise is not None
    assert scored.leverage is not None
    old, (fit, representer, slope, leverage) = scored.noise, shifts
    new = Noise(old.representer + representer, old.residual - fit)
    signal = scored.terms.outcome + slope + new.representer[0] * new.residual - old.representer[0] * old.residual
    # The sandwich itself counts the leverage of the representer, which is about one of the five directions.
    leverage = np.maximum(scored.leverage, (0.8 * leverage * scored.batch.weights).clip(max=_MOST_LEVERAGE))
    return replace(scored, terms=scored.terms._replace(outcome=signal), noise=new, leverage=leverage)
