"""Empirical Bayes estimates of the effects in the levels of one fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.samples import Keyed, merge
from dmlframe.inference import empirical_bayes
from dmlframe.inference.summary import t_columns
from dmlframe.results.values import Estimate, Evidence

COLUMNS = ("shrunk", "shrunk_low", "shrunk_high")


def shrunk(findings: Sequence[Estimate], evidence: Evidence, level: float) -> list[Estimate]:
    """The findings with `COLUMNS` among their details. One whose standard error is absent or misleads gets none."""
    found = list(findings)
    places = [place for place, each in enumerate(found) if each.std_error > 0 and not each.weak]
    if not (usable := [found[place] for place in places]):
        return found
    estimates, errors, dofs, skews = np.array([(e.estimate, e.std_error, e.dof, e.skew) for e in usable]).T
    own = t_columns(estimates, errors, dofs, level, skews)
    variances = variances_if_equal(usable)
    biases = [each.solution.bias for each in evidence.repeats]
    bias = median(0.0 if each is None else abs(float(each[evidence.coefficient])) for each in biases)
    columns = empirical_bayes.shrink(
        empirical_bayes.Shrunk(estimates, own["conf_low"], own["conf_high"]),
        variances,
        _covariance_with(usable, variances, min(bias**2, variances.min())),
        level,
    )
    for place, values in zip(places, usable[0].request.estimand.reported(np.array(columns)).T.tolist(), strict=True):
        found[place] = replace(
            found[place], details={**found[place].details, **dict(zip(COLUMNS, values, strict=True))}
        )
    return found


def variances_if_equal(findings: Sequence[Estimate]) -> Floats:
    """Each level's variance. One with few events gets that which the common effect would give it, if that is more."""
    estimates, errors, skews = (
        np.array([(each.estimate, each.std_error, each.skew) for each in findings]).reshape(-1, 3).T
    )
    if not skews.any():
        return errors**2
    common = np.average(estimates, weights=[each.n_obs or 0 for each in findings])
    return errors**2 + np.maximum(skews * (common - estimates), 0)


def _covariance_with(findings: Sequence[Estimate], variances: Floats, shared: float) -> Callable[[Floats], Floats]:
    """The levels' covariance matrix times a vector. They share clusters, and the variance for what learners missed."""
    alone = np.arange(len(findings), dtype=np.uint64)[:, None]  # a level without clusters shares no unit with another
    pairs = zip(findings, alone, strict=True)
    influences = [each.details.get("influence") or Keyed(own, np.ones((1, 1))) for each, own in pairs]
    scales = np.sqrt((variances - shared) / [max(np.square(each.sums).sum(), 1e-300) for each in influences])

    def product(weights: Floats) -> Floats:
        pairs = zip(influences, scales * weights, strict=True)
        total = merge([Keyed(each.ids, factor * each.sums) for each, factor in pairs])
        crossed = [each.sums[0] @ total.sums[0, total.ids.searchsorted(each.ids)] for each in influences]
        return scales * crossed + shared * weights.sum()

    return product
