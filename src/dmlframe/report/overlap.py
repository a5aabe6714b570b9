"""The chart of propensities in each arm."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.engine.calls import Results
from dmlframe.engine.rows import Evidence, Row
from dmlframe.report import charts
from dmlframe.report.binning import histograms
from dmlframe.report.charts import GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import distinct, printable
from dmlframe.report.fits import choose


class Assignment(NamedTuple):
    """Two arms of one column."""

    arms: tuple[str, str]  # the treated first
    chances: Callable[[Batch], tuple[Floats, Floats]]  # of the treated arm, and who is in each
    bounds: tuple[float, ...]  # where propensities are clipped


def _assignment(row: Row, evidence: Evidence) -> Assignment | None:
    trial = evidence.trials[0]
    propensity, design = trial.equation.propensity, trial.context.design
    part = propensity.part if propensity else next(each for each in design.treatments if each.name == row.term)
    if not part.arms or row.request.method == "unadjusted":
        return None
    arm = 1 if len(part.arms) == 2 else 1 + part.contrasts.index(row.contrast)
    bounds: tuple[float, ...] = ()
    if propensity is not None:
        bounds = tuple(float(bound[arm, 0]) for bound in propensity.bounds) if propensity.clip else ()
    elif trial.context.within is not None:  # deviations from the absorbed effects are not chances
        return None
    fit = None if propensity else trial.equation.fits["d"][evidence.coefficient]

    def chances(batch: Batch) -> tuple[Floats, Floats]:
        values = propensity.unclipped(batch)[arm] if propensity else fit.held_out(batch)  # type: ignore[union-attr]
        return values, part.arm(batch) == np.array([[arm], [0]])

    treated, untreated = (printable(f"{part.name} = {part.arms[each]}") for each in (arm, 0))
    return Assignment((treated, untreated), chances, bounds)


def plot_overlap(results: Results, rows: Rows) -> Chart:
    refusal = (
        "plot_overlap needs a treatment with arms, and a method that uses controls and no absorb=. "
        "For a dose, use plot_residuals()."
    )
    fits = choose(results, rows, lambda row, evidence: _assignment(row, evidence) is not None, refusal)
    records: list[Record] = []
    for panel, row, evidence in fits:
        assignment = _assignment(row, evidence)
        assert assignment is not None
        edges, shares = histograms(evidence.prepared.design.sample, assignment.chances)
        for arm, sign, own in zip(assignment.arms, (1, -1), shares, strict=True):
            records += [
                {"panel": panel, "arm": arm, "low": edges[i], "high": edges[i + 1], "share": sign * own[i]}
                for i in np.flatnonzero(own)
            ]
        records += [{"panel": panel, "clip": bound} for bound in assignment.bounds if bound <= edges[-1]]
    top = max(record.get("high", 0) for record in records)

    def x(field: str) -> dict[str, object]:
        return charts.quantity(field, "Propensity", {"grid": False}, domain=[0, 1 if top > 0.2 else top])

    bars = layer("rect", "share", stroke="white", strokeWidth=0.5).encode(
        x=x("low"),
        x2={"field": "high"},
        y=charts.quantity("share", "Share of the arm", {"labelExpr": "format(abs(datum.value), '~%')"}, zero=True),
        y2={"datum": 0},
        color=charts.colour("arm", None, distinct(record["arm"] for record in records if "arm" in record)),
    )
    clips = layer("rule", "clip", color=GREY, strokeDash=[4, 3]).encode(x=x("clip"))
    captions = fits.captions(
        "Dashed lines mark where propensities are clipped." * any("clip" in record for record in records),
        "The first repeat." * (results.plan.repeats > 1),
    )
    return charts.assemble([bars, clips], records, "Overlap between the arms", captions)
