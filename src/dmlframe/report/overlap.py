"""The chart of propensities in each arm."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.report import charts
from dmlframe.report.binning import histograms
from dmlframe.report.charts import GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import distinct, printable
from dmlframe.report.fits import Fits, choose
from dmlframe.results.values import Results


class _Picture(NamedTuple):
    arms: list[str]
    edges: Floats
    shares: Floats
    bounds: set[float]
    places: list[int]  # of the fits that have it


def _chances(offers: Mapping[str, Any], batch: Batch) -> tuple[Floats, Floats]:
    return offers["chances"](batch), offers["members"](batch)[::-1]


def plot_overlap(results: Results, rows: Rows) -> Chart:
    refusal = (
        "plot_overlap needs a treatment with arms, and a method that uses controls and no absorb=. "
        "For a continuous treatment, use plot_residuals()."
    )
    fits = choose(results, rows, lambda row, evidence: "chances" in evidence.offers, refusal)
    records: list[Record] = []
    pictures = _pictures(fits)
    for panel, (arms, edges, shares, bounds, _) in zip(_names(fits, pictures), pictures, strict=True):
        for arm, sign, own in zip(arms, (1, -1), shares, strict=True):
            records += [
                {"panel": panel, "arm": arm, "low": edges[i], "high": edges[i + 1], "share": sign * own[i]}
                for i in np.flatnonzero(own)
            ]
        records += [{"panel": panel, "clip": bound} for bound in sorted(bounds) if bound <= edges[-1]]
    top = max(record.get("high", 0) for record in records)

    def x(field: str) -> dict[str, object]:
        return charts.quantity(field, "Propensity", {"grid": False}, domain=[0, 1 if top > 0.2 else top])

    bars = layer("rect", "share", stroke="white", strokeWidth=0.5).encode(
        x=x("low"),
        x2={"field": "high"},
        y=charts.quantity("share", "Share of the arm", {"labelExpr": "format(abs(datum.value), '~%')"}, zero=True),
        y2={"datum": 0},
        color=charts.colour("arm", None, distinct(record["arm"] for record in records if "arm" in record)),
    )
    clips = layer("rule", "clip", color=GREY, strokeDash=[4, 3]).encode(x=x("clip"))
    captions = fits.captions(
        "Dashed lines mark where propensities are clipped." if any("clip" in record for record in records) else "",
        "The first repeat." if results.plan.repeats > 1 else "",
    )
    return charts.assemble([bars, clips], records, "Overlap between the arms", captions)


def _pictures(fits: Fits) -> list[_Picture]:
    """One for each set of propensities, which outcomes, estimands and methods often share."""
    pictures: list[_Picture] = []
    for place, (_, row, evidence) in enumerate(fits):
        arms = list(map(printable, evidence.offers["arms"][::-1]))
        edges, shares = histograms(evidence.rows, partial(_chances, evidence.offers))
        for picture in pictures:
            alike = picture.arms == arms and fits.rows[picture.places[0]].group == row.group
            if alike and picture.edges[-1] == edges[-1] and np.allclose(picture.shares, shares, rtol=0, atol=1e-9):
                break
        else:
            pictures.append(picture := _Picture(arms, edges, shares, set(), []))
        picture.places.append(place)
        picture.bounds.update(evidence.offers.get("bounds", ()))
    return pictures


def _names(fits: Fits, pictures: list[_Picture]) -> list[str]:
    """Each panel's name, from the labels that tell the panels apart."""
    parts = []
    for key in fits.labels.keys:
        texts = fits.labels.joined([key], named=True)
        own = [" and ".join(filter(None, distinct(texts[place] for place in each.places))) for each in pictures]
        if len(set(own)) > 1:
            parts.append(own)
    names = [", ".join(filter(None, row)) for row in zip([""] * len(pictures), *parts, strict=True)]
    return names if len(set(names)) == len(names) else [f"{name} ({i})" for i, name in enumerate(names, 1)]
