"""The chart of an event study: time across, and the effect before and after treatment."""

from __future__ import annotations

import numpy as np

from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, GREY, MOST_PANELS, Chart, Record, layer
from dmlframe.report.estimates import ESTIMATOR, Estimates, distinct

_SIDES = ("Before treatment", "After treatment")
_MOST_TICKS = 16


def is_event_study(estimates: Estimates) -> bool:
    """Whether each estimate is a DiD's at some event time."""
    if "event_time" not in estimates.columns or not all(
        str(each).startswith("did") for each in estimates.columns.get("estimand", ["did"])
    ):
        return False
    estimated = ~np.isnan(estimates.numbers("estimate"))
    return bool(estimated.any() and not np.isnan(estimates.numbers("event_time")[estimated]).any())


def event_study(estimates: Estimates, title: str) -> Chart:
    """A panel for each combination of the other columns that vary. Joint intervals are drawn as a band."""
    times, estimate, low, high = map(estimates.numbers, ("event_time", "estimate", "conf_low", "conf_high"))
    others = [key for key in estimates.keys if key not in ("event_time", "period")]
    panels, joint = estimates.joined(estimates.varying(others), named=True), "joint" in estimates.texts("interval")
    drawn = np.flatnonzero(~np.isnan(estimate)).tolist()
    shown = (every := distinct(panels[i] for i in drawn))[:MOST_PANELS]
    reference = estimates.reference & (times < 0)
    records: list[Record] = [
        {
            "panel": panels[i],
            "time": times[i],
            "side": _SIDES[int(times[i] >= 0)],
            "reference" if reference[i] else "estimate": estimate[i],
            "low": 0.0 if reference[i] else low[i],
            "high": 0.0 if reference[i] else high[i],
        }
        for i in drawn
        if panels[i] in shown
    ]
    first, last = int(times[drawn].min()), int(times[drawn].max())
    step = (last - first) // (_MOST_TICKS // (1 + (len(shown) > 1))) + 1
    ticks = {
        "values": list(range(-(-first // step) * step, last + 1, step)),
        "format": "d",
        "tickCount": _MOST_TICKS + 1,  # Vega would thin the values to this many, and might drop 0
        "grid": False,
        "labelOverlap": False,
    }
    records += [{"panel": panel, "zero": 0.0, "onset": -0.5} for panel in shown]
    across = estimates.renamed.get("event_time", "Periods since treatment began")
    x = charts.quantity("time", across, ticks, domain=[min(first, 0) - 0.6, max(last, -1) + 0.6], nice=False)
    colour = charts.colour("side", None, _SIDES)
    colour["legend"]["orient"] = "bottom"

    def y(field: str) -> dict[str, object]:
        return charts.quantity(field, "Effect on the treated")

    span = {"x": x, "y": y("low"), "y2": {"field": "high"}}
    layers = [
        layer("rule", "zero", color=GREY).encode(y=y("zero")),
        layer("rule", "onset", color=GREY, strokeDash=[4, 3]).encode(x=x | {"field": "onset"}),
        layer("area", "low", color=GREY, opacity=0.2).encode(**span)
        if joint
        else layer("rule", "low", strokeWidth=1.8).encode(**span, color=colour),
        layer("point", "estimate", filled=True, opacity=1, size=50).encode(x=x, y=y("estimate"), color=colour),
        layer("point", "reference", stroke=COLOURS[0], fill="white", opacity=1, size=50).encode(x=x, y=y("reference")),
    ]
    failed = estimates.height - len(drawn)
    captions = [
        estimates.shared(name for name in others if name in (*estimates.groups, *ESTIMATOR)),
        "The band covers all the periods at once." if joint else "",
        "The open point is the reference period." if reference.any() else "",
        f"The first {MOST_PANELS} of {len(every):,} panels. Filter for others." if len(every) > MOST_PANELS else "",
        f"Not shown: {failed:,} rows with no estimate." if failed else "",
    ]
    return charts.assemble(layers, records, title, captions, None, "y" if estimates.varying(["outcome"]) else "")
