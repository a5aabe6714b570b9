"""The chart of the bounds on an effect, as an unobserved confounder grows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.effects.sensitivity import Refit, answerable, sensitivity
from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import read
from dmlframe.report.fits import choose
from dmlframe.results.values import Results

# Wide enough for any robustness value, so that one call to `sensitivity` serves. The bounds are nearly straight.
_SHARES = np.array([0, *np.geomspace(0.002, 0.25, 18), *np.linspace(0.3, 0.95, 14)])
_LABEL_WIDTH = 0.04  # of the axis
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
    table = read(bounds, keyed=False)
    numbers = {
        name: table.numbers(name).reshape(len(fits.rows), -1) for name in (*_CURVES, "cf_y", "cf_d", "robustness_value")
    }
    scenarios = len(shares) ** 2
    own = slice(scenarios, table.height // len(fits.rows))
    multiples = table.numbers("times")[own]
    pairs = zip(table.texts("benchmark")[own], multiples, strict=True)
    names = [name if (multiples == 1).all() else f"{k:g}\N{MULTIPLICATION SIGN} {name}" for name, k in pairs]
    marked = "as strong as" if (multiples == 1).all() else "at these multiples of"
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
        records += [{"panel": panel, "x": mark, "benchmark": name} for mark, name in zip(marks, names, strict=True)]
        records += [{"panel": panel, "x": x, "label": label} for x, label in _labels(marks, names, min(reach, 1))]
    captions = fits.captions(
        f"Dark: the bounds, with rho = {rho:g}. Light: their one-sided {100 * level:g}% limits.",
        "The point is the robustness value, where the bounds reach zero.",
        f"Upright lines mark confounders {marked} the controls named." if names else "",
    )
    independent = "xy" if fits.labels.varying(["outcome", "term"]) else "x"
    return charts.assemble(_layers(), records, charts.effect_title(fits.labels), captions, None, independent)


def _labels(marks: Floats, names: list[str], reach: float) -> list[tuple[float, str]]:
    """One label for each run of lines that are too close to have their own, which names the strongest of them."""
    runs: list[list[int]] = []
    for place in np.argsort(-marks, kind="stable").tolist():
        if runs and marks[runs[-1][0]] - marks[place] < _LABEL_WIDTH * reach:
            runs[-1].append(place)
        else:
            runs.append([place])
    return [(marks[first], names[first] + (f" and {len(rest)} weaker" if rest else "")) for first, *rest in runs]


def _layers() -> list[Any]:
    x = charts.quantity("x", "Confounder's share of residual variance", {"format": "~%"}, nice=False)

    def y(field: str) -> dict[str, Any]:
        return charts.quantity(field, "Effect")

    def area(stem: str, opacity: float) -> Any:
        marks = layer("area", f"{stem}_low", color=COLOURS[0], opacity=opacity)
        return marks.encode(x=x, y=y(f"{stem}_low"), y2={"field": f"{stem}_high"})

    return [
        area("conf", 0.15),
        area("bound", 0.25),
        layer("line", "estimate", color=COLOURS[0]).encode(x=x, y=y("estimate")),
        layer("rule", "zero", color=GREY, strokeDash=[4, 3]).encode(y=y("zero")),
        layer("rule", "benchmark", color=GREY).encode(x=x),
        layer("text", "label", angle=270, align="right", dx=-4, dy=8, limit=150).encode(
            x=x, y={"value": 0}, text={"field": "label", "type": "nominal"}
        ),
        layer("circle", "crossing", color=COLOURS[1], size=60, opacity=1).encode(x=x, y=y("crossing")),
        layer("text", "crossing", color=COLOURS[1], align="left", dx=5, dy=-8, fontWeight="bold").encode(
            x=x, y=y("crossing"), text={"field": "text", "type": "nominal"}
        ),
    ]
