"""The wild cluster bootstrap with the null imposed, from sums for each cluster.

A draw multiplies each cluster's residuals under the null by one number, and solves the score again. Both its estimate
and its clusters' scores are linear in those numbers and in the value tested, so no draw needs the rows.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.samples import Keyed
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Partialled, Root, Solution, product

DRAWS = 9999
MOST_CLUSTERS = 1000
_FEWEST_FOR_SIGNS = 10  # clusters; fewer have too few patterns of signs for a 5% test
_MOST_REFITTED = 100  # clusters; what refitting the controls changes falls as one over their number
_FEWEST_EFFECTIVE, _FEWEST_IN_ARM = 2.5, 5  # clusters; with fewer, the bootstrap covered 80 to 90%
_WEBB = (-math.sqrt(1.5), -1.0, -math.sqrt(0.5), math.sqrt(0.5), 1.0, math.sqrt(1.5))
_TIE = 1e-9  # equal multipliers give back the sample's own statistic, up to rounding


class Summary(NamedTuple):
    """Sums for each cluster. Under the null, residuals are the fitted ones plus a multiple of the regressors."""

    own: Keyed  # each coefficient's loadings, times the residual and each regressor
    jacobian: Keyed  # each coefficient's share of its own
    controls: Keyed | None  # each whitened control, times the residual, each regressor and each loading
    absorbed: Floats | None  # (coefficients, clusters, 1 + coefficients, clusters): `_through_effects`


def _count(sandwich: Sandwich) -> int:
    """Without a cluster column each row is a cluster, as the rows of a difference in differences' equations are."""
    return min(sandwich.clusters, default=sandwich.rows)


def summarise(root: Root, sandwich: Sandwich, batch: Batch) -> Summary | None:
    """One batch's sums, if the sandwich asks for the bootstrap."""
    if sandwich.wild is None or _count(sandwich) > MOST_CLUSTERS:
        return None
    batch = batch if sandwich.clusters else replace(batch, clusters=batch.ids[None], memo=dict(batch.memo))
    influence, partialled = root.influence(batch), root.score.partialled
    loadings, regressors = influence.loadings, root.score.terms(batch).regressors
    if (noise := influence.noise) is None:
        slopes = loadings[:, None] * regressors
    else:
        # Each arm's model was fitted to that arm, so what a wrong null leaves over lies where the arms' weights do.
        assert root.sums.noise is not None
        representer = product(root.sums.jacobian, noise.loadings)
        slopes = noise.loadings[:, None] * np.linalg.solve(root.sums.noise @ root.bread.T, representer)
    values = np.concatenate([(loadings * influence.residual)[:, None], slopes], axis=1)
    own = batch.by_cluster(0, values.reshape(-1, batch.size) * batch.weights)
    jacobian = batch.by_cluster(0, loadings * regressors * batch.weights)
    if partialled is None or _count(sandwich) > _MOST_REFITTED:
        return Summary(own, jacobian, None, None)
    parts, columns = np.concatenate([influence.residual, regressors]), partialled.columns(batch)
    sums = [batch.by_cluster(0, columns * row).sums for row in np.concatenate([parts, loadings]) * batch.weights]
    controls = Keyed(own.ids, np.concatenate([partialled.whiten.T @ each for each in sums]))
    return Summary(own, jacobian, controls, _through_effects(partialled, batch, loadings, parts))


def _through_effects(partialled: Partialled, batch: Batch, loadings: Floats, parts: Floats) -> Floats | None:
    """How much of each cluster's `parts` reaches each cluster's score through the absorbed effects."""
    if (sweep := partialled.sweep) is None:
        return None
    ids, place = batch.cluster_places(0)

    def reached(values: Floats) -> Floats:
        fitted = values - np.average(values, weights=batch.weights) - sweep(values)  # the controls hold the constant
        return batch.by_cluster(0, parts * (batch.weights * fitted)).sums

    return np.array([[reached(row * (place == cluster)) for cluster in range(len(ids))] for row in loadings])


