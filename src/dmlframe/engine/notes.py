"""What a result says about itself."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from dmlframe.engine.prepare import Prepared
from dmlframe.equations.base import Nuisance
from dmlframe.planning.plan import Plan
from dmlframe.results.details import sparsity
from dmlframe.results.values import Repeat

VOID = "Weak instruments: they do not predict the treatment at all (first-stage F = 0), so no effect can be ruled out."
_WORSE_THAN_MEAN = -0.25  # out-of-fold R²


def withheld(repeat: Repeat, coefficient: int, term: Hashable) -> str | None:
    """Why a solved equation has no standard error. An estimate that rests on one row fits it exactly."""
    if repeat.withheld is None and repeat.solution.root.sums.effective_rows[coefficient] < 1.2:
        what = f"the instrument for {term!r}" if repeat.instrument else repr(term)
        return (
            f"One row holds over 90% of what the controls leave of {what}, "
            "so the estimate rests on it alone. Look for a wild value, there or in a control."
        )
    return repeat.withheld


def alerts(repeats: Sequence[Repeat], plan: Plan) -> tuple[str, ...]:
    """Notes that call for a warning."""
    found = list(next((each.alerts for each in repeats if each.alerts), ()))
    for role in repeats[0].nuisances:
        for same in zip(*(each.nuisances[role] for each in repeats), strict=True):
            first, r2 = same[0], sum(each.r2 for each in same) / len(same)
            found += [note for each in same for note in each.notes]
            found += [] if plan.score == "auto" else _thin_levels(first, repeats[0].sandwich.rows)
            # With few rows, or few stretches of time, even the mean of the other folds misses by a good deal.
            units = first.learned_from if (stretches := repeats[0].sandwich.stretches) is None else len(stretches)
            if first.learned_from and r2 < _WORSE_THAN_MEAN - 10 / units:
                found.append(f"The learner predicts {first.target!r} much worse than its mean does (R² = {r2:.2f}).")
    return tuple(found)


def _thin_levels(nuisance: Nuisance, rows: int) -> list[str]:
    """Notes on levels that matter but have few rows each. They are learned only in part, and the rest confounds."""
    layout, kept = nuisance.layout, nuisance.kept
    if kept is None or not layout.levels:
        return []
    return [
        f"Control {name!r} matters, but has only {rows / size:.1f} rows for each level: pass it as absorb= instead."
        for name, first, size in zip(layout.sources[len(layout.names) :], layout.first, layout.sizes, strict=True)
        if size >= 30 and rows < 8 * size and kept[:, first - 1 : first - 1 + size].mean() > 0.25
    ]


def remarks(prepared: Prepared, repeats: Sequence[Repeat], dof: float) -> tuple[str, ...]:
    """Notes that need no warning, or whose warning is one for the whole call."""
    density = _density(repeats, prepared.fitted.controls.layout.width, prepared.design.rows)
    errors = prepared.sandwich.note(dof), _lasting_effects(prepared)
    return tuple(filter(None, [*dropped(prepared), *prepared.remarks, density, *errors]))


def _lasting_effects(prepared: Prepared) -> str | None:
    """A note on a panel whose errors allow only for dependence that fades."""
    roles, clusters = prepared.design.schema.roles, prepared.sandwich.clusters
    if not roles.serial or len(clusters) > 1 or prepared.within or prepared.design.rows < 2 * clusters[0]:
        return None
    return "serial= does not allow for lasting differences between units. In a panel, add absorb= or cluster= on them."


def dropped(prepared: Prepared) -> tuple[str, ...]:
    count = prepared.design.dropped
    return (f"Dropped {count:,} rows with missing values.",) if count else ()


def _density(repeats: Sequence[Repeat], width: int, rows: int) -> str | None:
    """A note if a lasso kept more controls than its theory allows for."""
    crossed = repeats[0].folds.count > 1
    bound = 1.0 if crossed else 2.0
    if width * math.log(max(width, 1)) <= bound * (rows if crossed else math.sqrt(rows)):
        return None
    kept, unsplit, split = sparsity(repeats, width, rows)
    ratio, name = (split, "s·ln p/n") if crossed else (unsplit, "s·ln p/√n")
    if ratio > bound:
        return f"The lasso kept {kept:.0f} controls, many for {rows:,} rows ({name} = {ratio:.2g}): bias may remain."
    return None
