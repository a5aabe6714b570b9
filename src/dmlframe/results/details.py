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
from dmlframe.core.samples import merge
from dmlframe.engine.calls import Results
from dmlframe.engine.notes import sparsity
from dmlframe.engine.rows import Evidence, Loss, Row, Trial
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Score, Terms, fold_estimates, solve
from dmlframe.inference.summary import over_repeats, t_columns
from dmlframe.learners.task import Fitted
from dmlframe.results.tidy import frame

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


def table(results: Results, records: Sequence[tuple[Row, dict[str, Any]]], schema: dict[str, Any]) -> Any:
    """A row of labels and values for each record. A value that is absent or NaN is null."""
    columns = (
        pl.Series(name, [values.get(name) for _, values in records], dtype, strict=False)
        for name, dtype in schema.items()
    )
    return frame(
        results,
        [row for row, _ in records],
        [each.fill_nan(None) if each.dtype.is_float() else each for each in columns],
    )


def _estimated(results: Results) -> Iterator[tuple[Row, Evidence]]:
    return ((row, row.evidence) for row in results.rows if row.evidence is not None)


def glance(results: Results) -> Any:
    plan = results.plan
    settings = {"seed": plan.seed % 2**63, "vcov": plan.vcov}
    return table(
        results, [(row, {"n_obs": row.n_obs, **settings, **_facts(row, plan.level)}) for row in results.rows], _GLANCE
    )


def _facts(row: Row, level: float) -> dict[str, Any]:
    if row.evidence is None:
        return {"first_stage_f": 0.0} if row.unbounded else {}
    design, trials, j = row.evidence.prepared.design, row.evidence.trials, row.evidence.coefficient
    first = trials[0]
    facts: dict[str, Any] = {
        "n_dropped": design.dropped,
        "n_clusters": design.cluster_count,
        "dof": None if math.isnan(row.dof) else int(row.dof),
        "n_controls": 0 if row.request.method == "unadjusted" else design.controls.layout.width,
        "folds": first.equation.folds.count,
        "repeats": len(trials) * max(fit.splits for fits in first.equation.fits.values() for fit in fits),
        "fold_inflation": median(trial.sandwich.inflation for trial in trials),
        "repeat_sd": stdev(row.evidence.estimates) if len(trials) > 1 else None,
        "score": _score(first) if row.request.crossed and row.request.estimand == "coef" else None,
        "vcov": _vcov(first.sandwich),
        "clustered_on": " and ".join(design.cluster_names) or None,
    }
    _, facts["sparsity_no_split"], facts["sparsity_cross_fit"] = sparsity(trials, design.rows)
    for role in first.equation.fits:
        picks = _own(first, role, j)
        if picks:
            losses = [_pooled(trial, role, picks) for trial in trials]
            facts[f"rmse_{role}"], facts[f"r2_{role}"] = (
                median(loss.rmse for loss in losses),
                median(loss.r2 for loss in losses),
            )
        kept = [
            fit.kept.sum(axis=1).mean()
            for trial in trials
            for i in picks
            if (fit := trial.equation.fits[role][i]).kept is not None
        ]
        facts[f"n_selected_{role}"] = float(np.mean(kept)) if kept else None
    if first.clipped is not None:
        facts["n_clipped"] = max(trial.clipped or 0 for trial in trials)
    if first.tests:
        facts["first_stage_f"] = median(trial.tests[j].first_stage_f for trial in trials)
    return facts | (_lift(row.evidence, row.dof, level) if first.equation.untreated and row.dof > 0 else {})


def _score(trial: Trial) -> str:
    context = trial.context
    if context.score != "auto":
        return context.score
    return "partialling_out" if context.learners.y.classifies else "doubly_robust"


def _vcov(sandwich: Sandwich) -> str:
    if sandwich.kind != "auto":
        return sandwich.kind
    return "HC2, effective dof" + (", dependent folds" if sandwich.inflation > 1 else "")


def _own(trial: Trial, role: str, coefficient: int) -> list[int]:
    """Which of a role's fits belong to one coefficient."""
    count = len(trial.equation.fits[role])
    return [coefficient] if role != "y" and count == len(trial.equation.labels) else list(range(count))


def _pooled(trial: Trial, role: str, picks: list[int]) -> Loss:
    """Each arm's model is measured on that arm's rows, and together they cover the sample."""
    return merge([trial.losses[role][index] for index in picks])


