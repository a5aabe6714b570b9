"""The effect in each level of a column, from one fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError, check_flag, listed
from dmlframe.core.samples import Resident
from dmlframe.core.summing import Division
from dmlframe.core.workers import SERIAL
from dmlframe.design.fields import label_field
from dmlframe.design.limits import FEWEST_ROWS
from dmlframe.design.roles import Columns, Name
from dmlframe.effects import rebalancing, shrinkage
from dmlframe.effects.columns import further_columns
from dmlframe.effects.fitted_rows import FurtherColumns, Rows, cluster_ids, resident_rows
from dmlframe.effects.levels import Divided, solve_levels
from dmlframe.effects.questions import answer_each, applicable, check_not_wild, warn_of
from dmlframe.effects.scored import Scored
from dmlframe.effects.support import absorbed_note
from dmlframe.inference import joint_tests, multiple
from dmlframe.planning.plan import Plan, check_report
from dmlframe.planning.requests import Request
from dmlframe.results.tidy import report, tested_together
from dmlframe.results.values import Estimate, Evidence, Repeat, Results
from dmlframe.sources.group_index import GroupIndex
from dmlframe.sources.memory import MemorySource
from dmlframe.sources.stream import StreamSource

_CUT_IT = "Cut it into a few bins first, or use cate(on=...)."


def unadjusted(request: Request) -> str | None:
    """The objection to asking `method='unadjusted'` how effects vary, or None for any other method."""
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
    names = further_columns(results, column, "column")
    further = FurtherColumns(results, names)
    source, examples, codes, codes_of = _levels_of(results, further.source, names)

    def work(row: Estimate, evidence: Evidence) -> list[Estimate]:
        division, own = Division(len(examples), cluster_ids(evidence)), further.rows(row, evidence)
        sample = own.map(lambda rows: Divided.of(rows, rows.repeats, division, [codes_of(rows)]))
        sample = rebalancing.in_levels(sample, evidence.effects) if "directions" in evidence.offers else sample
        findings = solve_levels(results.plan, row, sample, division, adjust == "romano_wolf")
        findings = _compared(results.plan, evidence, findings, level if joint else None)
        findings = shrinkage.shrunk(findings, evidence, level) if shrink else findings
        if evidence.effects and (note := absorbed_note(evidence, [codes_of(rows) for rows in own.resident or ()])):
            return [replace(each, notes=each.notes or (note,)) for each in findings]
        return findings

    answers = answer_each(results, rows, work, further.each)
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
        elif row.evidence and (left_out := row.evidence.offers.get("left_out")):
            own = [replace(each, notes=(*each.notes, left_out)) for each in own]
        findings += own
    keys = {name: source.take(name, examples[[each.details["level"] for each in findings]]) for name in names}
    _, numbers = tested_together(
        findings,
        level,
        adjust,
        False,
        results.plan.seed,
        lambda row: row.details.get("rows") or row.details["influence"],
    )
    for added in shrinkage.COLUMNS if shrink else ():
        numbers[added] = np.array([each.details.get(added, math.nan) for each in findings])
    return report(results, findings, numbers, {"p_equal": pl.Float64}, keys)


def _levels_of(
    results: Results, source: MemorySource | StreamSource, names: tuple[Name, ...]
) -> tuple[MemorySource, Ints, Ints, Callable[[Rows], Ints]]:
    """A table with every level of every group; a row of it for each level; each row's level; and each fitted row's.

    In memory that table is the frame, and on a stream its distinct rows.
    """
    table, counts = source, None
    if isinstance(source, StreamSource):
        for name in names:
            if source.dtype(name) != pl.String:  # the labels of text are checked below, without a pass of their own
                label_field(source.column(name), "column")
        table, counts = source.combinations((*results.groups.by, *names), remedy=_CUT_IT)
    assert isinstance(table, MemorySource)
    for name in names:
        label_field(table.column(name), "column")
    order, bounds, _ = table.partition(names)
    sizes = np.diff(bounds) if counts is None else np.add.reduceat(counts[order], bounds[:-1])
    if sizes.max() < FEWEST_ROWS and not results.plan.roles.frequencies:
        raise DMLError(f"{listed(names)} has {len(sizes):,} levels, and none has {FEWEST_ROWS} rows. {_CUT_IT}")
    codes, examples = np.empty(table.height, np.int64), order[bounds[:-1]]
    codes[order] = np.repeat(np.arange(len(sizes)), np.diff(bounds))
    if counts is None:
        return table, examples, codes, lambda rows: codes[rows.positions]
    index = GroupIndex.of(names, [table.take(name, examples) for name in names])
    return table, examples, codes, lambda rows: index.places(rows.values(names))


def level_effects(
    plan: Plan, row: Estimate, repeats: Sequence[Scored], levels: Sequence[Ints], joint: float | None
) -> list[Estimate]:
    """A finding for each level of a fit in memory, with its `level` and `p_equal`.

    A row's level may differ by repeat; -1 is none.
    """
    evidence = row.evidence
    assert evidence is not None
    evidence = replace(evidence, repeats=[scored.repeat for scored in repeats])
    if len(repeats[0].terms.regressors) < len(evidence.repeats[0].solution.estimate):  # the others were partialled out
        own = [_of_one_coefficient(each, evidence.coefficient) for each in evidence.repeats]
        evidence = replace(evidence, repeats=own, coefficient=0)
    row = replace(row, evidence=evidence)
    division = Division(1 + max(0, *(int(codes.max()) for codes in levels)), cluster_ids(evidence))
    sample = Resident([Divided.of(resident_rows(row, evidence), repeats, division, levels)], SERIAL)
    return _compared(plan, evidence, solve_levels(plan, row, sample, division), joint)


def _of_one_coefficient(repeat: Repeat, j: int) -> Repeat:
    solution, own = repeat.solution, slice(j, j + 1)
    solution = solution._replace(dofs=solution.dofs[own], bias=None if solution.bias is None else solution.bias[own])
    return replace(repeat, solution=solution, offers=repeat.offers[own])


def _compared(plan: Plan, evidence: Evidence, findings: list[Estimate], joint: float | None) -> list[Estimate]:
    if not (solved := [each for each in findings if not math.isnan(each.std_error)]):
        return findings
    influences, dof = [each.details.get("influence") for each in solved], evidence.repeats[0].solution.dofs
    p_value, joint_level = _compare(solved, influences, dof[evidence.coefficient], joint, plan.seed)
    p_value = math.nan if plan.vcov == "wild" else p_value  # the bootstrap tests one coefficient at a time
    return [replace(each, details={**each.details, "p_equal": p_value}, joint_level=joint_level) for each in findings]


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
