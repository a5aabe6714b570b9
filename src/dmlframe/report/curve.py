"""The chart of an effect along one column."""

from __future__ import annotations

import datetime as dt
from collections.abc import Hashable
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypeVar

from dmlframe.design.computed import Computed
from dmlframe.design.roles import Name
from dmlframe.effects import cate, curves, uplift
from dmlframe.effects.questions import level_of
from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, GREY, Chart, Rows, layer
from dmlframe.report.estimates import ESTIMATOR, distinct, read
from dmlframe.report.extras import optional
from dmlframe.report.uplift import plot_calibration, plot_qini

Frame = TypeVar("Frame")
_NUMBERS = ("estimate", "conf_low", "conf_high", "band_low", "band_high")
_MOST_LEVELS = 15  # that are all named on the axis


class Cate(cate.Cate[Frame]):
    """What `Analysis.cate` returns: a model of the effect for each row of the result, which can draw itself."""

    def plot(self, column: Name = None, points: int = 50, level: float | None = None, rows: Rows = None) -> Chart:
        """`curve` as an Altair chart, with its pointwise and simultaneous bands. It needs `dmlframe[plot]`.

        Args:
            column: By default the first of `on`.
            points: The most values of a number.
            level: The bands' level. By default the fit's.
            rows: Which fits get a panel, as positions in `test()`. By default the first 12.
        """
        results = self._fit("plot")
        shown, left_out = self._shown(rows)
        column = curves.axis(self.on, column)
        key = str(column) if isinstance(column, Computed) else column
        return _chart(shown.curve(column, points, level), key, level_of(results, level), left_out)

    def plot_qini(self, frame: Any = None, points: int = 20, level: float | None = None, rows: Rows = None) -> Chart:
        """`qini` as an Altair chart, beside the line of treating at random. It needs `dmlframe[plot]`.

        Args:
            frame: New rows, as in `qini`.
            points: How many evenly spaced shares.
            level: The band's level. By default the fit's.
            rows: Which fits get a panel, as positions in `test()`. By default the first 12.
        """
        level = level_of(self._fit("plot_qini"), level)
        shown, left_out = self._shown(rows)
        return plot_qini(shown.qini(frame, points, level), level, frame is not None, left_out)

    def plot_calibration(self, quantiles: int = 5, level: float | None = None, rows: Rows = None) -> Chart:
        """In each quantile of the out-of-fold predictions, their mean beside the estimated effect.

        Args:
            quantiles: How many groups the predictions are cut into.
            level: The intervals' level. By default the fit's.
            rows: Which fits get a panel, as positions in `test()`. By default the first 12.
        """
        level = level_of(results := self._fit("plot_calibration"), level)
        shown, left_out = self._shown(rows)
        models = dict(zip(shown._rows, shown._models, strict=True))
        return plot_calibration(uplift.calibration_table(results, models, quantiles, level), level, left_out)

    def _shown(self, rows: Rows) -> tuple[Cate[Frame], str]:
        """The fits that get a panel, and a caption if some are left out."""
        optional("altair")
        fitted = [not isinstance(model, str) for model in self._models]
        places, left_out = charts.pick(rows, fitted, "None of these rows has a model of the effect.")
        shown = replace(self, _rows=[self._rows[i] for i in places], _models=[self._models[i] for i in places])
        return shown, left_out


def _chart(curve: Any, column: Hashable, level: float, left_out: str) -> Chart:
    estimates = read(curve)
    values, texts, title = estimates.columns[column], estimates.texts(column), estimates.title([column])
    others = [key for key in estimates.keys if key != column]
    continuous = len(set(texts)) > 2
    x: dict[str, Any]
    places: list[Any]
    if continuous and all(isinstance(value, dt.date) for value in values):
        # The clock time as written, so that the reader's time zone does not move it.
        places = [f"{value:%Y-%m-%dT%H:%M:%S}Z" for value in values]
        x = {"field": "x", "type": "temporal", "axis": {"title": title, "tickCount": 5}, "scale": {"type": "utc"}}
    elif continuous and all(isinstance(value, (int, float, Decimal)) for value in values):
        places, x = list(map(float, values)), charts.quantity("x", title, nice=False)
    else:
        places, continuous = texts, False
        angle = 0 if sum(map(len, set(texts))) < 30 else -40
        guide = {"title": title, "labelAngle": angle, "labelOverlap": len(set(texts)) > _MOST_LEVELS}
        x = {"field": "x", "type": "nominal", "axis": guide, "scale": {"domain": distinct(texts)}}
    x = charts.safe(x)
    numbers = {name: estimates.numbers(name) for name in _NUMBERS}
    panels = estimates.joined(estimates.varying(others), named=True)
    records = [
        {"x": place, "panel": panel, **{name: each[i] for name, each in numbers.items()}}
        for i, (place, panel) in enumerate(zip(places, panels, strict=True))
    ]
    records += [{"panel": panel, "zero": 0.0} for panel in distinct(panels)]

    def y(field: str) -> dict[str, Any]:
        return charts.quantity(field, "Effect")

    layers = [layer("rule", "zero", color=GREY, strokeDash=[4, 3]).encode(y=y("zero"))]
    for stem, opacity in (("band", 0.15), ("conf", 0.25)):
        style: dict[str, Any] = {"color": COLOURS[0], "opacity": opacity}
        marks = layer("area", f"{stem}_low", **style) if continuous else layer("rule", f"{stem}_low", size=9, **style)
        layers.append(marks.encode(x=x, y=y(f"{stem}_low"), y2={"field": f"{stem}_high"}))
    middle = layer("line" if continuous else "circle", "estimate", color=COLOURS[0], opacity=1)
    layers.append(middle.encode(x=x, y=y("estimate")))
    banded, bounded = (any(each is not None for each in estimates.columns[end]) for end in ("band_low", "conf_low"))
    captions = [
        estimates.shared([*(key for key in estimates.groups if key != column), *ESTIMATOR, "estimand"]),
        f"{100 * level:g}% intervals: dark at each point, light at all points at once."
        if banded
        else f"{100 * level:g}% intervals at each point."
        if bounded
        else "A learner's predictions, which have no intervals.",
        left_out,
    ]
    independent = "y" if estimates.varying(["outcome", "term"]) else ""
    return charts.assemble(
        layers, records, f"{charts.effect_title(estimates)}, by {title}", captions, None, independent
    )
