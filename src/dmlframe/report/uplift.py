"""The charts of how well a CATE ranks the rows: its Qini curve, and its predictions beside the estimates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dmlframe.core.errors import DMLError
from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, GREY, Chart, Record, layer
from dmlframe.report.estimates import ESTIMATOR, Estimates, distinct, read

_NUMBERS = ("estimate", "conf_low", "conf_high")


def plot_qini(table: Any, level: float, new_rows: bool, left_out: str) -> Chart:
    """The gain against the share treated, above the line of treating at random."""
    estimates = read(table)
    records = _records(estimates, "share", ("share", "random", *_NUMBERS))
    panels = distinct(record["panel"] for record in records)
    records += [{"panel": panel, **dict.fromkeys(("share", "random", *_NUMBERS), 0.0)} for panel in panels]
    x = charts.quantity("share", "Share treated, highest first", {"format": "%"}, domain=[0, 1])

    def y(field: str) -> dict[str, Any]:
        return charts.quantity(field, "Gain for each row")

    band = layer("area", "conf_low", color=COLOURS[0], opacity=0.2)
    layers = [
        band.encode(x=x, y=y("conf_low"), y2={"field": "conf_high"}),
        layer("line", "random", color=GREY, strokeDash=[4, 3], strokeWidth=1.5).encode(x=x, y=y("random")),
        layer("line", "estimate", color=COLOURS[0]).encode(x=x, y=y("estimate")),
    ]
    captions = [
        f"{'On new rows' if new_rows else 'Out of fold'}, with {100 * level:g}% intervals at each share. "
        "The dashed line treats at random.",
        _area(estimates) if len(panels) == 1 else "",
        left_out,
    ]
    return _assemble(estimates, "share", layers, records, "Qini curve", captions)


def _area(estimates: Estimates) -> str:
    area, low, high, p_value = (estimates.numbers(name)[0] for name in ("area", "area_low", "area_high", "p_area"))
    if np.isnan(p_value):
        return ""
    test = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    return f"Area between them: {area:.3g} ({low:.3g} to {high:.3g}), one-sided {test}."


def plot_calibration(table: Any, level: float, left_out: str) -> Chart:
    """In each quantile of the predictions, their mean beside the estimated effect."""
    estimates, kinds = read(table), ["Predicted", "Estimated"]
    records: list[Record] = []
    for record in _records(estimates, "quantile", ("quantile", "predicted", *_NUMBERS)):
        predicted = {"panel": record["panel"], "quantile": record["quantile"], "estimate": record.pop("predicted")}
        records += [predicted | {"kind": kinds[0]}, record | {"kind": kinds[1]}]
    guide = {"title": "Quantile of the predictions", "labelAngle": 0, "labelOverlap": True}
    shared = {
        "x": {"field": "quantile", "type": "ordinal", "axis": guide, "scale": {"paddingInner": 0.5}},
        "xOffset": {"field": "kind", "type": "nominal", "scale": {"domain": kinds}},
        "color": charts.colour("kind", None, kinds),
    }
    shared["color"]["scale"]["range"] = [COLOURS[1], COLOURS[0]]
    layers = [
        layer("rule", "conf_low", size=1.5).encode(
            y=charts.quantity("conf_low", "Effect"), y2={"field": "conf_high"}, **shared
        ),
        layer("circle", "estimate", size=60, opacity=1).encode(y=charts.quantity("estimate", "Effect"), **shared),
    ]
    captions = [f"Out of fold, with {100 * level:g}% intervals for the estimates.", left_out]
    return _assemble(estimates, "quantile", layers, records, "Calibration", captions)


def _records(estimates: Estimates, along: str, names: Sequence[str]) -> list[Record]:
    """A record for each row that has a place on the axis, with a panel for each fit."""
    numbers = {name: estimates.numbers(name) for name in names}
    panels = estimates.joined(estimates.varying(_keys(estimates, along)), named=True)
    if not len(rows := np.flatnonzero(~np.isnan(numbers[along]))):
        raise DMLError(f"There is nothing to draw. {estimates.notes[0]}")
    return [{"panel": panels[row], **{name: each[row] for name, each in numbers.items()}} for row in rows]


def _keys(estimates: Estimates, along: str) -> list[Any]:
    """The columns that tell fits apart: those before the table's own."""
    names = list(estimates.columns)
    return [key for key in estimates.keys if key in names[: names.index(along)]]


def _assemble(
    estimates: Estimates, along: str, layers: list[Any], records: list[Record], name: str, captions: list[str]
) -> Chart:
    groups = [key for key in estimates.groups if key in _keys(estimates, along)]
    captions = [estimates.shared([*groups, *ESTIMATOR, "estimand"]), *captions]
    independent = "y" if estimates.varying(["outcome", "term"]) else ""
    return charts.assemble(layers, records, charts.titled(name, estimates), captions, None, independent)