@dataclass(frozen=True, eq=False)
class WildTest:
    """The test of one coefficient. A first axis of 2 is the value at the estimate, and its slope in estimate − θ."""

    estimate: float
    scores: Floats  # (2, clusters)
    taken: Floats  # (clusters, directions): how a cluster's score falls as the fit moves in each direction
    moved: Floats  # (2, directions, clusters): how a cluster's residuals move the fit
    widening: float  # of distances, for the allowances that the standard error holds beyond the sandwich
    holding: int  # clusters whose scores depend on θ: for an effect on the treated, those with any
    seed: int

    @property
    def scale(self) -> float:
        return self.widening * float(np.linalg.norm(self.scores[0]))

    def p_values(self) -> Callable[[float], float]:
        """The share of draws whose t statistic is as large as the sample's, as a function of the value tested."""
        multipliers = _multipliers(self.scores.shape[1], self.holding < _FEWEST_FOR_SIGNS, self.seed)
        sums = [self._sums(chunk) for chunk in np.array_split(multipliers, 1 + multipliers.size // 500_000)]
        shift, slope, constant, linear, square = np.concatenate(sums, axis=1)
        variance = self.scores[0] @ self.scores[0]
        own = (multipliers == multipliers[:, :1]).all(axis=1)  # the sample itself, so that no p-value is zero

        def p_value(value: float) -> float:
            gap = (self.estimate - value) / self.widening
            variances = constant + gap * (2 * linear + gap * square)
            return float(np.mean(own | ((shift + gap * slope) ** 2 * variance >= (1 - _TIE) * gap**2 * variances)))

        return p_value

    def _sums(self, multipliers: Floats) -> Floats:
        """For each draw, its estimate as a line in estimate − θ, and its variance as a quadratic."""
        first, second = (
            multipliers * scores - multipliers @ moved.T @ self.taken.T
            for scores, moved in zip(self.scores, self.moved, strict=True)
        )
        squares = (np.einsum("bg,bg->b", *pair) for pair in ((first, first), (first, second), (second, second)))
        return np.array([*(self.scores @ multipliers.T), *squares])


@functools.lru_cache(maxsize=2)
def _multipliers(clusters: int, six: bool, seed: int) -> np.ndarray:
    """(draws, clusters): Webb's six values or signs, in every pattern if those are few enough."""
    values = _WEBB if six else (-1, 1)
    kind, half = np.float64 if six else np.int8, len(values) // 2
    if half * len(values) ** (clusters - 1) <= DRAWS:  # a pattern and its negative have the same statistic
        return np.array(list(itertools.product(values[half:], *[values] * (clusters - 1))), kind)
    chosen = np.random.default_rng(seed).integers(len(values), size=(1 + DRAWS, clusters), dtype=np.int8)
    chosen[0] = 0  # the sample itself counts as a draw
    return np.array(values, kind)[chosen]


def tests_of(summary: Summary | None, solution: Solution, sandwich: Sandwich, variances: Floats) -> list[WildTest]:
    """A test for each coefficient. `variances` are the sandwich's own, before any allowance for bias."""
    if summary is None or sandwich.wild is None:
        return []
    count, clusters, bread = len(solution.estimate), len(summary.own.ids), solution.root.bread
    own, tests = summary.own.sums.reshape(count, 1 + count, clusters), []
    allowed = sandwich.inflation / (1 - sandwich.shrinkage if summary.absorbed is None else 1)
    widenings = np.sqrt(allowed * solution.covariance.diagonal() / np.maximum(variances, 1e-300)).clip(min=1)
    for j, (estimate, widening) in enumerate(zip(solution.estimate.tolist(), widenings.tolist(), strict=True)):
        # The other coefficients are fitted again under the null.
        null = np.array([np.eye(1 + count)[0], [0, *(bread[:, j] / (bread[j, j] or 1))]])
        taken, moved = [own[j, 1:].T], [np.einsum("sp,kpg->skg", null, own)]
        if summary.controls is not None:
            controls = summary.controls.sums.reshape(1 + 2 * count, -1, clusters)
            through = np.einsum("mh,pmg->hpg", controls[1 + count + j], controls[: 1 + count])
            through += 0 if summary.absorbed is None else summary.absorbed[j]
            taken.append(np.eye(clusters))
            moved.append(np.einsum("sp,hpg->shg", null, through))
        holding = int(np.count_nonzero(np.abs(summary.jacobian.sums[j]) > _TIE))
        arrays = null @ own[j], np.hstack(taken), np.hstack(moved)
        tests.append(WildTest(estimate, *arrays, widening, holding, sandwich.wild))
    return tests


def why_not(sandwich: Sandwich, dof: float, in_arm: int) -> str | None:
    """Why a row that asked for the bootstrap has a t interval. Its smallest arm lies in `in_arm` clusters."""
    if (count := _count(sandwich)) > MOST_CLUSTERS:
        return (
            f"The wild bootstrap adds nothing with over {MOST_CLUSTERS:,} clusters, so the interval is the default's."
        )
    if in_arm < min(_FEWEST_IN_ARM, count / 2):
        return (
            f"One arm lies in only {in_arm} of the {count} clusters, too few for the wild bootstrap, so the interval "
            "is Student's t."
        )
    if dof + 1 < _FEWEST_EFFECTIVE:
        return (
            f"The estimate rests on about {dof + 1:.1f} of the {count} clusters, too few for the wild bootstrap, "
            "so the interval is the default's."
        )
    return None


def interval(tests: Sequence[WildTest], level: float) -> tuple[float, float, float]:
    """The ends of the values that are not rejected, and the p-value of no effect, given each repeat's test."""
    centre, scale = (float(np.median([getattr(test, name) for test in tests])) for name in ("estimate", "scale"))
    functions = [test.p_values() for test in tests]

    def p_value(value: float) -> float:
        """A value is rejected when most repeats reject it on the same side."""
        pairs = zip(tests, functions, strict=True)
        found = [each(value) if (test.estimate > value) == (centre > value) else 1.0 for test, each in pairs]
        return sorted(found)[len(found) // 2]

    def end(side: int) -> float:
        return centre + side * _reach(lambda far: p_value(centre + side * far) >= 1 - level, scale, -side * centre)

    return end(-1), end(1), p_value(0.0)


def _reach(accepts: Callable[[float], bool], scale: float, to_zero: float) -> float:
    """How far from the estimate values are accepted.

    The p-value need not fall steadily, so the search starts from the verdict on zero, and cannot contradict it.
    """
    inside, outside = 0.0, math.inf
    if to_zero > 0:
        inside, outside = (to_zero, outside) if accepts(to_zero) else (inside, to_zero)
    if not scale:  # an outcome with no noise leaves the estimate alone
        return inside
    while outside - inside > 1e-8 * max(scale, inside):
        if math.isinf(outside) and inside > 1e6 * scale:
            return math.inf
        middle = min((inside + outside) / 2, 2 * inside + scale)
        inside, outside = (middle, outside) if accepts(middle) else (inside, middle)
    return inside
