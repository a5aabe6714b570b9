"""The forest plot of a tidy result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.design.roles import Columns
from dmlframe.report import charts
from dmlframe.report.charts import COLOURS, GREY, MOST_PANELS, Chart, Record, layer
from dmlframe.report.dose_curve import curve_column, dose_curve
from dmlframe.report.estimates import EFFECT, ESTIMATOR, ROW, Estimates, Labels, distinct, printable, read
from dmlframe.report.event_study import event_study, is_event_study
from dmlframe.report.extras import optional
from dmlframe.report.formats import count_text, number_formats, p_text

_MOST_LABELS = 120  # past which rows are packed into a fixed height, and only some are named
_PACKED_HEIGHT = 600
_PACKED_LABELS = 30
_MOST_UNRULED = 8  # rows that the eye can follow from their names without a line
_OTHER_SCALE = 25  # the ratio of sizes at which the smaller of two terms would shrink to a dot
_TOO_WIDE = 10  # times the typical interval
_CROSS = "M-1,-1L1,1M-1,1L1,-1"


class Layout(NamedTuple):
    axis: list[Hashable]
    colour: list[Hashable]
    panels: list[Hashable]


def plot(
    frame: Any,
    *,
    axis: Columns = None,
    color: Columns = None,
    facet: Columns = None,
    labels: Labels | None = None,
    title: str | None = None,
) -> Chart:
    """A forest plot of a tidy result, as an Altair chart, in the frame's row order. It needs `dmlframe[plot]`.

    The columns that vary are shared out between the axis, the colour and the panels. Each outcome has its own scale.
    The rows of a `DiD` that have an `event_time` are drawn as an event study, unless you choose the layout.
    Those of a `DoseResponse` or a `QTE` are drawn as curves with their bands, unless you choose the `axis`.

    Args:
        frame: A result of `fit`, `estimate` or `group_effects`, after any filter or sort.
        axis: The columns that name the rows.
        color: The columns that set the colour. `[]` is none.
        facet: The columns that get a panel for each value. `[]` is none.
        labels: Text to show in place of a column's name or a value, such as `{"nettfa": "Net assets"}`.
        title: By default it names the treatment and the outcome.
    """
    optional("altair")
    estimates = read(frame, labels)
    heading = charts.effect_title(estimates) if title is None else printable(title)
    if axis is None and color is None and facet is None and is_event_study(estimates):
        return event_study(estimates, heading)
    if axis is None and (along := curve_column(estimates)):
        return dose_curve(estimates, along, heading, estimates.chosen("color", color), estimates.chosen("facet", facet))
    given = (estimates.chosen(*pair) for pair in (("axis", axis), ("color", color), ("facet", facet)))
    layout = _layout(estimates, *given)
    own_scales = ["outcome", "term", *(["estimand"] if len(set(estimates.scales)) > 1 else [])]
    independent = any(name in layout.panels for name in own_scales)
    records = _records(estimates, layout, independent)
    panels = [record["panel"] if independent else "" for record in records]
    percent, params = charts.percent_axis(panels, estimates.lifts)
    # Panels whose rows mostly differ, such as the arms' means beside their difference, each name their own.
    own_rows = not estimates.crossed(layout.axis, layout.panels) and estimates.count(layout.axis) <= _MOST_LABELS
    layers, height = _layers(estimates, layout, records, percent, own_rows)
    captions = _captions(estimates, layout, records)
    channels = ["x"] * independent + ["y", "yOffset"] * own_rows
    return charts.assemble(layers, records, heading, captions, height, channels, params)


def _layout(
    estimates: Estimates, axis: list[Hashable] | None, colour: list[Hashable] | None, panels: list[Hashable] | None
) -> Layout:
    taken = [*(axis or ()), *(colour or ()), *(panels or ())]

    def free(*names: Hashable) -> list[Hashable]:
        return estimates.varying(name for name in names if name not in taken)

    def take(names: list[Hashable]) -> list[Hashable]:
        taken.extend(names)
        return names

    own_panels = panels is None
    if panels is None:
        panels = take(free("outcome", *(["estimand"] if len(set(estimates.scales)) > 1 else [])))
        apart = free(*estimates.groups) or _scales_differ(estimates)
        if apart and estimates.count([*panels, "term"]) <= MOST_PANELS:
            panels = panels + take(free("term"))
    if axis is None:
        kinds = (estimates.groups, EFFECT, ESTIMATOR, ["estimand"])
        axis = take(next(filter(None, (free(*names) for names in kinds)), []))
    for kind in (ESTIMATOR, ["estimand"], EFFECT, ["outcome"], estimates.groups):
        names, placed = free(*kind), [*axis, *(colour or ()), *panels]
        if estimates.count([*placed, *names]) == estimates.count(placed) and kind is estimates.groups:
            continue
        if names and colour is None and estimates.count(names) <= len(COLOURS):
            colour = take(names)
        elif names and own_panels and estimates.crossed(axis, names) and estimates.count(panels + names) <= MOST_PANELS:
            panels = panels + take(names)
        else:
            axis = axis + take(names)
    # With nothing else to name the rows, they say what was fitted.
    fallback: list[Hashable] = [name for name in ESTIMATOR if name in estimates.columns]
    return Layout(axis or fallback, colour or [], panels)


def _scales_differ(estimates: Estimates) -> bool:
    sizes = np.fmax(np.abs(estimates.numbers("estimate")), estimates.numbers("std_error"))
    terms, outcomes = np.array(estimates.texts("term")), np.array(estimates.texts("outcome"))
    for outcome in distinct(outcomes):
        known = (outcomes == outcome) & np.isfinite(sizes)
        largest = [sizes[known & (terms == term)].max() for term in distinct(terms[known])]
        if largest and max(largest) > _OTHER_SCALE * min(largest):
            return True
    return False


def _edges(estimate: Floats, low: Floats, high: Floats, none: Floats) -> tuple[float, float]:
    """The range of one scale. It holds no effect, and leaves out what a row too vague to read would stretch it to."""
    widths = high - low
    vague = np.isinf(widths)
    if (finite := np.isfinite(widths)).any():
        vague = widths > _TOO_WIDE * np.quantile(widths[finite], 0.5, method="lower")
        vague &= widths > 2 * np.ptp(np.append(estimate[~vague & np.isfinite(estimate)], none))
    values = np.array([estimate, low, high])
    ends = np.append(values[np.isfinite(values) & (~vague | vague.all())], none)
    near = (values >= ends.min() - np.ptp(ends)) & (values <= ends.max() + np.ptp(ends))
    ends = np.append(ends, values[near])
    margin = 0.08 * np.ptp(ends) or 1.0
    return ends.min() - margin, ends.max() + margin


def _records(estimates: Estimates, layout: Layout, independent: bool) -> list[Record]:
    estimate, low, high, count = map(estimates.numbers, ("estimate", "conf_low", "conf_high", "n_obs"))
    rows, colours = estimates.joined(layout.axis), estimates.joined(layout.colour)
    panels, shows, notes = estimates.joined(layout.panels, named=True), number_formats(estimates), estimates.notes
    scales = np.array(panels if independent else [""] * estimates.height)
    none = estimates.no_effect
    edges = {own: _edges(*(each[scales == own] for each in (estimate, low, high, none))) for own in distinct(scales)}
    names, p_values = estimates.joined(estimates.keys, named=True), estimates.p_values
    adjusted, bare, shrunk = "p_adjusted" in estimates.columns, estimates.bare, estimates.shrunk
    records, seen = [], set()
    for i, (show, panel) in enumerate(zip(shows, panels, strict=True)):
        left, right = edges[scales[i]]
        bounded = not np.isnan(low[i]) and not np.isnan(high[i])
        facts = [
            show(estimate[i]) + (f" [{show(low[i])}, {show(high[i])}]" if bounded else ""),
            p_text(p_values[i]) and f"{'adjusted ' if adjusted else ''}p {p_text(p_values[i])}",
            count_text(count[i]) and f"N {count_text(count[i])}",
        ]
        hollow = adjusted and not bare[i] and not shrunk[i] and not p_values[i] < 0.05
        point = estimate[i] if left <= estimate[i] <= right else None
        records.append(
            {
                "row": rows[i] or " ",
                "colour": colours[i] or "(none)",
                "panel": panel,
                "estimate": None if bare[i] else point,
                "bare": point if bare[i] else None,
                "hollow": point if hollow else None,
                "low": min(max(low[i], left), right) if bounded else None,
                "high": max(min(high[i], right), left) if bounded else None,
                "open_low": left if low[i] < left else None,
                "open_high": right if high[i] > right else None,
                "failed": none[i] if np.isnan(estimate[i]) and not bounded else None,
                "zero": None if panel in seen else none[i],
                "tip": "; ".join(filter(None, [names[i], *facts, notes[i]])),
            }
        )
        seen.add(panel)
    return records


def _layers(
    estimates: Estimates, layout: Layout, records: list[Record], percent: dict[str, Any], own_rows: bool
) -> tuple[list[Any], float]:
    rows, colours = (distinct(record[field] for record in records) for field in ("row", "colour"))
    # Colours need room side by side only where they share a row.
    dodged = len({(record["row"], record["panel"]) for record in records}) < len(records) and len(colours) > 1
    step = 10 * len(colours) + 12 if dodged else 22
    least = 4 * len(colours) + 6 if dodged else 12  # which leaves room for each name
    packed = len(rows) > _MOST_LABELS
    places = Counter(panel for panel, _ in {(record["panel"], record["row"]) for record in records})
    count = max(places.values()) if own_rows else len(rows)
    height = _PACKED_HEIGHT if packed else max(min(count * step, 900), count * least, 44)
    room = height / count / (len(colours) if dodged else 1)
    size, thickness = float(np.clip(7 * room, 6, 55)), float(np.clip(room / 3, 0.5, 1.8))

    named = [name for name in layout.axis if name in estimates.groups]
    guide: dict[str, Any] = {
        "title": estimates.title(layout.axis) if named else None,
        "labelLimit": 280,
        "ticks": False,
        "grid": count > _MOST_UNRULED,
        "gridColor": "#c8c8c8" if packed else "#e4e4e4",
    }
    if packed:
        guide["values"] = [rows[round(place)] for place in np.linspace(0, len(rows) - 1, _PACKED_LABELS)]
        for record in records:
            record["named"] = record["estimate"] if record["row"] in guide["values"] else None
    scale = {"type": "band", "domain": rows, "paddingInner": 0.3 * dodged, "paddingOuter": 0.15 * dodged}
    shared: dict[str, Any] = {
        "y": {"field": "row", "type": "nominal", "scale": scale, "axis": {**guide, "domain": False, "labelPadding": 6}},
        "tooltip": {"field": "tip", "type": "nominal"},
    }
    if own_rows:
        del scale["domain"]
        shared["y"]["sort"] = {"field": "rank", "op": "min"}
        for record in records:
            record["rank"] = rows.index(record["row"])
    if layout.colour:
        shared["color"] = charts.colour("colour", estimates.title(layout.colour), colours)
    if dodged:
        shared["yOffset"] = {"field": "colour", "type": "nominal", "scale": {"domain": colours}}
    shared = charts.safe(shared)
    measure = estimates.constant("estimand") or "Estimate"

    def x(field: str) -> dict[str, Any]:
        return charts.quantity(field, measure, percent, nice=False, padding=10)

    def points(field: str, **style: Any) -> Any:
        style = {"filled": True, "opacity": 1, "size": size, "color": COLOURS[0], **style}
        return layer("point", field, **style).encode(x=x(field), **shared)

    def present(field: str) -> bool:
        return any(record[field] is not None for record in records)

    intervals = layer("rule", "low", strokeWidth=thickness, color=COLOURS[0], opacity=0.45 if packed else 1)
    layers = [
        layer("rule", "zero", color=GREY, strokeDash=[4, 3]).encode(x=x("zero")),
        intervals.encode(x=x("low"), x2={"field": "high"}, **shared),
        points("estimate"),
    ]
    if packed:
        layers.append(points("named", size=36, stroke="black", strokeWidth=1))
    arrows = (("open_low", "triangle-left"), ("open_high", "triangle-right"))
    layers += [points(field, shape=shape, size=max(1.3 * size, 30)) for field, shape in arrows if present(field)]
    if present("failed"):
        layers.append(points("failed", shape=_CROSS, filled=False, size=max(size, 25), strokeWidth=1.2))
    if present("bare"):
        layers.append(points("bare", shape="diamond", filled=False, size=max(size, 25), strokeWidth=1.2))
    if present("hollow"):
        place = {channel: value for channel, value in shared.items() if channel != "color"}
        centres = layer("point", "hollow", filled=True, opacity=1, size=0.4 * size, color="white")
        layers.append(centres.encode(x=x("hollow"), **place))
    return layers, height


def _captions(estimates: Estimates, layout: Layout, records: list[Record]) -> list[str]:
    rows, total = len({record["row"] for record in records}), len(records)
    failed = sum(record["failed"] is not None for record in records)
    bare = sum(record["bare"] is not None for record in records)
    cut = any(record["open_low"] is not None or record["open_high"] is not None for record in records)
    return [
        estimates.shared(name for name in (*estimates.groups, *ESTIMATOR) if name not in (*layout.axis, ROW)),
        f"{rows:,} rows, of which {_PACKED_LABELS} are named. A line leads from each name to its ringed point."
        if rows > _MOST_LABELS
        else "",
        "A filled point has an adjusted p-value below 0.05." if "p_adjusted" in estimates.columns else "",
        "Shrunk estimates have no test, and their intervals cover on average." if estimates.shrunk.any() else "",
        "An arrow marks an interval that is unbounded or runs off the chart." if cut else "",
        f"A diamond marks an estimate whose uncertainty is unknown ({bare:,} of {total:,})." if bare else "",
        f"A cross marks a row with no estimate ({failed:,} of {total:,})." if failed else "",
    ]
