"""Leaving out the rows that one arm all but never reaches (Crump, Hotz, Imbens and Mitnik 2009)."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch
from dmlframe.core.errors import InapplicableError
from dmlframe.design.build import Design
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.equations.base import Own
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.regions import region_of

# The bounds that `optimal` chooses from: none, and then two figures' worth at each power of ten.
_BOUNDS = np.array([0, *(round(digits * 10.0**power, 6) for power in range(-5, -1) for digits in range(10, 100))])


def trimmed(design: Design, contrast: Contrast, trim: float | str) -> Contrast:
    """The contrast on the rows whose propensity for each arm that must stand for them is at least a bound."""
    bound = _optimal(design, contrast) if isinstance(trim, str) else trim

    def kept(batch: Batch) -> Mask:
        return _chances(contrast, batch).min(axis=0) >= bound

    def summarise(batch: Batch) -> tuple[Floats, Floats]:
        inside, focus = kept(batch), batch.weights * contrast.weights(batch).focus
        rows = np.array([inside, *(contrast.members(batch) & inside)]) @ batch.stands_for
        return rows, np.array([focus @ inside, focus @ ~inside])

    (rows, *in_arms), (inside, outside) = design.sample.reduce(summarise)
    titles = contrast.propensity.part.titles((0, contrast.arm))
    if min(in_arms) < FEWEST_IN_ARM:
        raise InapplicableError(
            f"trim={trim!r} leaves {min(in_arms):.0f} rows with {titles[np.argmin(in_arms)]}, and an interval needs "
            f"{FEWEST_IN_ARM}. " + ("The arms hardly overlap." if isinstance(trim, str) else "Use trim='optimal'.")
        )
    note = f"Trimming left out no {contrast.whom}."
    if outside:
        arms = titles[0] if contrast.treated_only else "each arm"
        note = (
            f"Describes the {inside / (inside + outside):.1%} of the {contrast.whom} whose chance of {arms} is at "
            f"least {bound:g}."
        )
        if design.controls.layout.width:
            # Almost any wide condition would fit the larger part, so the smaller is described.
            few = inside < outside
            region = region_of(design, lambda batch: kept(batch) == few, lambda batch: contrast.weights(batch).focus)
            note += f" {'They' if few else 'Those left out'} lie {region.words}."
    return replace(contrast, token=object(), kept=kept, own=Own(rows=round(rows), remarks=(note,)))


def _chances(contrast: Contrast, batch: Batch) -> Floats:
    """(1 or 2, rows): of each arm that is weighted. For the treated, it is the other arm's chance within the pair."""
    pair = np.maximum(contrast.propensity.unclipped(batch)[[0, contrast.arm]], 1e-12)
    return pair[:1] / pair.sum(axis=0) if contrast.treated_only else pair


def _optimal(design: Design, contrast: Contrast) -> float:
    """The bound under which the estimate would vary least, if the outcome's noise were the same everywhere."""

    def summarise(batch: Batch) -> Floats:
        chances, weights = _chances(contrast, batch), batch.weights * contrast.weights(batch).focus
        place = _BOUNDS.searchsorted(chances.min(axis=0), side="right") - 1
        return np.array([np.bincount(place, each, len(_BOUNDS)) for each in (weights, (weights / chances).sum(axis=0))])

    mass, variance = design.sample.reduce(summarise)[:, ::-1].cumsum(axis=1)[:, ::-1]
    return float(_BOUNDS[np.argmax(mass**2 / np.maximum(variance, 1e-300))])
