"""The chart of a jump at a cutoff."""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import check_number
from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import printable
from dmlframe.report.fits import choose
from dmlframe.results.values import Results


def plot_discontinuity(results: Results, rows: Rows, bins: int) -> Chart:
    check_number("bins", bins, 2, 200, whole=True)
    refusal = "plot_discontinuity needs a fit with estimand=dmlframe.estimands.RD(...)."
    fits = choose(results, rows, lambda _, evidence: "discontinuity" in evidence.offers, refusal)
    records: list[Record] = []
    adjusted, fuzzy = False, False
    for panel, row, evidence in fits:
        axis, place, bandwidth, pictures = evidence.offers["discontinuity"]
        origin = 0.0 if axis.dtype.is_temporal() else place
        for name, learned, sides in pictures:
            title = ": ".join(filter(None, [panel, printable(name)])) if len(pictures) > 1 else panel
            adjusted, fuzzy = adjusted or learned, fuzzy or name == row.term
            records.append({"panel": title, "cutoff": origin})
            for sign, (values, curve) in zip((-1, 1), sides, strict=True):
                records += [{"panel": title, "x": origin + sign * x, "y": y} for x, y in _means(values, bins).T]
                steps = np.linspace(0, min(bandwidth, values[0, -1]), 21)
                heights = np.polynomial.polynomial.polyval(steps / bandwidth, curve)
                records += [
                    {"panel": title, "side": sign, "x": origin + sign * x, "curve": y}
                    for x, y in zip(steps, heights, strict=True)
                ]
    running = printable(axis.name) + (", days from the cutoff" if axis.dtype.is_temporal() else "")
    outcome = None if fuzzy else fits.labels.constant("outcome") or "Outcome"
    across = charts.quantity("x", running, padding=10, nice=False)
    layers = [
        layer("rule", "cutoff", color=GREY, strokeDash=[4, 3]).encode(x={**across, "field": "cutoff"}),
        layer("circle", "y", color=COLOURS[0], opacity=0.9, size=35).encode(x=across, y=charts.quantity("y", outcome)),
        layer("line", "curve", color=COLOURS[1]).encode(
            x=across, y=charts.quantity("curve", outcome), detail={"field": "side", "type": "nominal"}
        ),
    ]
    captions = fits.captions(
        f"Means in bins{', less what the controls predict' if adjusted else ''}. The curves span the bandwidth.",
        "The outcome's jump over the treatment's is about the estimate."
        if fuzzy
        else "Their gap at the cutoff is the jump that is estimated.",
        "The first repeat." if results.plan.repeats > 1 else "",
    )
    independent = "xy" if fuzzy or fits.labels.varying(["outcome", "estimand"]) else ""
    return charts.assemble(layers, records, charts.effect_title(fits.labels), captions, None, independent)


def _means(rows: Floats, bins: int) -> Floats:
    """The mean distance and value in bins of equal width."""
    distance, weights, values = rows
    places = np.minimum((distance / distance[-1] * bins).astype(np.int64), bins - 1)
    sums = np.array([np.bincount(places, weights * each) for each in (1, distance, values)])
    return sums[1:, sums[0] > 0] / sums[0, sums[0] > 0]
