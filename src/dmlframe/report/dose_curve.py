"""The chart of a dose response or of quantile effects: the dose or the quantile across, and a curve with its band."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np

from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, GREY, MOST_PANELS, Chart, Record, layer
from dmlframe.report.estimates import ESTIMATOR, Estimates, distinct

_ALONG = {"dose_response": "dose", "qte": "quantile"}
_MOST_COLOURS = 4  # more bands than this hide each other
_FEW_DOSES = 12  # which are each marked


def curve_column(estimates: Estimates) -> str | None:
    """`dose` or `quantile`, if each estimate is at some value of it, and there are several values."""
    names = {str(label).partition("(")[0] for label in estimates.columns.get("estimand", ())}
    along = _ALONG.get(names.pop()) if len(names) == 1 else None
    if along is None or along not in estimates.columns:
        return None
    places = estimates.numbers(along)[~np.isnan(estimates.numbers("estimate"))]
    return along if len(set(places.tolist())) > 1 and not np.isnan(places).any() else None


def dose_curve(
    estimates: Estimates, along: str, title: str, colour: list[Hashable] | None, panels: list[Hashable] | None
) -> Chart:
    """A few curves share a panel in colours. More get a panel each, as do outcomes and treatments."""
    doses, estimate, low, high = map(estimates.numbers, (along, "estimate", "conf_low", "conf_high"))
    others = [key for key in estimates.keys if key != along]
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
    if along == "quantile":
        records += [{"panel": panel, "zero": 0.0} for panel in shown]
        independent = "y" * bool({"term", "outcome"} & set(panels))
    failed = int((~drawn).sum())
    captions = [
        estimates.shared(name for name in others if name in (*estimates.groups, *ESTIMATOR)),
        f"The band covers all the {along}s at once."
        if "joint" in estimates.texts("interval")
        else f"The band is the interval at each {along}.",
        f"The first {MOST_PANELS} of {len(every):,} panels. Filter for others." if len(every) > MOST_PANELS else "",
        f"Not shown: {failed:,} of {estimates.height:,} rows, which have no estimate." if failed else "",
    ]
    return charts.assemble(_layers(estimates, along, colour), records, title, captions, None, independent)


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


def _layers(estimates: Estimates, along: str, colour: list[Hashable]) -> list[object]:
    outcome = estimates.constant("outcome")
    across, up = estimates.constant("term") or "Dose", f"Mean of {outcome}" if outcome else "Mean"
    guide: dict[str, object] = {"grid": False}
    if along == "quantile":
        across, up = f"Quantile of {outcome or 'the outcome'}", estimates.constant("estimand") or "Effect"
        if len(levels := distinct(estimates.numbers(along).tolist())) <= _FEW_DOSES:
            guide |= {
                "values": sorted(each for each in levels if each == each),
                "format": ".4~g",
                "tickCount": _FEW_DOSES,
            }
    x = charts.quantity("dose", across, guide, nice=False, padding=8)
    shared, style = {"x": x, "detail": {"field": "stretch", "type": "nominal"}}, {"color": COLOURS[0]}
    if colour:
        shared["color"] = charts.colour("colour", estimates.title(colour), distinct(estimates.joined(colour)))
        style = {}

    def y(field: str) -> dict[str, object]:
        return charts.quantity(field, up)

    span = {**shared, "y": y("low"), "y2": {"field": "high"}}
    zero = [layer("rule", "zero", color=GREY, strokeDash=[4, 3]).encode(y=y("zero"))] if along == "quantile" else []
    return [
        *zero,
        layer("area", "low", opacity=0.18, **style).encode(**span),
        layer("line", "estimate", strokeWidth=2, **style).encode(**shared, y=y("estimate")),
        layer("rule", "marked", **style).encode(**span),
        layer("point", "marked", filled=True, opacity=1, size=40, **style).encode(**shared, y=y("estimate")),
    ]
