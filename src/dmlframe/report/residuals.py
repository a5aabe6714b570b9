"""The charts of what the learners leave unexplained."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import check_number
from dmlframe.design.roles import as_list
from dmlframe.inference.scores import Root
from dmlframe.report import charts
from dmlframe.report.binning import binned_means
from dmlframe.report.charts import COLOURS, GREY, Chart, Record, Rows, layer
from dmlframe.report.estimates import distinct, printable
from dmlframe.report.fits import Fits, choose
from dmlframe.results.values import Results


def plot_residuals(results: Results, rows: Rows, bins: int) -> Chart:
    check_number("bins", bins, 2, 200, whole=True)
    rows = None if rows is None else as_list(rows)
    # The two pictures have different axes, so one chart holds only one of them.
    linear = any(
        row.evidence is not None and "partialled" in row.evidence.offers
        for place, row in enumerate(results.rows)
        if rows is None or place in rows
    )
    refusal = "None of these rows has an estimate that rests on a regression of residuals or on a model of each arm."
    fits = choose(results, rows, lambda _, evidence: ("partialled" if linear else "errors") in evidence.offers, refusal)
    return (_partialled if linear else _by_arm)(results, fits, bins)


def _partial_residuals(root: Root, coefficient: int, batch: Batch) -> Floats:
    """Residuals to bin, less other treatments' parts. Binning on the instrument makes the slope that of IV."""
    outcome, regressors, instruments = root.score.terms(batch)
    others = np.delete(root.estimate, coefficient) @ np.delete(regressors, coefficient, axis=0)
    return np.array([np.ones(batch.size), instruments[coefficient], regressors[coefficient], outcome - others])


def _partialled(results: Results, fits: Fits, bins: int) -> Chart:
    records: list[Record] = []
    for panel, _, evidence in fits:
        root, j = evidence.repeats[0].solution.root, evidence.coefficient
        shares, x, y = binned_means(evidence.rows, partial(_partial_residuals, root, j), bins)
        records += [{"panel": panel, "share": s, "x": a, "y": b} for s, a, b in zip(shares, x, y, strict=True)]
        records += [{"panel": panel, "x": end, "line": evidence.estimates[0] * end} for end in (x.min(), x.max())]
    term, outcome = fits.labels.constant("term") or "Treatment", fits.labels.constant("outcome") or "Outcome"
    across = charts.quantity("x", f"{term}, residual", padding=10, nice=False)
    layers = [
        layer("line", "line", color=COLOURS[1]).encode(x=across, y=charts.quantity("line", f"{outcome}, residual")),
        layer("circle", "y", color=COLOURS[0], opacity=0.9, size=45).encode(
            x=across, y=charts.quantity("y", f"{outcome}, residual")
        ),
    ]
    order = "the instrument's residual" if results.plan.roles.z else "equal weight"
    captions = fits.captions(
        f"Means in bins of {order}. The slope of the line is the estimate.",
        "The first repeat." if results.plan.repeats > 1 else "",
    )
    independent = "xy" if fits.labels.varying(["outcome", "term"]) else ""
    return charts.assemble(layers, records, charts.effect_title(fits.labels), captions, None, independent)


def _errors(offers: Mapping[str, Any], side: int, batch: Batch) -> Floats:
    predicted, residual = offers["errors"](batch)
    return np.array([offers["members"](batch)[side], predicted, predicted, residual])


def _by_arm(results: Results, fits: Fits, bins: int) -> Chart:
    """Chart the errors of each arm's outcome model, since an average effect rests on those and has no slope."""
    records: list[Record] = []
    for panel, _, evidence in fits:
        for side in reversed(evidence.offers["modelled"]):
            arm = printable(evidence.offers["arms"][side])
            means = binned_means(evidence.rows, partial(_errors, evidence.offers, side), bins)
            records += [{"panel": panel, "arm": arm, "share": s, "x": x, "y": y} for s, x, y in means.T]
        records.append({"panel": panel, "zero": 0.0})
    outcome = fits.labels.constant("outcome") or "Outcome"
    layers = [
        layer("rule", "zero", color=GREY, strokeDash=[4, 3]).encode(y=charts.quantity("zero", "Mean residual")),
        layer("circle", "y", opacity=0.9, size=45).encode(
            x=charts.quantity("x", f"{outcome}, predicted", padding=10, nice=False),
            y=charts.quantity("y", "Mean residual"),
            color=charts.colour("arm", None, distinct(record["arm"] for record in records if "arm" in record)),
        ),
    ]
    captions = fits.captions(
        "Means in bins of equal weight. A good model's points scatter around zero.",
        "The first repeat." if results.plan.repeats > 1 else "",
    )
    independent = "xy" if fits.labels.varying(["outcome"]) else ""
    return charts.assemble(layers, records, "Errors of each arm's outcome model", captions, None, independent)
