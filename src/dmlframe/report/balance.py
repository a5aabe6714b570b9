"""The Love plot: each control's imbalance before and after a fit's weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from dmlframe.core.errors import check_number
from dmlframe.effects.balance import CORRELATION, DIFFERENCE, Balance, answerable, balance_of, objection
from dmlframe.report import charts
from dmlframe.report.charts import GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import distinct, printable
from dmlframe.report.fits import choose
from dmlframe.results.values import Results

_CUSTOMARY = 0.1  # the size of imbalance past which it is usual to worry
_BOTH = ("before", "after")
_STAGES = {"after": "After", "before": "Before"}
_AXES = {DIFFERENCE: "Standardised difference", CORRELATION: "Correlation"}


def plot_balance(results: Results, rows: Rows, top: int | None) -> Chart:
    check_number("top", top, 1, whole=True, optional=True)
    answerable(results)
    refusal = "None of these rows has an estimate whose weights balance some controls."
    fits = choose(results, rows, lambda row, evidence: objection(row, evidence) is None, refusal)
    panels = [(panel, balance_of(results.source, evidence)) for panel, _, evidence in fits]
    shown, count = _chosen([each for _, each in panels], top)
    records: list[Record] = []
    for panel, balance in panels:
        for record in balance.records():
            if record["control"] not in shown:
                continue
            place, before, after = (
                {"panel": panel, "control": shown[record["control"]]},
                record["before"],
                record["after"],
            )
            tip = f"{place['control']}: {before:.3f} before, {after:.3f} after"
            records.append({**place, "start": before, "end": after})
            records += [{**place, "stage": _STAGES[each], "value": record[each], "tip": tip} for each in _BOTH]
        records += [{"panel": panel, "zero": 0.0}, *({"panel": panel, "limit": s * _CUSTOMARY} for s in (-1, 1))]
    measure = " or ".join(distinct(_AXES[each.measure] for _, each in panels)).capitalize()
    captions = fits.captions(
        f"Before and after {'partialling out' if measure == _AXES[CORRELATION] else 'weighting'}. "
        f"Dashed lines mark ±{_CUSTOMARY:g}.",
        _sizes(panels[0][1]) if len(panels) == 1 else "",
        f"The {len(shown):,} least balanced of {count:,} controls. For more, raise top=." if count > len(shown) else "",
    )
    height = max(len(shown) * (18 if len(shown) <= 20 else 13), 54)
    return charts.assemble(_layers(list(shown.values()), measure), records, "Balance of the controls", captions, height)


def _chosen(balances: list[Balance], top: int | None) -> tuple[dict[str, str], int]:
    """The labels of the controls to draw, from the worst before weighting down; and how many there are in all."""
    worst: dict[str, Any] = {}
    for balance in balances:
        sizes = np.nan_to_num(np.abs([balance.columns[each] for each in _BOTH]).T)
        for control, size in zip(balance.controls, sizes, strict=True):
            worst[control] = np.maximum(worst.get(control, 0), size)
    # What the weights leave unbalanced matters most, so those controls are the last to be left out.
    ranked = sorted(worst, key=lambda name: (worst[name][1] <= _CUSTOMARY, -worst[name].max()))[:top]
    return {name: printable(name) for name in sorted(ranked, key=lambda name: -worst[name][0])}, len(worst)


def _sizes(balance: Balance) -> str:
    if not (sizes := balance.sizes):
        return ""
    parts = (f"{sizes[f'effective_{side}']:,.0f} of {sizes[f'n_{side}']:,}" for side in ("arm", "reference"))
    return "Effective rows: {} in the arm, and {} in the reference.".format(*parts)


def _layers(controls: list[str], measure: str) -> list[Any]:
    axis: dict[str, Any] = {"title": None, "labelLimit": 220, "ticks": False, "domain": False, "labelPadding": 6}
    axis |= {"labelOverlap": False, "grid": True, "gridColor": "#eeeeee"}
    y = {"field": "control", "type": "nominal", "scale": {"domain": charts.safe(distinct(controls))}, "axis": axis}
    colour = charts.colour("stage", None, list(_STAGES.values()))
    colour["legend"]["values"] = [_STAGES[each] for each in _BOTH]
    shape = {**colour, "scale": {"domain": list(_STAGES.values()), "range": ["circle", "diamond"]}}

    def x(field: str) -> dict[str, Any]:
        return charts.quantity(field, measure, {"grid": False}, nice=False, padding=10)

    return [
        layer("rule", "zero", color=GREY).encode(x=x("zero")),
        layer("rule", "limit", color=GREY, strokeDash=[4, 3]).encode(x=x("limit")),
        layer("rule", "start", color="#aaaaaa").encode(x=x("start"), x2={"field": "end"}, y=y),
        layer("point", "value", filled=True, opacity=1, size=45).encode(
            x=x("value"), y=y, color=colour, shape=shape, tooltip={"field": "tip", "type": "nominal"}
        ),
    ]
