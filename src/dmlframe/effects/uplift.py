"""The tables that judge a CATE's ranking: its Qini curve, out of fold or on new rows, and its calibration."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Hashes, Ints
from dmlframe.core.errors import DMLError, check_number
from dmlframe.design.roles import Name
from dmlframe.effects import calibration, meta_learners, qini
from dmlframe.effects.meta_learners import MetaLearner
from dmlframe.effects.modifiers import matched
from dmlframe.effects.projection import Projection
from dmlframe.effects.questions import (
    answer,
    applicable,
    findings_of_models,
    in_memory,
    warn_of,
)
from dmlframe.effects.scored import Scored
from dmlframe.effects.stored import Effect, StoredCate
from dmlframe.effects.support import absorbed_note
from dmlframe.estimands import ATT
from dmlframe.planning.requests import Request
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.saving.drift import DriftCounter
from dmlframe.saving.scoring import Part, Scorer, check_columns
from dmlframe.sources import open_memory
from dmlframe.sources.collected import Collected
from dmlframe.sources.group_index import joint_hash
from dmlframe.sources.memory import MemorySource

Models: TypeAlias = Mapping[Estimate, Projection | MetaLearner | str]
FitAgain: TypeAlias = Callable[[Results, MemorySource], Results]


def parts_of(models: Models, stored: StoredCate) -> dict[Estimate, Part]:
    """The stored form of each model that there is."""
    fitted = [row for row, model in models.items() if not isinstance(model, str)]
    return dict(zip(fitted, stored.scorer.parts, strict=True))


def values_at(scorer: Scorer, source: MemorySource, rows: Ints) -> Floats:
    """(inputs, rows), as a stored model reads some rows of a frame."""
    return scorer.read([each.present(source.series(each.name).gather(rows)) for each in scorer.inputs])


def qini_out_of_fold(results: Results, models: Models, points: int, level: float) -> Any:
    """The Qini curve on the fitted rows, each fold ranked by a model of the folds before it."""
    in_memory(results, "qini")

    def work(model: Projection | MetaLearner, evidence: Evidence) -> list[Estimate]:
        forward, block = calibration.forward_of(results.plan, model).forward, model.modifiers.block
        note = absorbed_note(evidence, [*block.numbers, *block.codes])
        return qini.qini(model.row, _signals(evidence), forward, True, points, level, results.plan.threads, note)

    return _table(results, _suited(results, models, points), work, qini.COLUMNS, level)


def qini_on_new_rows(
    results: Results, models: Models, stored: StoredCate, frame: Any, fit_again: FitAgain, points: int, level: float
) -> Any:
    """The new rows get nuisances of their own, so that nothing in their signals comes from what the model saw."""
    source, parts, models = open_memory(frame), parts_of(models, stored), _suited(results, models, points)
    check_columns(stored.scorer, source)
    source.check_has(results.plan.roles.y + results.plan.roles.x)
    _check_new(results, stored.scorer, source)
    drift = DriftCounter(stored.scorer.inputs, stored.scorer.watches)
    drift.report(drift.count(values_at(stored.scorer, source, np.arange(source.height))), True)
    groups, again = np.full(source.height, -1), defaultdict(list)
    for row, rows in zip(models, matched(results, list(models), source), strict=True):
        groups[rows] = row.group
    for row in fit_again(results, source).rows:
        if row.evidence is not None and not row.failed:
            again[groups[row.evidence.batch.positions[0]], *_labels(row)].append(row)

    def work(model: Projection | MetaLearner, _: Evidence) -> list[Estimate]:
        if not (found := again[model.row.group, *_labels(model.row)]):
            what = model.row.contrast or model.row.term
            raise DMLError(f"The new rows give no estimate for {what!r}: they lack its group or enough of its arms.")
        evidence, effect = found[0].evidence, parts[model.row].predictor
        assert evidence is not None and isinstance(effect, Effect)
        if reason := evidence.census.shortfall(model.row.term, evidence.arms):
            raise DMLError(reason)
        predictions = effect.predict(values_at(stored.scorer, source, evidence.batch.positions))[0]
        signals = _signals(evidence)
        note = absorbed_note(evidence, [predictions])
        return qini.qini(
            model.row, signals, [predictions] * len(signals), False, points, level, results.plan.threads, note
        )

    return _table(results, models, work, qini.COLUMNS, level)


def calibration_table(results: Results, models: Models, quantiles: int, level: float) -> Any:
    """The effect in each quantile of the predictions, for a projection as for a learner."""
    in_memory(results, "plot_calibration")
    check_number("quantiles", quantiles, 2, 100, whole=True)

    def work(model: Projection | MetaLearner, _: Evidence) -> list[Estimate]:
        return calibration.quantile_effects(calibration.forward_of(results.plan, model), quantiles, None)

    return _table(results, models, work, {"quantile": pl.Int64, "predicted": pl.Float64}, level)


def _table(
    results: Results,
    models: Models,
    work: Callable[[Any, Evidence], list[Estimate]],
    own: Mapping[str, Any],
    level: float,
) -> Any:
    found = findings_of_models(results, models, work)
    warn_of([each.note for each in found if each.details and np.isnan(each.std_error)])
    return answer(results, found, own, level)


def _suited(results: Results, models: Models, points: int) -> Models:
    """The models whose fit says what treating any row would gain."""
    check_number("points", points, 2, 200, whole=True)

    def objection(request: Request) -> str | None:
        if results.plan.roles.z or isinstance(request.estimand, ATT):
            return (
                "A Qini curve adds up the effects on everyone in a share, and this fit gives those on the treated or "
                "on compliers. Use estimand='ate', with any instrument as the treatment."
            )
        if not request.crossed:
            return f"A Qini curve needs cross-fitted residuals, and method={request.method!r} has none. Use 'dml2'."
        return None

    suited = set(applicable(results, "signal", objection))
    return {row: model for row, model in models.items() if row in suited}


def _signals(evidence: Evidence) -> Sequence[Scored]:
    return [meta_learners.signal_of(scored, evidence) for scored in Scored.each(evidence)]


def _labels(row: Estimate) -> tuple[Any, ...]:
    return row.request.labels, row.term, row.contrast, row.outcome


def _check_new(results: Results, scorer: Scorer, source: MemorySource) -> None:
    """Refuse rows that the model trained on, and further rows of clusters that were treated as a whole."""
    old, roles = results.source, results.plan.roles
    if not isinstance(old, MemorySource) or isinstance(old, Collected):  # a lazy frame's rows are not at hand
        return

    def hashes(names: Sequence[Name]) -> list[Hashes]:
        return [joint_hash(each.values(names)) for each in (old, source)]

    fitted, new = hashes([*(each.name for each in scorer.inputs), *roles.x, *roles.y])
    values, counts = np.unique(fitted, return_counts=True)
    # Good and Turing: a fresh row equals one that the fit has once about as often as the fit's rows come in pairs.
    chance, shared = 2 * (counts == 2).sum() / len(fitted) * len(new), np.isin(new, values[counts == 1]).sum()
    remedy = "Pass only new {}, or call qini() without a frame for an honest curve on the fitted ones."
    if shared > 2 * chance + 4 * (chance + 1) ** 0.5 + 0.005 * len(new) or np.array_equal(
        np.sort(fitted), np.sort(new)
    ):
        raise DMLError(
            f"{np.isin(new, fitted).mean():.0%} of these rows were in the fit, and a model flatters itself on those. "
            + remedy.format("rows")
        )
    for name in roles.cluster:
        source.check_has([name, *roles.d])
        (clusters, others), (treated, again) = hashes([name]), hashes([name, *roles.d])
        known = np.isin(others, clusters)
        if len(np.unique(clusters)) == len(np.unique(treated)) and known.any() and np.isin(again[known], treated).all():
            raise DMLError(
                f"{known.mean():.0%} of these rows are in clusters of {name!r} that were in the fit, under the same "
                "treatment, and a model takes a cluster's own luck for its effect. " + remedy.format("clusters")
            )
