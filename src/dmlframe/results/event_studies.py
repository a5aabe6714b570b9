"""What a finished difference in differences can say without a new fit: other averages, and a test of pre-trends."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from dmlframe.core.errors import DMLError
from dmlframe.estimands import DiD
from dmlframe.inference import multiple
from dmlframe.planning.requests import Request
from dmlframe.results.tidy import influence_of, numbers_of
from dmlframe.results.values import Estimate, Results


def with_per(results: Results, per: Any) -> Results:
    """The results that the same call would have given with another `per`."""
    changed: dict[Request, Request] = {}
    for request in results.plan.requests:
        if isinstance(request.estimand, DiD):
            changed[request] = request._replace(estimand=replace(request.estimand, per=per))
    if not changed:
        raise DMLError("per= averages the effects of a DiD estimand, and this fit has none. See group_effects.")
    # Estimands that differed only in `per` are now one.
    first = {new: old for old, new in reversed(changed.items())}
    rows = (
        replace(row, request=changed.get(row.request, row.request))
        for row in results.every
        if row.request not in changed or row.request in first.values()
    )
    requests = tuple(dict.fromkeys(changed.get(request, request) for request in results.plan.requests))
    shown = tuple(row for row in rows if row.request.estimand.shows(row.labels))
    return replace(results, plan=replace(results.plan, requests=requests), rows=shown)


def pre_trends(results: Results) -> dict[tuple[Any, ...], float]:
    """For each `fit_of` a DiD, the p-value of no effect at any event time before the reference period.

    The statistic is the largest t, as in the joint band. Wald's would reject far too often with few treated units.
    """
    leads = defaultdict(list)
    for row in results.every:
        estimand, tested = row.request.estimand, row.labels.get("per") == ("event_time",) and row.std_error > 0
        if tested and isinstance(estimand, DiD) and row.labels["event_time"] < -estimand.anticipation:
            leads[fit_of(row)].append(row)
    found = {}
    for key, rows in leads.items():
        draws = multiple.draws_from_influence([influence_of(row) for row in rows], results.plan.seed)
        found[key] = float(multiple.romano_wolf(numbers_of(rows, 0.95)["p_value"], draws).min())
    return found


def fit_of(row: Estimate) -> tuple[Any, ...]:
    return row.group, row.request, row.outcome, row.term
