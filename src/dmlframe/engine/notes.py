"""What a result says about itself."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from dmlframe.engine.rows import Loss, Trial
from dmlframe.errors import InapplicableError, listed
from dmlframe.inference.scores import Sums
from dmlframe.inference.weak import STRONG
from dmlframe.learners.task import Fitted, Known
from dmlframe.models.base import Equation

VOID = "Weak instruments: they do not predict the treatment at all (first-stage F = 0), so no effect can be ruled out."
_WORSE_THAN_MEAN = -0.25  # out-of-fold R²


def check_variation(equation: Equation, losses: Mapping[Fitted, Loss], siblings: Sequence[Hashable]) -> None:
    """A treatment that a learner predicts all but perfectly leaves only the learner's own error to estimate from."""
    for fit in equation.fits["d"]:
        if losses[fit].r2 > (0.98 if fit.task.target.binary else 1 - 1e-7):
            raise InapplicableError(
                f"{fit.task.target.name!r} is all but fully explained by the controls (R² = {losses[fit].r2:.4f}): "
                "no effect is identified. Look for a control that decides it or follows from it."
                + (
                    f" The other treatments ({listed(siblings)}) count as controls: beside its own square or "
                    "interaction, a treatment needs a linear learner such as 'lasso'."
                )
                * bool(siblings)
            )


def check_spread(equation: Equation, sums: Sums) -> None:
    """An estimate that rests on one row fits it exactly, and its standard error then means nothing."""
    if (rows := sums.effective_rows).min() < 1.2:
        what = "the instrument for " * (equation.instrument is not None) + repr(equation.labels[int(rows.argmin())][0])
        raise InapplicableError(
            f"One row holds over 90% of what the controls leave of {what}, so the estimate would rest on it alone. "
            "Look for a wild value, such as a code for missing, there or in a control."
        )


def weak_note(first_stage_f: float) -> str:
    return f"Weak instrument (first-stage F = {first_stage_f:.3g}): the interval and p-value are Anderson-Rubin's."


def alerts(trials: Sequence[Trial], first_stage_f: float, given: bool) -> tuple[str, ...]:
    """Notes that call for a warning."""
    found = []
    if first_stage_f < STRONG:
        found.append(weak_note(first_stage_f))
    if clipped := max(trial.overlap.clipped if trial.overlap else 0 for trial in trials):
        assert trials[0].equation.propensity is not None
        low, high = (bound[-1, 0] for bound in trials[0].equation.propensity.bounds)
        found.append(f"{clipped:,} propensities were clipped to [{low:.3g}, {high:.4g}].")
    for role, fits in trials[0].equation.fits.items():
        for index, fit in enumerate(fits):
            found.extend(note for trial in trials for note in trial.equation.fits[role][index].notes)
            found.extend(_thin_levels(fit))
            r2 = sum(trial.losses[role][index].r2 for trial in trials) / len(trials)
            # With few rows, even the mean of the other folds misses by a good deal.
            if r2 < _WORSE_THAN_MEAN - 10 / fit.task.rows and not given and not isinstance(fit, Known):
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


def remarks(trials: Sequence[Trial], rows: int) -> tuple[str, ...]:
    """Notes that need no warning."""
    width, crossed = trials[0].context.design.controls.layout.width, trials[0].equation.folds.count > 1
    bound = 1.0 if crossed else 2.0
    if width * math.log(max(width, 1)) <= bound * (rows if crossed else math.sqrt(rows)):
        return ()
    kept, unsplit, split = sparsity(trials, rows)
    ratio, name = (split, "s·ln p/n") if crossed else (unsplit, "s·ln p/√n")
    if ratio > bound:
        return (f"The lasso kept {kept:.0f} controls, many for {rows:,} rows ({name} = {ratio:.2g}): bias may remain.",)
    return ()
