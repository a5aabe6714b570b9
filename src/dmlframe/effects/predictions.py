"""The fitted rows, each with its fold, what the learners predicted for it, and its score."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.results.tidy import floats, frame
from dmlframe.results.values import Estimate, Evidence, Repeat, Results
from dmlframe.sources.collected import Collected
from dmlframe.sources.memory import MemorySource

_HELD = ("y_predicted", "d_predicted", "z_predicted", "y_reference", "y_arm", "d_reference", "d_arm")
_NUMBERS = (*_HELD, "propensity_reference", "propensity", "balancing_weight", "score")


def predictions(results: Results) -> Any:
    """The table of `Analysis.predictions`."""
    source, roles = results.source, results.plan.roles
    if not isinstance(source, MemorySource) or isinstance(source, Collected) or not len(source):
        raise DMLError(
            "predictions gives a row for each row of the frame, so it needs a frame in memory. "
            "Collect the data first, or use with_residuals(), which also works on a lazy frame."
        )
    if roles.frequencies:
        raise DMLError(
            "Under frequencies= a row stands for several, which lie in different folds, so it has no one prediction. "
            "Repeat each row as often as its count, and analyze those."
        )
    reasons = [_objection(row) for row in results.rows]
    if None not in reasons:
        raise DMLError(str(reasons[0]))
    rows = [row for row, reason in zip(results.rows, reasons, strict=True) if reason is None]
    parts = [
        pl.DataFrame(_columns(source, row, row.evidence, number)).select(pl.lit(place).alias("fit"), pl.all())
        for place, row in enumerate(rows)
        if row.evidence is not None
        for number in range(len(row.evidence.repeats))
    ]
    whole = pl.concat(parts, how="diagonal")
    columns = [whole[name] for name in ("repeat", "row", "fold", *_NUMBERS) if name in whole.columns]
    positions = whole["row"].to_numpy()
    shown = [name for name in roles.key if name not in (*whole.columns, *source.index_names)]
    keys = {name: source.take(name, positions) for name in shown}
    return source.with_index(frame(results, rows, columns, keys, whole["fit"].to_numpy()), positions)


def _objection(row: Estimate) -> str | None:
    if row.evidence is None:
        return " ".join(row.notes)
    if row.request.method == "unadjusted":
        return "method='unadjusted' predicts nothing from the controls, so it has no predictions. Use 'dml2'."
    if "schema" not in row.evidence.offers:
        return (
            f"estimand={row.request.estimand.label!r} rests on separate fits to parts of the rows, so a row has no one "
            "prediction. See glance() and learners() for how well its models predict."
        )
    return None


def _columns(source: MemorySource, row: Estimate, evidence: Evidence, number: int) -> list[pl.Series]:
    """One fit's rows in one repeat."""
    batch, repeat, j = evidence.batch, evidence.repeats[number], evidence.coefficient
    offers, root = repeat.offers[j], repeat.solution.root
    found = {name: offers[name](batch) for name in _HELD if name in offers}
    if "sides" in offers:
        found = _of_regression(source, row, evidence, repeat) | found
    elif "chances" in offers and "weights" in offers:
        found |= _of_arms(offers, batch, evidence.arms)
    outcome, regressors, _ = root.score.terms(batch)
    pull = root.loadings(batch)[j] * (outcome - root.estimate @ regressors)
    found["score"] = root.estimate[j] + batch.weights.sum() * pull
    places = {"repeat": np.full(batch.size, number), "row": batch.positions, "fold": repeat.folds.held_out(batch)}
    columns = [pl.Series(name, values, pl.Int64) for name, values in places.items()]
    if repeat.folds.count == 1:  # no row was held out
        columns[-1] = columns[-1].clear(batch.size)
    return [*columns, *map(floats, found, found.values())]


def _of_arms(offers: Mapping[str, Any], batch: Batch, arms: tuple[int, ...] | None) -> dict[str, Floats]:
    chances = offers["chances"](batch)
    pair = offers["reference_chances"](batch) if "reference_chances" in offers else 1 - chances, chances
    weights = offers["weights"](batch)[1:]
    if arms and len(arms) == 1:
        return {"propensity": pair[min(arms[0], 1)], "balancing_weight": weights[min(arms[0], 1)]}
    return {"propensity_reference": pair[0], "propensity": pair[1], "balancing_weight": weights.sum(axis=0)}


def _of_regression(source: MemorySource, row: Estimate, evidence: Evidence, repeat: Repeat) -> dict[str, Floats]:
    """A regression keeps its residuals, and each prediction is the column less those. It holds any absorbed effects."""
    batch, j, roles = evidence.batch, evidence.coefficient, evidence.roles
    offers, (outcome, regressors, instruments) = repeat.offers[j], repeat.solution.root.score.terms(batch)

    def observed(name: Hashable) -> Floats:
        if name in offers["schema"].numbers:
            return source.read(offers["schema"].values[name])[batch.positions]
        return offers[offers["sides"][name]](batch)[1].astype(float)

    on_y, on_d = offers["residuals"](batch)[:2] if "residuals" in offers else (outcome, regressors[j])
    found = {"d_predicted": observed(row.term) - (on_d if roles.z else instruments[j])}
    if row.request.method != "debiased_lasso":  # whose model of the outcome holds the treatment
        found["y_predicted"] = observed(row.outcome) - on_y
    if roles.z and "assigned" in offers:
        found["z_predicted"] = observed(offers["assigned"]) - instruments[j]
    if "chances" in offers and not roles.z:
        found["propensity"] = offers["chances"](batch)
    return found
