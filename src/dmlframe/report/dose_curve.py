"""The chart of a dose response: the dose across, and the mean outcome as a curve with its band."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np

from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, MOST_PANELS, Chart, Record, layer
from dmlframe.report.estimates import ESTIMATOR, Estimates, distinct

_MOST_COLOURS = 4  # more bands than this hide each other
_FEW_DOSES = 12  # which are each marked


def is_dose_curve(estimates: Estimates) -> bool:
    """Whether each estimate is a mean at some dose, and there are several doses."""
    if "dose" not in estimates.columns or set(estimates.columns.get("estimand", ())) != {"dose_response"}:
        return False
    doses = estimates.numbers("dose")[~np.isnan(estimates.numbers("estimate"))]
    return len(set(doses.tolist())) > 1 and not np.isnan(doses).any()


def dose_curve(estimates: Estimates, title: str, colour: list[Hashable] | None, panels: list[Hashable] | None) -> Chart:
    """A few curves share a panel in colours. More get a panel each, as do outcomes and treatments."""
    doses, estimate, low, high = map(estimates.numbers, ("dose", "estimate", "conf_low", "conf_high"))
    others = [key for key in estimates.keys if key != "dose"]
    colour, panels = _layout(estimates, estimates.varying(others), colour, panels)
    colours, names = estimates.joined(colour), estimates.joined(panels, named=True)
    drawn, curves = ~np.isnan(estimate), estimates.joined(others)
    shown = (every := distinct(name for name, used in zip(names, drawn, strict=True) if used))[:MOST_PANELS]
    records: list[Record] = []
    breaks: Counter[str] = Counter()
    for i in np.argsort(doses, kind="stable").tolist():
        breaks[curves[i]] += not drawn[i]  # no line crosses a dose that has no estimate
        if drawn[i] and names[i] in shown:
            place = {"panel": names[i], "colour": colours[i], "stretch": f"{breaks[curves[i]]} {curves[i]}"}
            records.append(place | {"dose": doses[i], "estimate": estimate[i], "low": low[i], "high": high[i]})
    lengths = Counter(record["stretch"] for record in records)
    for record in records:
        record["marked"] = True if lengths[record["stretch"]] <= _FEW_DOSES else None
    records.sort(key=lambda record: shown.index(record["panel"]))
    independent = "x" * ("term" in panels) + "y" * ("outcome" in panels)
    failed = int((~drawn).sum())
    captions = [
        estimates.shared(name for name in others if name in (*estimates.groups, *ESTIMATOR)),
        "The band covers all the doses at once."
        if "joint" in estimates.texts("interval")
        else "The band is the interval at each dose.",
        f"The first {MOST_PANELS} of {len(every):,} panels. Filter for others." if len(every) > MOST_PANELS else "",
        f"Not shown: {failed:,} of {estimates.height:,} rows, which have no estimate." if failed else "",
    ]
    return charts.assemble(_layers(estimates, colour), records, title, captions, None, independent)


def _layout(
    estimates: Estimates, varying: list[Hashable], colour: list[Hashable] | None, panels: list[Hashable] | None
) -> tuple[list[Hashable], list[Hashable]]:
    free = [name for name in varying if name not in (*(colour or ()), *(panels or ()))]
    if colour is None and panels is not None:
        return free, panels
    if colour is None:
        kinds = ([name for name in free if name in kind] for kind in (ESTIMATOR, estimates.groups))
        colour = next((names for names in kinds if names and estimates.count(names) <= _MOST_COLOURS), [])
    return colour, [name for name in free if name not in colour] if panels is None else panels


def _layers(estimates: Estimates, colour: list[Hashable]) -> list[object]:
    outcome = estimates.constant("outcome")
    x = charts.quantity("dose", estimates.constant("term") or "Dose", {"grid": False}, nice=False, padding=8)
    shared, style = {"x": x, "detail": {"field": "stretch", "type": "nominal"}}, {"color": COLOURS[0]}
    if colour:
        shared["color"] = charts.colour("colour", estimates.title(colour), distinct(estimates.joined(colour)))
        style = {}

    def y(field: str) -> dict[str, object]:
        return charts.quantity(field, f"Mean of {outcome}" if outcome else "Mean")

    span = {**shared, "y": y("low"), "y2": {"field": "high"}}
    return [
        layer("area", "low", opacity=0.18, **style).encode(**span),
        layer("line", strokeWidth=2, **style).encode(**shared, y=y("estimate")),
        layer("rule", "marked", **style).encode(**span),
        layer("point", "marked", filled=True, opacity=1, size=40, **style).encode(**shared, y=y("estimate")),
    ]
