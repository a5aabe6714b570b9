"""What the charts share. Users' text goes only into values and titles, never into field names or expressions."""

from __future__ import annotations

import math
import numbers
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from dmlframe.core.errors import DMLError
from dmlframe.design.roles import as_list
from dmlframe.estimands.base import NAMED
from dmlframe.report.estimates import Estimates, distinct
from dmlframe.report.extras import optional

if TYPE_CHECKING:
    import altair

Chart: TypeAlias = "altair.LayerChart | altair.FacetChart"
Rows: TypeAlias = int | Iterable[int] | None
Record: TypeAlias = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart; the yellow is darkened for a white page.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333", "#8C7F00")
GREY = "#666666"
MOST_PANELS = 12
PERCENT = ",~%"
_CAPTION_WIDTH = 96  # letters; a longer line would widen the image
# Where an invisible space must go: in text that would end the page's script, and after the name of a JavaScript
# object's built-in member, which Vega fails on as a colour's level.
_BUILT_IN = r"constructor|to(?:Locale)?String|valueOf|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|__\w+__"
_MISREAD = re.compile(rf"(?i:<(?=/script|!--))|^(?:{_BUILT_IN})$")


def layer(mark: str, where: str | None = None, **style: Any) -> Any:
    """Marks for the records in which the field `where` has a value."""
    # Vega-Lite pastes titles into the expression of its own spoken description, where a backslash breaks it.
    chart = optional("altair").Chart(mark={"type": mark, "aria": False, **style})
    return chart if where is None else chart.transform_filter(f"isValid(datum.{where})")


def quantity(field: str, title: str | None, axis: Mapping[str, Any] | None = None, **scale: Any) -> dict[str, Any]:
    guide = {"title": safe(title), "tickCount": 5, "labelSeparation": 8, "gridColor": "#eeeeee", **(axis or {})}
    return {"field": field, "type": "quantitative", "axis": guide, "scale": {"zero": False, **scale}}


def colour(field: str, title: str | None, levels: Sequence[str]) -> dict[str, Any]:
    palette = {"range": list(COLOURS)} if len(levels) <= len(COLOURS) else {"scheme": "tableau20"}
    legend = {"title": safe(title), "labelLimit": 300, "symbolOpacity": 1}
    return {"field": field, "type": "nominal", "scale": {"domain": safe(list(levels)), **palette}, "legend": legend}


def assemble(
    layers: Sequence[Any],
    records: Sequence[Record],
    title: str,
    captions: Iterable[str],
    height: Any = None,
    independent: Sequence[str] = (),
    params: Sequence[Any] = (),
) -> Chart:
    """The layers, with a panel for each value of the records' `panel`."""
    alt = optional("altair")
    from dmlframe.report import sharp

    panels = {panel: place for place, panel in enumerate(distinct(record["panel"] for record in records))}
    values = [{**safe(record), "place": panels[record["panel"]]} for record in records]
    several = len(panels) > 1
    width, usual_height = panel_size(several)
    chart = sharp.LayerChart(layer=layers).properties(width=width, height=height or usual_height)
    if several:
        header = {"title": None, "labelFontSize": 11, "labelFontWeight": "bold", "labelLimit": width, "labelPadding": 4}
        facet = alt.Facet(field="panel", type="nominal", sort={"field": "place", "op": "min"}, header=header)
        chart = sharp.FacetChart({"values": []}, chart, facet, columns=2 if len(panels) == 4 else 3)
        chart = chart.resolve_scale(**dict.fromkeys(independent, "independent"))
    # Plain values, unlike a frame, are not subject to Altair's limit of 5,000 rows.
    chart.data = {"values": values}
    if params:
        chart.params = [each.param for each in params]
        chart.spec.layer[0].name = "first"  # or Altair fails to set this chart beside another
    title, lines = safe(title), [safe(line) for each in captions for line in textwrap.wrap(each, _CAPTION_WIDTH)]
    heading = {"text": title, "subtitle": lines, "anchor": "start", "subtitleColor": GREY, "offset": 10}
    return chart.properties(title=alt.Title(**heading), description=" ".join([title, *lines]))


def panel_size(several: bool) -> tuple[int, int]:
    """The usual width and height."""
    return (240, 170) if several else (420, 260)


def percent_axis(panels: Sequence[str], lifts: Sequence[bool]) -> tuple[dict[str, Any], list[Any]]:
    """What makes an axis read in percent in each panel that holds only lifts, and the parameters that it needs.

    Where only some panels do, each must have a scale of its own.
    """
    others = {panel for panel, lift in zip(panels, lifts, strict=True) if not lift}
    if not others:
        return {"format": PERCENT}, []
    if not (own := [panel for panel in distinct(panels) if panel not in others]):
        return {}, []
    names = optional("altair").param(value=safe(own))
    return {"labelExpr": f"indexof({names.name}, parent.panel) < 0 ? datum.label : format(datum.value, '{PERCENT}')"}, [
        names
    ]


def safe(value: Any) -> Any:
    """Make a value fit for the JSON that Altair pastes into a page, which has no NaN and misreads some text."""
    if isinstance(value, dict):
        return {name: safe(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(safe, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return _MISREAD.sub("\\g<0>\N{ZERO WIDTH SPACE}", value) if isinstance(value, str) else value


def effect_title(estimates: Estimates) -> str:
    term, contrast, outcome = map(estimates.constant, ("term", "contrast", "outcome"))
    if (title := estimates.constant("estimand")) in {each.title for each in NAMED.values() if not each.is_effect}:
        return " ".join(filter(None, [title, outcome and f"of {outcome}", term and f"by {term}"]))
    parts = ["Effect", term and f"of {term}", contrast and f"({contrast})", outcome and f"on {outcome}"]
    return " ".join(filter(None, parts))


def titled(name: str, estimates: Estimates) -> str:
    """Such as "Calibration: effect of d on y"."""
    effect = effect_title(estimates)
    return f"{name}: {effect[0].lower()}{effect[1:]}"


def pick(rows: Rows, usable: Sequence[bool], refusal: str) -> tuple[list[int], str]:
    """The positions that get a panel, and a caption if some are left out."""
    asked = list(range(len(usable))) if rows is None else as_list(rows)
    for place in asked:
        if isinstance(place, bool) or not isinstance(place, numbers.Integral) or not 0 <= int(place) < len(usable):
            raise DMLError(f"rows= takes positions in the result, from 0 to {len(usable) - 1}, not {place!r}.")
    found = [place for place in distinct(asked) if usable[place]]
    if not found:
        raise DMLError(refusal if asked else "rows= is empty.")
    if rows is None and len(found) > MOST_PANELS:
        return found[:MOST_PANELS], f"The first {MOST_PANELS} of {len(found):,} fits. Choose others with rows=."
    skipped = len(set(asked)) - len(found)
    return (
        found,
        f"Not shown: {skipped:,} of {len(set(asked)):,} fits, which this chart cannot draw." if skipped else "",
    )
