"""The table of a sensitivity analysis: its scenarios, benchmarks and notes. `bias_bounds.py` has the formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import DMLError, check_number, one_of, unknown, warn
from dmlframe.design.computed import inputs_of
from dmlframe.design.formulas import Formula
from dmlframe.design.roles import Name, among, as_list
from dmlframe.design.selection import Chooser, is_selector
from dmlframe.effects.bias_bounds import MOST_SHARE, benchmark_gains, bias_bound, strength, variances_of
from dmlframe.effects.questions import answer_each, applicable, check_not_wild
from dmlframe.planning.requests import Request
from dmlframe.results.tidy import counts, floats, frame, text
from dmlframe.results.values import Estimate, Evidence, Results

Refit = Callable[[Results, Sequence[Name]], list[Estimate]]  # the same rows, fitted without some controls
_POOR_NOTE = (
    "The propensities do worse than a constant, so the sensitivity bounds and robustness values are rough. "
    "Try another learner for the treatment, or a larger clip=."
)
_CAPPED_NOTE = "This benchmark is off the scale, so the bounds do not measure it: {} capped at 1."
_NUMBERS = (
    *("cf_y", "cf_d", "rho", "shift", "robustness_value_conf", "robustness_value"),
    *("estimate", "bound_low", "bound_high", "conf_low", "conf_high"),
)


def sensitivity(
    results: Results,
    refit: Refit,
    cf_y: Any,
    cf_d: Any,
    rho: float,
    benchmark: Any,
    level: float,
    gain: str,
    times: Any,
) -> Any:
    """The table of `Analysis.sensitivity`."""
    one_of("gain", gain, ("predictions", "losses"))
    check_number("rho", rho, -1, 1)
    scenarios = list(product(_shares("cf_y", cf_y), _shares("cf_d", cf_d)))
    benchmarks = _benchmarks(benchmark, results)
    multiples = _multiples(times, bool(benchmarks))
    labels = [None] * len(scenarios) + [label for label in benchmarks for _ in multiples]
    factors = np.array([math.nan] * len(scenarios) + multiples * len(benchmarks))

    def work(row: Estimate, evidence: Evidence) -> tuple[Floats, list[str | None]]:
        variances = [variances_of(row, evidence, each) for each in evidence.repeats]
        bias = bias_bound(row, evidence, variances)
        gains = [benchmark_gains(evidence, variances, short[_identity(row)], gain) for short in shorts]
        # A gain is relative to the variance that the full fit leaves, so k times it is the share of a confounder that
        # explains k times as much.
        measured = [(k * on_y, k * on_d, shift) for on_y, on_d, shift in gains for k in multiples]
        wanted = np.array([(*scenario, math.nan) for scenario in scenarios] + measured).T
        (on_y, on_d), shift = wanted[:2].clip(0, MOST_SHARE), wanted[2]
        value, value_conf = bias.robustness(rho, level)
        bounds = bias.bounds(strength(on_y, on_d, rho), level)
        if math.isnan(row.std_error):  # what cannot support an interval cannot support these limits
            value_conf, bounds[2:] = math.nan, np.nan
        same = (np.full(len(labels), each) for each in (value_conf, value, row.estimate))
        poor = 2 * sum(each.poor for each in variances) >= len(variances)
        withheld = row.notes[0] if math.isnan(row.std_error) else None
        notes = [_note(withheld, poor, *each) for each in zip(*wanted[:2], factors, strict=True)]
        return np.array([on_y, on_d, np.full(len(labels), rho), shift, *same, *bounds]), notes

    rows = answerable(results, bool(benchmarks))
    shorts = [{_identity(row): row for row in refit(results, names)} for names in benchmarks.values()]
    answers = answer_each(results, rows, work)
    blank = np.full((len(_NUMBERS), len(labels)), np.nan)
    blank[:2, : len(scenarios)], blank[2] = np.transpose(scenarios), rho
    filled = [(blank, [answer] * len(labels)) if isinstance(answer, str) else answer for answer in answers]
    numbers, notes = np.hstack([values for values, _ in filled]), [note for _, each in filled for note in each]
    if any(_POOR_NOTE in note for note in filter(None, notes)):
        warn(_POOR_NOTE)
    repeated = [row for row in rows for _ in labels]
    columns = [counts("n_obs", (row.n_obs for row in repeated)), text("note", notes)]
    columns += [text("benchmark", labels * len(rows)), floats("times", np.tile(factors, len(rows)))]
    return frame(results, repeated, [*columns, *map(floats, _NUMBERS, numbers)])


def answerable(results: Results, benchmarked: bool) -> list[Estimate]:
    """The rows that have bounds."""

    def objection(request: Request) -> str | None:
        if results.plan.roles.z:
            return "sensitivity bounds the bias from a confounder of d and y, and does not cover a fit with z=."
        if benchmarked and request.method == "unadjusted":
            return "method='unadjusted' uses no controls, so it has none to benchmark against."
        return None

    check_not_wild(results, "sensitivity")
    return applicable(results, "sensitivity", objection)


def _note(withheld: str | None, poor: bool, cf_y: float, cf_d: float, times: float) -> str | None:
    capped = " and ".join(name for name, share in (("cf_y", cf_y), ("cf_d", cf_d)) if share >= MOST_SHARE)
    notes = [withheld, _POOR_NOTE if poor else None, capped and _CAPPED_NOTE.format(capped)]
    if capped and times > 0:
        notes.append(f"No confounder can be more than {times / max(cf_y, cf_d):.3g} times as strong as it.")
    return " ".join(filter(None, notes)) or None


def _multiples(given: Any, benchmarked: bool) -> list[float]:
    if not (values := as_list(given)):
        raise DMLError("times= is empty. Pass a multiple of the benchmark, such as 2, or a list of them.")
    for value in values:
        check_number("times", value, 0)
    if not benchmarked and values != [1]:
        raise DMLError("times= multiplies a benchmark, and there is none. Name a control in benchmark=.")
    return list(dict.fromkeys(map(float, values)))


def _shares(name: str, given: Any) -> list[float]:
    values = as_list(given)
    if not values:
        raise DMLError(f"{name}= is empty. Pass a share of variance, such as 0.03, or a list of them.")
    for value in values:
        check_number(name, value, 0, 1)
        if value == 1:
            raise DMLError(f"{name}= is a share of variance, and must be below 1.")
    return values


def _benchmarks(given: Any, results: Results) -> dict[str, list[Name]]:
    """The controls that each benchmark leaves out, by its label. An item may be a list whose members stand together."""
    controls, chooser = results.plan.roles.x, Chooser(results.source, results.plan.roles.x)

    def named(item: Any) -> list[Name]:
        if is_selector(item):
            raise DMLError("benchmark= takes the names of controls, not selectors.")
        if isinstance(item, (pl.Expr, Formula)):
            return chooser.expanded(item, "x")
        return [item if item in inputs_of(controls) else among(item, controls)]

    found = {}
    for label, items in given.items() if isinstance(given, Mapping) else ((None, each) for each in as_list(given)):
        if not (names := [name for item in chooser.items(items, "benchmark") for name in named(item)]):
            raise DMLError("benchmark= holds an empty list of controls.")
        for name in names:
            if name not in (*controls, *inputs_of(controls)):
                raise unknown("control in benchmark=:", name, controls)
        # A column goes with every term that reads it, or its square would stand in for it.
        left_out = [each for each in controls if {each, *inputs_of([each])} & set(names)]
        found[" + ".join(map(str, names)) if label is None else str(label)] = left_out
    return found


def _identity(row: Estimate) -> tuple[Any, ...]:
    return row.group, row.request.labels, row.outcome, *row.labels.values()
