"""What a result says about itself."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dmlframe.core.errors import InapplicableError, listed
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.rows import Loss, Trial
from dmlframe.learners.task import Fitted, Known
from dmlframe.models.base import Context, Equation
from dmlframe.models.experiments import Adjusted

VOID = "Weak instruments: they do not predict the treatment at all (first-stage F = 0), so no effect can be ruled out."
_WORSE_THAN_MEAN = -0.25  # out-of-fold R²


def check_variation(context: Context, equation: Equation, losses: Mapping[Fitted, Loss]) -> None:
    """A treatment that a learner predicts all but perfectly leaves only the learner's own error to estimate from."""
    flexible, siblings = not context.learners.d.linear, context.design.schema.siblings
    for (name, _), fit in zip(equation.labels, equation.fits["d"], strict=True):
        if flexible and (controls := context.plain.formulas.get(name)):
            cause = f"{name!r} is fully explained by the controls, since it follows from {listed(controls)}"
        elif losses[fit].r2 > (0.98 if fit.task.target.binary else 1 - 1e-7):
            cause = f"{fit.task.target.name!r} is all but fully explained by the controls (R² = {losses[fit].r2:.4f})"
        else:
            continue
        remedy = (
            "Leave out any control that follows from it, and list its own square or interactions in d=. In a "
            "difference in differences, move the group and the period from x= to absorb=."
        )
        if siblings and flexible:
            remedy = f"With a named score=, the other treatments ({listed(siblings)}) are controls: use score='auto'."
        raise InapplicableError(f"{cause}: no effect is identified. {remedy}")


def withheld(trial: Trial, coefficient: int) -> str | None:
    """Why a solved equation has no standard error. An estimate that rests on one row fits it exactly."""
    equation = trial.equation
    if trial.withheld is None and trial.solution.root.sums.effective_rows[coefficient] < 1.2:
        term = repr(equation.labels[coefficient][0])
        what = f"the instrument for {term}" if equation.instrument else term
        return (
            f"One row holds over 90% of what the controls leave of {what}, "
            "so the estimate rests on it alone. Look for a wild value, there or in a control."
        )
    return trial.withheld


def alerts(trials: Sequence[Trial], given: bool) -> tuple[str, ...]:
    """Notes that call for a warning."""
    found = list(next((trial.alerts for trial in trials if trial.alerts), ()))
    for role, fits in trials[0].equation.fits.items():
        for index, fit in enumerate(fits):
            found.extend(note for trial in trials for note in trial.equation.fits[role][index].notes)
            if trials[0].context.score != "auto":
                found.extend(_thin_levels(fit))
            r2 = sum(trial.losses[role][index].r2 for trial in trials) / len(trials)
            # With few rows, even the mean of the other folds misses by a good deal.
            if r2 < _WORSE_THAN_MEAN - 10 / fit.task.rows and not given and not isinstance(fit, (Known, Adjusted)):
                found.append(
                    f"The learner predicts {fit.task.target.name!r} much worse than its mean does (R² = {r2:.2f})."
                )
    return tuple(found)


def _thin_levels(fit: Fitted) -> list[str]:
    """Levels that matter but have few rows each are learned only in part, and the rest confounds."""
    layout, rows = fit.task.features.layout, fit.task.work.rows
    if fit.kept is None or not layout.levels:
        return []
    return [
        f"Control {name!r} matters, but has only {rows / size:.1f} rows for each level: pass it as absorb= instead."
        for name, first, size in zip(layout.sources[len(layout.names) :], layout.first, layout.sizes, strict=True)
        if size >= 30 and rows < 8 * size and fit.kept[:, first - 1 : first - 1 + size].mean() > 0.25
    ]


def sparsity(trials: Sequence[Trial], rows: int) -> tuple[float, float, float]:
    """The most controls that any lasso kept on average, s, then s·ln p/√n and s·ln p/n; NaN without a lasso."""
    kept = [
        np.mean([trial.equation.fits[role][index].kept.sum() / trial.equation.folds.count for trial in trials])  # type: ignore[union-attr]
        for role, fits in trials[0].equation.fits.items()
        for index, fit in enumerate(fits)
        if fit.kept is not None
    ]
    if not kept:
        return math.nan, math.nan, math.nan
    most = float(max(kept))
    size = most * math.log(max(trials[0].context.design.controls.layout.width, 1))
    return most, size / math.sqrt(rows), size / rows


def remarks(prepared: Prepared, trials: Sequence[Trial], dof: float) -> tuple[str, ...]:
    """Notes that need no warning, or whose warning is one for the whole call."""
    found = [*dropped(prepared), *prepared.remarks, _density(trials, prepared.design.rows), prepared.sandwich.note(dof)]
    return tuple(filter(None, found))


def dropped(prepared: Prepared) -> tuple[str, ...]:
    count = prepared.design.dropped
    return (f"Dropped {count:,} rows with missing values.",) if count else ()


def _density(trials: Sequence[Trial], rows: int) -> str | None:
    width, crossed = trials[0].context.design.controls.layout.width, trials[0].equation.folds.count > 1
    bound = 1.0 if crossed else 2.0
    if width * math.log(max(width, 1)) <= bound * (rows if crossed else math.sqrt(rows)):
        return None
    kept, unsplit, split = sparsity(trials, rows)
    ratio, name = (split, "s·ln p/n") if crossed else (unsplit, "s·ln p/√n")
    if ratio > bound:
        return f"The lasso kept {kept:.0f} controls, many for {rows:,} rows ({name} = {ratio:.2g}): bias may remain."
    return None
