"""The tables behind a result: diagnostics, splits, selected controls and stacked learners."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median, stdev
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.batches import Batch
from dmlframe.equations.base import Nuisance, RowValues
from dmlframe.inference.delta import combine
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Root, Terms, fold_estimates, root_of, solve
from dmlframe.inference.serial import lags
from dmlframe.inference.summary import over_repeats, t_columns
from dmlframe.results.event_studies import fit_of, pre_trends
from dmlframe.results.tidy import table
from dmlframe.results.values import Estimate, Evidence, Repeat, Results

_GLANCE = {
    **dict.fromkeys(("n_obs", "n_dropped", "n_clusters", "dof"), pl.Int64),
    **{f"{measure}_{role}": pl.Float64 for role in "ydz" for measure in ("rmse", "r2")},
    "n_controls": pl.Int64,
    **dict.fromkeys(("n_selected_y", "n_selected_d", "sparsity_no_split", "sparsity_cross_fit"), pl.Float64),
    "n_clipped": pl.Int64,
    **dict.fromkeys(("first_stage_f", "untreated_mean", "lift", "lift_low", "lift_high"), pl.Float64),
    **dict.fromkeys(("repeat_sd", "fold_inflation"), pl.Float64),
    **dict.fromkeys(("folds", "repeats", "seed"), pl.Int64),
    **dict.fromkeys(("score", "vcov", "clustered_on"), pl.String),
}


def _estimated(results: Results) -> Iterator[tuple[Estimate, Evidence]]:
    return ((row, row.evidence) for row in results.rows if row.evidence is not None)


def glance(results: Results) -> Any:
    """Diagnostics and settings. An estimand's own facts, which are numbers, come last."""
    settings = {"seed": results.plan.seed % 2**63, "vcov": results.plan.vcov}
    records = [(row, {"n_obs": row.n_obs, **settings, **_facts(row, results.plan.level)}) for row in results.rows]
    own = [name for _, evidence in _estimated(results) for name in evidence.offers.get("facts", ())]
    if any("per" in row.labels for row in results.rows):
        tests, own = pre_trends(results), [*own, "p_pre_trend"]
        records = [(row, facts | {"p_pre_trend": tests.get(fit_of(row))}) for row, facts in records]
    types = {name: pl.Int64 if name.startswith("n_") else pl.Float64 for name in own if name not in _GLANCE}
    return table(results, records, _GLANCE | types)


def _facts(row: Estimate, level: float) -> dict[str, Any]:
    if (evidence := row.evidence) is None:
        return {"first_stage_f": 0.0} if row.unbounded else {}
    repeats, j, census, first = evidence.repeats, evidence.coefficient, evidence.census, evidence.repeats[0]
    facts: dict[str, Any] = {
        "n_dropped": evidence.dropped,
        "n_clusters": min(first.sandwich.clusters, default=None),
        "dof": None if math.isnan(row.dof) else int(row.dof),
        "n_controls": 0 if row.request.method == "unadjusted" else evidence.controls,
        "folds": first.folds.count,
        "repeats": len(repeats) * max((each.splits for own in first.nuisances.values() for each in own), default=1),
        "fold_inflation": median(each.sandwich.inflation for each in repeats),
        "repeat_sd": stdev(map(row.request.estimand.reported, evidence.estimates)) if len(repeats) > 1 else None,
        "vcov": _vcov(first.sandwich),
        "clustered_on": " and ".join(census.cluster_names) or None,
        "first_stage_f": median(each.tests[j].first_stage_f for each in repeats) if first.tests else None,
        **evidence.offers.get("facts", {}),
        **({"vcov": "wild"} if row.wild else {}),
    }
    _, facts["sparsity_no_split"], facts["sparsity_cross_fit"] = sparsity(repeats, evidence.controls, census.whole.rows)
    for role in first.nuisances:
        if (own := [_own(each, role, j) for each in repeats])[0]:
            # Each arm's model is measured on that arm's rows, and together they cover the sample.
            pooled = [some[0]._replace(sums=np.sum([each.sums for each in some], axis=0)) for some in own]
            kept = [each.kept.sum(axis=1).mean() for some in own for each in some if each.kept is not None]
            facts[f"rmse_{role}"], facts[f"r2_{role}"] = median(e.rmse for e in pooled), median(e.r2 for e in pooled)
            facts[f"n_selected_{role}"] = float(np.mean(kept)) if kept else None
    if evidence.sample is not None and "clipped" in evidence.offers:
        marks = [each.offers[j]["clipped"] for each in repeats]
        facts["n_clipped"] = max(evidence.rows.reduce(lambda batch: tuple(int(each(batch).sum()) for each in marks)))
    if evidence.sample is not None and "untreated" in evidence.offers and row.dof > 0:
        facts |= _lift(evidence, row.dof, level)
        facts |= {"lift_low": None, "lift_high": None} if row.wild else {}  # they would not be the bootstrap's
    return facts


def _vcov(sandwich: Sandwich) -> str:
    name = "HC2, effective dof" if sandwich.kind == "auto" else sandwich.kind
    if sandwich.stretches is not None:
        textbook = f"{sandwich.kind}, Newey-West with {lags(sandwich.clusters[0])} lags"
        name = "equal-weighted cosines, effective dof" if sandwich.kind == "auto" else textbook
    return name + (", dependent folds" if sandwich.inflation > 1 else "")


