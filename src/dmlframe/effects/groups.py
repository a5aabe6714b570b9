"""The effect in each level of a column, from one fit.

Indicators of levels make the score block-diagonal, so each level is solved on its own rows. That needs no
rows × levels matrix, and gives each level the degrees of freedom that its own rows or clusters allow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.samples import Keyed, merge
from dmlframe.design.columns import label_field
from dmlframe.design.limits import FEWEST_ROWS
from dmlframe.design.roles import Columns
from dmlframe.effects import joint_tests
from dmlframe.effects.questions import Finding, answer_each, applicable, further_columns, in_memory, report, warn_of
from dmlframe.effects.scored import Scored
from dmlframe.effects.support import Support, absorbed_note
from dmlframe.engine.calls import Results
from dmlframe.engine.plan import Request
from dmlframe.engine.rows import Evidence, Row, Trial
from dmlframe.inference import multiple, weak
from dmlframe.inference.scores import fold_estimates, root_of
from dmlframe.inference.summary import over_repeats
from dmlframe.inference.weak import AndersonRubin
from dmlframe.sources.group_index import rows_of_each


class _Part(NamedTuple):
    """One level in one repeat."""

    std_error: float
    dof: float
    skew: float
    test: AndersonRubin | None
    influence: Keyed | None  # of each cluster


def unadjusted(request: Request) -> str | None:
    if request.method == "unadjusted":
        return (
            "method='unadjusted' takes nothing out of y and d, so it cannot say how effects vary. Use by=, or 'dml2'."
        )
    return None


def group_effects(results: Results, column: Columns, level: float, joint: bool) -> Any:
    source = in_memory(results, "group_effects")
    names = further_columns(results, column, "column")
    for name in names:
        label_field(source.column(name), "column")
    order, bounds, _ = source.partition(names)
    if np.diff(bounds).max() < FEWEST_ROWS:
        raise DMLError(
            f"{listed(names)} has {len(bounds) - 1:,} levels, and none has {FEWEST_ROWS} rows. "
            "Cut it into a few bins first, or use cate(on=...)."
        )
    codes = np.empty(source.height, np.int64)
    codes[order] = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))

    def work(row: Row, evidence: Evidence) -> list[Finding]:
        repeats = [Scored.of(evidence, trial) for trial in evidence.trials]
        levels = codes[repeats[0].batch.positions]
        findings = level_effects(row, evidence, repeats, [levels] * len(repeats), level if joint else None)
        if note := absorbed_note(evidence, [levels]):
            return [replace(each, note=each.note or note) for each in findings]
        return findings

    rows = applicable(results, unadjusted)
    answers = answer_each(results, rows, work)
    solved = [finding for answer in answers if not isinstance(answer, str) for finding in answer]
    if not results.groups.by and solved and all(math.isnan(each.estimate) for each in solved):
        raise DMLError(f"No level of {listed(names)} can be estimated. The first: {solved[0].note}")
    warn_of([finding.note for finding in solved])

    findings: list[Finding] = []
    members, edges = np.arange(source.height), np.array([0, source.height])
    if results.groups.by and any(isinstance(answer, str) for answer in answers):
        members, edges, _ = source.partition(results.groups.by)
    for row, answer in zip(rows, answers, strict=True):
        if isinstance(answer, str):
            present = np.unique(codes[members[edges[row.group] : edges[row.group + 1]]])
            answer = [Finding(row, {"level": code}, note=answer) for code in present]
        findings += answer
    examples = order[bounds[[each.labels["level"] for each in findings]]]
    keys = {name: source.take(name, examples) for name in names}
    return report(results, findings, {"p_equal": pl.Float64}, level, keys)


def level_effects(
    row: Row, evidence: Evidence, repeats: Sequence[Scored], levels: Sequence[Ints], joint: float | None
) -> list[Finding]:
    """A finding for each level, labelled `level` and `p_equal`. A row's level may differ by repeat; -1 is none."""
    support = Support(row, evidence, repeats[0].batch)
    members = [{code: rows for code, rows in rows_of_each(codes) if code >= 0} for codes in levels]
    findings: list[Finding] = []
    solved = {}
    for code, first in members[0].items():
        rows = [each.get(code, first[:0]) for each in members]
        # Clusters that nobody asked for must not stand in the way of each cluster's own effect.
        clustered = not (evidence.prepared.design.implied and np.ptp(repeats[0].batch.clusters[0, first]) == 0)
        finding = Finding(row, {"level": code}, len(first), next(filter(None, map(support.unidentified, rows)), None))
        if finding.note is None:
            scoreds = [scored.take(own) for scored, own in zip(repeats, rows, strict=True)]
            scoreds = scoreds if clustered else [each.unclustered() for each in scoreds]
            reason = next(filter(None, (support.shortfall(own, clustered) for own in rows)), None)
            finding, parts = _level(replace(finding, note=reason), evidence, scoreds)
            if parts:
                solved[len(findings)] = parts
        findings.append(finding)
    if not solved:
        return findings
    estimated = [findings[index] for index in solved]
    dof = evidence.trials[0].solution.dofs[evidence.coefficient]
    p_value, joint_level = _compare(estimated, list(solved.values()), dof, joint, evidence.prepared.plan.seed)
    return [replace(each, labels={**each.labels, "p_equal": p_value}, joint_level=joint_level) for each in findings]


