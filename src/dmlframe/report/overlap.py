"""The chart of propensities in each arm."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.report import charts
from dmlframe.report.binning import histograms
from dmlframe.report.charts import GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import distinct, printable
from dmlframe.report.fits import choose
from dmlframe.results.values import Results


def _chances(offers: Mapping[str, Any], batch: Batch) -> tuple[Floats, Floats]:
    return offers["chances"](batch), offers["members"](batch)[::-1]


def plot_overlap(results: Results, rows: Rows) -> Chart:
    refusal = (
        "plot_overlap needs a treatment with arms, and a method that uses controls and no absorb=. "
        "For a continuous treatment, use plot_residuals()."
    )
    fits = choose(results, rows, lambda row, evidence: "chances" in evidence.offers, refusal)
    records: list[Record] = []
    for panel, _, evidence in fits:
        edges, shares = histograms(evidence.rows, partial(_chances, evidence.offers))
        for arm, sign, own in zip(map(printable, evidence.offers["arms"][::-1]), (1, -1), shares, strict=True):
            records += [
                {"panel": panel, "arm": arm, "low": edges[i], "high": edges[i + 1], "share": sign * own[i]}
                for i in np.flatnonzero(own)
            ]
        records += [
            {"panel": panel, "clip": bound} for bound in evidence.offers.get("bounds", ()) if bound <= edges[-1]
        ]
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