def sparsity(repeats: Sequence[Repeat], width: int, rows: int) -> tuple[float, float, float]:
    """The most controls that any lasso kept on average, s, then s·ln p/√n and s·ln p/n; NaN without a lasso."""
    kept = [
        np.mean([each.kept.sum(axis=1).mean() for each in same])
        for role in repeats[0].nuisances
        for same in zip(*(each.nuisances[role] for each in repeats), strict=True)
        if same[0].kept is not None
    ]
    most = float(max(kept, default=math.nan))
    size = most * math.log(max(width, 1))
    return most, size / math.sqrt(rows), size / rows


def _own(repeat: Repeat, role: str, coefficient: int) -> Sequence[Nuisance]:
    """Those of a role's predictions that belong to one coefficient."""
    every = repeat.nuisances[role]
    return [every[coefficient]] if role != "y" and len(every) == len(repeat.solution.estimate) else every


def _lift(evidence: Evidence, dof: float, level: float) -> dict[str, float]:
    """The untreated mean, and the effect as a share of it."""
    if not evidence.repeats[0].nuisances["y"][0].sums[4]:
        return {"untreated_mean": 0.0}  # no untreated row has an event, and what a learner predicts is only rounding
    means, lifts = [], []
    for repeat in evidence.repeats:
        effect = repeat.solution.root
        score = replace(effect.score, terms=partial(_with_outcome, effect, repeat.offers[0]["untreated"]))
        untreated = root_of(score, evidence.rows.reduce(score.sums))
        if not (mean := float(untreated.estimate[0])):
            return {"untreated_mean": 0.0}
        lift = float(effect.estimate[0]) / mean
        ratio = combine([effect, untreated], lift, [1 / mean, -lift / mean], repeat.sandwich.rows)
        means.append(mean)
        lifts.append((lift, solve(evidence.rows, ratio, repeat.sandwich).std_error[0]))
    lift, error = over_repeats(*zip(*lifts, strict=True))
    bounds = t_columns(np.array(lift), np.array(error), np.array(dof), level)
    low, high = float(bounds["conf_low"]), float(bounds["conf_high"])
    return {"untreated_mean": median(means), "lift": lift, "lift_low": low, "lift_high": high}


def _with_outcome(root: Root, outcome: RowValues, batch: Batch) -> Terms:
    return root.score.terms(batch)._replace(outcome=outcome(batch))


def splits(results: Results) -> Any:
    """The estimate of each repeat and of each of its folds."""
    records = []
    for row, evidence in _estimated(results):
        j, estimand = evidence.coefficient, row.request.estimand
        for place, (repeat, estimate) in enumerate(zip(evidence.repeats, evidence.estimates, strict=True)):
            error = repeat.solution.std_error[j] * (math.exp(estimate) if estimand.in_logs else 1)
            whole = {"n_obs": row.n_obs, "estimate": estimand.reported(estimate), "std_error": error}
            records.append((row, {"repeat": place, **whole}))
            if repeat.folds.count > 1:
                sums, sizes = evidence.rows.reduce(partial(_by_fold, repeat))
                for fold, value in enumerate(estimand.reported(fold_estimates(sums)[:, j])):
                    records.append(
                        (row, {"repeat": place, "fold": fold, "n_obs": round(sizes[fold]), "estimate": value})
                    )
    schema = {"repeat": pl.Int64, "fold": pl.Int64, "n_obs": pl.Int64, "estimate": pl.Float64, "std_error": pl.Float64}
    return table(results, records, schema)


def _by_fold(repeat: Repeat, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    folds = repeat.folds
    sizes = np.bincount(folds.held_out(batch), batch.counts, folds.count)
    return repeat.solution.root.score.fold_sums(batch, folds), sizes


def _predictions(results: Results) -> Iterator[tuple[Estimate, dict[str, Any], Sequence[Nuisance]]]:
    """Each thing that a row predicted, with its summary in every repeat."""
    for row, evidence in _estimated(results):
        for role in evidence.repeats[0].nuisances:
            for same in zip(*(_own(each, role, evidence.coefficient) for each in evidence.repeats), strict=True):
                yield row, {"target": str(same[0].target), "arm": same[0].arm}, same


def selected(results: Results) -> Any:
    """The controls that each lasso kept, in the order in which the caller listed them."""
    records = []
    for row, target, same in _predictions(results):
        if kept := [each.kept for each in same if each.kept is not None]:
            layout, shares = same[0].layout, np.concatenate(kept).mean(axis=0)
            for column in layout.in_order(same[0].order):
                name, source = layout.columns[column]
                if shares[column] > 0 and source != row.term:
                    records.append((row, {**target, "control": name, "share": shares[column]}))
    return table(results, records, {"target": pl.String, "arm": pl.String, "control": pl.String, "share": pl.Float64})


def learners(results: Results) -> Any:
    """Each member of each stack, with its loss and weight. Any other learner is a stack of one."""
    records = []
    for row, target, same in _predictions(results):
        for label in dict.fromkeys(member.label for each in same for member in each.members):
            found = [member for each in same for member in each.members if member.label == label]
            loss, weight = np.mean([each.loss for each in found]), sum(each.weight for each in found) / len(same)
            records.append((row, {**target, "member": label, "loss": loss, "weight": weight}))
        if not same[0].members and row.request.learner is not None:
            loss = np.mean([each.rmse**2 for each in same])
            records.append((row, {**target, "member": row.request.learner, "loss": loss, "weight": 1.0}))
    schema = {"target": pl.String, "arm": pl.String, "member": pl.String, "loss": pl.Float64, "weight": pl.Float64}
    return table(results, records, schema)