def _lift(evidence: Evidence, dof: float, level: float) -> dict[str, float]:
    """The effect over the untreated mean is the root of a linear score too."""
    prepared, means, lifts = evidence.prepared, [], []
    task = evidence.trials[0].equation.fits["y"][0].task
    target = task.target
    if not task.sample.reduce(
        lambda batch: task.weights(batch) @ np.abs(target.offset + target.scale * target.values(batch))
    ):
        return {"untreated_mean": 0.0}  # no untreated row has an event, and what a learner predicts is only rounding
    for trial in evidence.trials:
        ratio = replace(
            trial.equation.score, terms=partial(_over_untreated, trial.equation.score, trial.equation.untreated)
        )
        if prepared.design.sample.reduce(ratio.sums).jacobian[0, 0] == 0:
            return {"untreated_mean": 0.0}
        solution = solve(prepared.design.sample, ratio, trial.sandwich)
        means.append(solution.root.sums.jacobian[0, 0] / trial.solution.root.sums.jacobian[0, 0])
        lifts.append((solution.estimate[0], solution.std_error[0]))
    lift, error = over_repeats(*zip(*lifts, strict=True))
    bounds = t_columns(np.array(lift), np.array(error), np.array(dof), level)
    return {
        "untreated_mean": median(means),
        "lift": lift,
        "lift_low": float(bounds["conf_low"]),
        "lift_high": float(bounds["conf_high"]),
    }


def _over_untreated(score: Score, untreated: Any, batch: Batch) -> Terms:
    return score.terms(batch)._replace(regressors=untreated(batch)[None])


def splits(results: Results) -> Any:
    records = []
    for row, evidence in _estimated(results):
        sample, j = evidence.prepared.design.sample, evidence.coefficient
        for repeat, (trial, estimate) in enumerate(zip(evidence.trials, evidence.estimates, strict=True)):
            folds, whole = trial.equation.folds, {"repeat": repeat, "std_error": trial.solution.std_error[j]}
            records.append((row, {**whole, "n_obs": row.n_obs, "estimate": estimate}))
            if folds.count > 1:
                sums, sizes = sample.reduce(partial(_by_fold, trial.equation.score, folds))
                for fold, (values, size) in enumerate(zip(fold_estimates(sums), sizes, strict=True)):
                    records.append((row, {"repeat": repeat, "fold": fold, "n_obs": int(size), "estimate": values[j]}))
    schema = {"repeat": pl.Int64, "fold": pl.Int64, "n_obs": pl.Int64, "estimate": pl.Float64, "std_error": pl.Float64}
    return table(results, records, schema)


def _by_fold(score: Score, folds: Any, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    return score.fold_sums(batch, folds), np.bincount(folds.held_out(batch), minlength=folds.count)


def _fits(results: Results) -> Iterator[tuple[Row, dict[str, Any], list[Fitted]]]:
    """Each thing that a row predicted, with its fit in every repeat."""
    for row, evidence in _estimated(results):
        first = evidence.trials[0]
        for role in first.equation.fits:
            for index in _own(first, role, evidence.coefficient):
                fits = [trial.equation.fits[role][index] for trial in evidence.trials]
                task = fits[0].task
                yield row, {"target": str(task.target.name), "arm": task.arm and task.arm.label}, fits


def selected(results: Results) -> Any:
    records = []
    for row, target, fits in _fits(results):
        if kept := [fit.kept for fit in fits if fit.kept is not None]:
            features, shares = fits[0].task.features, np.concatenate(kept).mean(axis=0)
            for column in features.as_listed:
                name, source = features.layout.columns[column]
                if shares[column] > 0 and source != row.term:
                    records.append((row, {**target, "control": name, "share": shares[column]}))
    return table(results, records, {"target": pl.String, "arm": pl.String, "control": pl.String, "share": pl.Float64})


def learners(results: Results) -> Any:
    records = []
    for row, target, fits in _fits(results):
        for label in dict.fromkeys(member.label for fit in fits for member in fit.members):
            found = [member for fit in fits for member in fit.members if member.label == label]
            loss, weight = (
                np.mean([member.loss for member in found]),
                sum(member.weight for member in found) / len(fits),
            )
            records.append((row, {**target, "member": label, "loss": loss, "weight": weight}))
        if not fits[0].members and row.request.learner is not None and row.evidence is not None:
            trials = row.evidence.trials
            losses = [
                trial.losses[role][each.index(fit)]
                for trial, fit in zip(trials, fits, strict=True)
                for role, each in trial.equation.fits.items()
                if fit in each
            ]
            records.append(
                (
                    row,
                    {
                        **target,
                        "member": row.request.learner,
                        "loss": np.mean([loss.rmse**2 for loss in losses]),
                        "weight": 1.0,
                    },
                )
            )
    schema = {"target": pl.String, "arm": pl.String, "member": pl.String, "loss": pl.Float64, "weight": pl.Float64}
    return table(results, records, schema)
