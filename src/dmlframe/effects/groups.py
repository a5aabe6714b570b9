"""The effect in each level of a column, from one fit.

Indicators of levels make the score block-diagonal, so each level is solved on its own rows. That needs no
rows × levels matrix, and gives each level the degrees of freedom that its own rows or clusters allow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError, check_flag, listed
from dmlframe.core.samples import Keyed, Resident, merge
from dmlframe.core.workers import SERIAL
from dmlframe.design.columns import label_field
from dmlframe.design.limits import FEWEST_ROWS
from dmlframe.design.roles import Columns
from dmlframe.effects import joint_tests, shrinkage
from dmlframe.effects.columns import further_columns
from dmlframe.effects.questions import answer_each, applicable, check_not_wild, in_memory, warn_of
from dmlframe.effects.scored import Scored
from dmlframe.effects.support import Support, absorbed_note
from dmlframe.inference import multiple, weak
from dmlframe.inference.scores import fold_estimates, root_of
from dmlframe.planning.plan import Plan, check_report
from dmlframe.planning.requests import Request
from dmlframe.results.tidy import report, tested_together
from dmlframe.results.values import Estimate, Evidence, Results
from dmlframe.sources.group_index import rows_of_each


def unadjusted(request: Request) -> str | None:
    if request.method == "unadjusted":
        return (
            "method='unadjusted' takes nothing out of y and d, so it cannot say how effects vary. Use by=, or 'dml2'."
        )
    return None


def group_effects(
    results: Results, column: Columns, level: float, joint: bool, adjust: str | None, shrink: bool
) -> Any:
    """The table of `Analysis.group_effects`."""
    check_report(level, adjust)
    check_flag("shrink", shrink)
    if shrink:
        check_not_wild(results, "shrink=True")
    # Arms are compared afresh in each level, but a regression's residuals are those of all the rows.
    rows = applicable(results, "subsets", lambda each: None if each.estimand.treatment == "arms" else unadjusted(each))
    source = in_memory(results, "group_effects")
    names = further_columns(results, column, "column")
    for name in names:
        label_field(source.column(name), "column")
    order, bounds, _ = source.partition(names)
    if np.diff(bounds).max() < FEWEST_ROWS and not results.plan.roles.frequencies:
        raise DMLError(
            f"{listed(names)} has {len(bounds) - 1:,} levels, and none has {FEWEST_ROWS} rows. "
            "Cut it into a few bins first, or use cate(on=...)."
        )
    codes = np.empty(source.height, np.int64)
    codes[order] = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))

    def work(row: Estimate, evidence: Evidence) -> list[Estimate]:
        repeats, levels = Scored.each(evidence), codes[evidence.batch.positions]
        keep = shrink or adjust == "romano_wolf"
        findings = level_effects(results.plan, row, repeats, [levels] * len(repeats), level if joint else None, keep)
        findings = shrinkage.shrunk(findings, evidence, level) if shrink else findings
        if note := absorbed_note(evidence, [levels]):
            return [replace(each, notes=each.notes or (note,)) for each in findings]
        return findings

    answers = answer_each(results, rows, work)
    solved = [finding for own in answers if not isinstance(own, str) for finding in own]
    if not results.groups.by and solved and all(math.isnan(each.estimate) for each in solved):
        raise DMLError(f"No level of {listed(names)} can be estimated. The first: {solved[0].note}")
    warn_of([finding.note for finding in solved])

    findings: list[Estimate] = []
    members, edges = np.arange(source.height), np.array([0, source.height])
    if results.groups.by and any(isinstance(own, str) for own in answers):
        members, edges, _ = source.partition(results.groups.by)
    for row, own in zip(rows, answers, strict=True):
        if isinstance(own, str):
            present = np.unique(codes[members[edges[row.group] : edges[row.group + 1]]])
            own = [row.finding({"level": code}, None, own) for code in present]
        findings += own
    examples = order[bounds[[each.details["level"] for each in findings]]]
    keys = {name: source.take(name, examples) for name in names}
    _, numbers = tested_together(findings, level, adjust, False, results.plan.seed)
    for added in shrinkage.COLUMNS if shrink else ():
        numbers[added] = np.array([each.details.get(added, math.nan) for each in findings])
    return report(results, findings, numbers, {"p_equal": pl.Float64}, keys)


def level_effects(
    plan: Plan,
    row: Estimate,
    repeats: Sequence[Scored],
    levels: Sequence[Ints],
    joint: float | None,
    keep: bool = False,
) -> list[Estimate]:
    """A finding for each level, with its `level` and `p_equal`. A row's level may differ by repeat; -1 is none.

    With `keep`, a finding that has an interval holds the evidence of its own rows, which must not differ by repeat.
    """
    evidence = row.evidence
    assert evidence is not None
    support, j, census = Support(row, evidence), evidence.coefficient, evidence.census
    members = [{code: rows for code, rows in rows_of_each(codes) if code >= 0} for codes in levels]
    findings, influences = [], []
    for code, first in members[0].items():
        rows = [each.get(code, first[:0]) for each in members]
        # Clusters that nobody asked for must not stand in the way of each cluster's own effect.
        clustered = census.serial or not (census.implied and np.ptp(evidence.batch.clusters[0, first]) == 0)
        cause = next(filter(None, map(support.unidentified, rows)), None)
        finding = row.finding({"level": code}, support.count(first), cause)
        if not finding.notes:
            parts = [scored.take(own) for scored, own in zip(repeats, rows, strict=True)]
            parts = parts if clustered else [each.unclustered() for each in parts]
            reasons = tuple(filter(None, (support.shortfall(own, clustered) for own in rows)))
            in_arm = support.fewest_clusters(first, clustered) if plan.vcov == "wild" else 0
            finding, influence = _level(replace(finding, notes=reasons[:1]), parts, evidence, plan.level, in_arm, keep)
            influences += [] if math.isnan(finding.std_error) else [influence]
        findings.append(finding)
    if not (solved := [each for each in findings if not math.isnan(each.std_error)]):
        return findings
    p_value, joint_level = _compare(solved, influences, evidence.repeats[0].solution.dofs[j], joint, plan.seed)
    p_value = math.nan if plan.vcov == "wild" else p_value  # the bootstrap tests one coefficient at a time
    return [replace(each, details={**each.details, "p_equal": p_value}, joint_level=joint_level) for each in findings]


def _level(
    finding: Estimate, repeats: Sequence[Scored], evidence: Evidence, level: float, in_arm: int, keep: bool
) -> tuple[Estimate, Keyed | None]:
    """One level's finding, and what each cluster adds to it. If it has a note already, it gets no interval."""
    j = evidence.coefficient
    try:
        estimates = [_estimate(finding.request, scored, j) for scored in repeats]
        finding = replace(finding, estimate=median(estimates))
        if finding.notes:
            return finding, None
        pairs = [(scored, scored.solve_level()) for scored in repeats]
    except DMLError as error:
        return replace(finding, notes=(str(error),)), None
    tests = [test for scored, solution in pairs for test in scored.first_stage(solution)[j : j + 1]]
    finding = finding.with_interval(estimates, [solution for _, solution in pairs], j, tests)
    finding = replace(finding, notes=(weak.note(tests, level),)) if finding.weak else finding
    draws = [test for scored, solution in pairs for test in scored.bootstrap(solution)[j : j + 1]]
    finding = finding.bootstrapped(repeats[0].sandwich, estimates, draws, in_arm)
    if keep:
        own = [replace(scored.repeat, solution=solution) for scored, solution in pairs]
        finding = replace(finding, evidence=replace(evidence, sample=Resident([repeats[0].batch], SERIAL), repeats=own))
    if not len(repeats[0].batch.clusters):
        return finding, None
    pulls = [
        (each.repeat.sandwich.independent(each.batch), solution.root.pull(each.batch)[j : j + 1])
        for each, solution in pairs
    ]
    return finding, merge([batch.by_every_cluster(batch.weights * pull) for batch, pull in pulls])


