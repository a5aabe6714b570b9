"""The chart of the bounds on an effect, as an unobserved confounder grows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.effects.sensitivity import Refit, answerable, sensitivity
from dmlframe.report import charts
from dmlframe.report.bounds import benchmark_names
from dmlframe.report.charts import COLOURS, GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import read
from dmlframe.report.fits import choose
from dmlframe.results.values import Results

# Wide enough for any robustness value, so that one call to `sensitivity` serves. The bounds are nearly straight.
_SHARES = np.array([0, *np.geomspace(0.002, 0.25, 18), *np.linspace(0.3, 0.95, 14)])
_MOST_BENCHMARKS = 15
_STEP = 15  # pixels between two benchmarks
_CURVES = ("estimate", "bound_low", "bound_high", "conf_low", "conf_high")


def equal_share(cf_y: Floats, cf_d: Floats) -> Floats:
    """The s for which cf_y = cf_d = s gives the same bias: the root of s²/(1 − s) = cf_y·cf_d/(1 − cf_d)."""
    squared = cf_y * cf_d / (1 - cf_d)
    return (np.sqrt(squared**2 + 4 * squared) - squared) / 2


def plot_sensitivity(
    results: Results, refit: Refit, rows: Rows, rho: float, benchmark: Any, level: float, times: Any
) -> Chart:
    answerable(results, False)
    fits = choose(
        results,
        rows,
        lambda row, evidence: "riesz" in evidence.offers and (benchmark is None or row.request.method != "unadjusted"),
        "None of these rows has an estimate, and controls to benchmark against.",
    )
    shares = _SHARES.tolist()
    shown = replace(results, rows=fits.rows)
    bounds = sensitivity(shown, refit, shares, shares, rho, benchmark, level, "predictions", times)
    table = read(bounds, bounds=True)
    numbers = {
        name: table.numbers(name).reshape(len(fits.rows), -1) for name in (*_CURVES, "cf_y", "cf_d", "robustness_value")
    }
    scenarios = len(shares) ** 2
    names = benchmark_names(table)[scenarios : table.height // len(fits.rows)]
    _, floor = charts.panel_size(len(fits.rows) > 1)
    records: list[Record] = []
    for i, (panel, _, _) in enumerate(fits):
        value = numbers["robustness_value"][i, 0]
        marks = equal_share(numbers["cf_y"][i, scenarios:], numbers["cf_d"][i, scenarios:])
        reach = 1.3 * np.nanmax([value, *marks, 0.01])
        for step in range(min(int(_SHARES.searchsorted(reach)) + 1, len(shares))):
            diagonal = step * (len(shares) + 1)
            records.append(
                {"panel": panel, "x": shares[step], **{name: numbers[name][i, diagonal] for name in _CURVES}}
            )
        records.append({"panel": panel, "zero": 0.0})
        if value < 1:
            records.append({"panel": panel, "x": value, "crossing": 0.0, "text": f"{value:.1%}"})
        # Each benchmark has a row of its own beneath the bounds, so that no name can overprint another.
        for rank, j in enumerate(np.argsort(-marks, kind="stable")[:_MOST_BENCHMARKS].tolist(), 1):
            bar = {"benchmark": names[j], "x": marks[j], "text": f"{marks[j]:.1%}", "depth": floor + 6 + rank * _STEP}
            records.append({"panel": panel, **bar, "overturns": bool(marks[j] >= value)})
    drawn = min(len(names), _MOST_BENCHMARKS)
    captions = fits.captions(
        f"Dark: the bounds, with rho = {rho:g}. Light: their one-sided {100 * level:g}% limits.",
        "The orange point is the robustness value, where the bounds reach zero.",
        "A bar is a confounder like the controls named. It is orange if it could undo the effect." if names else "",
        f"The {drawn} strongest of {len(names):,} benchmarks. sensitivity() has them all."
        if drawn < len(names)
        else "",
    )
    independent = "xy" if fits.labels.varying(["outcome", "term"]) else "x"
    height = floor + (drawn and 18 + drawn * _STEP)
    title = charts.titled("Sensitivity to confounding", fits.labels)
    return charts.assemble(_layers(floor, drawn > 0), records, title, captions, height, independent)


def _layers(floor: int, benchmarked: bool) -> list[Any]:
    x = charts.quantity("x", "Confounder's share of residual variance", {"format": "~%"}, nice=False)

    def y(field: str) -> dict[str, Any]:
        return charts.quantity(field, "Effect", range=[floor, 0])

    def area(stem: str, opacity: float) -> Any:
        marks = layer("area", f"{stem}_low", color=COLOURS[0], opacity=opacity)
        return marks.encode(x=x, y=y(f"{stem}_low"), y2={"field": f"{stem}_high"})

    depth = {"field": "depth", "type": "quantitative", "scale": None, "axis": None}
    colour = {"condition": {"test": "datum.overturns", "value": COLOURS[1]}, "value": GREY}
    benchmarks = [
        layer("rule", "crossing", color=COLOURS[1], strokeDash=[2, 2]).encode(x=x),
        layer("rule", "benchmark", strokeWidth=7).encode(x=x, x2={"datum": 0}, y=depth, color=colour),
        layer("text", "benchmark", align="left", dx=4, fontSize=9, color=GREY).encode(
            x=x, y=depth, text={"field": "text", "type": "nominal"}
        ),
        layer("text", "benchmark", align="right", dx=-6, limit=280, fontSize=10).encode(
            x={"value": 0}, y=depth, text={"field": "benchmark", "type": "nominal"}
        ),
    ]
    return [
        area("conf", 0.15),
        area("bound", 0.25),
        layer("line", "estimate", color=COLOURS[0]).encode(x=x, y=y("estimate")),
        layer("rule", "zero", color=GREY, strokeDash=[4, 3]).encode(y=y("zero")),
        *(benchmarks if benchmarked else ()),
        layer("circle", "crossing", color=COLOURS[1], size=60, opacity=1).encode(x=x, y=y("crossing")),
        layer("text", "crossing", color=COLOURS[1], align="left", dx=5, dy=-8, fontWeight="bold").encode(
            x=x, y=y("crossing"), text={"field": "text", "type": "nominal"}
        ),
    ]