def _level(finding: Finding, evidence: Evidence, repeats: Sequence[Scored]) -> tuple[Finding, list[_Part]]:
    """One level's finding and its parts. If it has a note already, or can have no variance, it gets no interval."""
    pairs = list(zip(repeats, evidence.trials, strict=True))
    try:
        estimates = [_estimate(finding.row, evidence, *pair) for pair in pairs]
        finding = replace(finding, estimate=median(estimates))
        parts = [] if finding.note else [_spread(evidence, *pair) for pair in pairs]
    except DMLError as error:
        return replace(finding, note=str(error)), []
    if not parts:
        return finding, []
    std_errors, dofs, skews, tests, _ = zip(*parts, strict=True)
    std_error = over_repeats(estimates, std_errors)[1]
    finding = replace(finding, std_error=std_error, dof=median(dofs), skew=median(skews))
    if tests[0] and weak.is_weak(tests):
        finding = replace(finding, note=weak.note(tests, evidence.prepared.plan.level), weak=tests)
    return finding, parts


def _estimate(row: Row, evidence: Evidence, scored: Scored, trial: Trial) -> float:
    score, batch, j = scored.score, scored.batch, evidence.coefficient
    if row.request.method != "dml1":
        return float(root_of(score, score.sums(batch)).estimate[j])
    if math.isnan(estimate := fold_estimates(score.fold_sums(batch, scored.folds(trial.equation.folds)))[:, j].mean()):
        raise DMLError("method='dml1' solves each fold alone, and one has no rows of this level. Use 'dml2'.")
    return float(estimate)


def _spread(evidence: Evidence, scored: Scored, trial: Trial) -> _Part:
    solution, j, batch, instrument = scored.solve(), evidence.coefficient, scored.batch, trial.equation.instrument
    influence = None
    if len(batch.clusters):
        own = solution.root.influence(batch)
        influence = batch.by_every_cluster(batch.weights * own.loadings[j] * own.residual)
    test = None if instrument is None else scored.first_stage(solution, instrument)[j]
    bias = 0.0 if trial.solution.bias is None else trial.solution.bias[j]
    return _Part(math.hypot(solution.std_error[j], bias), solution.dofs[j], solution.skews[j], test, influence)


def _compare(
    findings: Sequence[Finding], parts: Sequence[Sequence[_Part]], dof: float, joint: float | None, seed: int
) -> tuple[float, float | None]:
    """The p-value for equal effects, and the level for simultaneous intervals."""
    count, correlation = len(findings), None
    if all(each[0].influence is not None for each in parts):
        if count > multiple.MOST_LINKED:  # their correlation would not fit in memory, so Bonferroni's bound stands in
            return math.nan, joint and 1 - (1 - joint) / count
        correlation = joint_tests.correlation_of([merge([part.influence for part in each]) for each in parts])  # type: ignore[misc]
    # A weak instrument's standard error means nothing, so such a level stays out of the test.
    strong = np.flatnonzero([not each.weak for each in findings])
    numbers: Floats = np.array([(each.estimate, each.std_error, each.dof, each.skew) for each in findings])[strong].T
    if numbers[3].any():  # a level with few events is tested with the variance that the common effect would give it
        common = np.average(numbers[0], weights=[findings[index].n_obs or 0 for index in strong.tolist()])
        numbers[1] = np.sqrt(numbers[1] ** 2 + np.maximum(numbers[3] * (common - numbers[0]), 0))
    among = None if correlation is None else correlation[np.ix_(strong, strong)]
    p_value = joint_tests.p_equal(numbers[0], numbers[1], numbers[2], among, dof)
    if joint is None:
        return p_value, None
    if correlation is None:
        return p_value, joint ** (1 / count)
    return p_value, multiple.joint_level(multiple.draws_from_covariance(correlation, seed), joint)