def _estimate(request: Request, scored: Scored, j: int) -> float:
    score, batch = scored.score, scored.batch
    if request.method != "dml1":
        return float(root_of(score, score.sums(batch)).estimate[j])
    if math.isnan(estimate := fold_estimates(score.fold_sums(batch, scored.folds))[:, j].mean()):
        raise DMLError("method='dml1' solves each fold alone, and one has no rows of this level. Use 'dml2'.")
    return float(estimate)


def _compare(
    findings: Sequence[Estimate], influences: Sequence[Any], dof: float, joint: float | None, seed: int
) -> tuple[float, float | None]:
    """The p-value for equal effects, and the level for simultaneous intervals."""
    count, correlation = len(findings), None
    if all(each is not None for each in influences):
        if count > multiple.MOST_LINKED:  # their correlation would not fit in memory, so Bonferroni's bound stands in
            return math.nan, joint and 1 - (1 - joint) / count
        correlation = joint_tests.correlation_of(influences)
    # A weak instrument's standard error means nothing, so such a level stays out of the test.
    strong = np.flatnonzero([not each.weak for each in findings])
    estimates, dofs = np.array([(each.estimate, each.dof) for each in findings])[strong].T
    errors = np.sqrt(shrinkage.variances_if_equal([findings[index] for index in strong.tolist()]))
    among = None if correlation is None else correlation[np.ix_(strong, strong)]
    p_value = joint_tests.p_equal(estimates, errors, dofs, among, dof)
    if joint is None:
        return p_value, None
    if correlation is None:
        return p_value, joint ** (1 / count)
    return p_value, multiple.joint_level(multiple.draws_from_covariance(correlation, seed), joint)
