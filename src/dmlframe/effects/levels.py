"""A fit's score, solved in each level of a column: one pass for the estimates, and one for their variances.

Indicators of levels make the score block-diagonal, so each level is solved on its own rows. That needs no
rows × levels matrix, and gives each level the degrees of freedom that its own rows or clusters allow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Batch, bare_batch
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Keyed, Sample, merge
from dmlframe.core.summing import ByLevel, Division, Runs, split
from dmlframe.effects.fitted_rows import Rows
from dmlframe.effects.scored import Scored, others_among, sandwich_among
from dmlframe.effects.support import Counted, Support
from dmlframe.equations import scales
from dmlframe.inference import weak, wild
from dmlframe.inference.sandwich import Influence, Meat, Sandwich
from dmlframe.inference.scores import Noise, Root, Score, Solution, Sums, Terms, fold_estimates, root_of
from dmlframe.kernels.hashing import scramble
from dmlframe.planning.plan import Plan
from dmlframe.results.tidy import BUCKETS, row_units
from dmlframe.results.values import Estimate, Evidence, Repeat

_FEWEST_BUCKETS = 256  # for a level's rows on a stream
_NO_LINE = scales.Linearised(0.0, *np.zeros((3, 2)))


class Part(NamedTuple):
    """A batch's score in one repeat, with its rows in the order of their levels."""

    scored: Scored
    runs: Runs

    def pieces(self, codes: Mapping[int, Any] | None = None) -> Iterator[tuple[int, slice, Batch]]:
        """Each level here, or each among `codes`, with its rows."""
        batch = self.scored.batch
        for code, span in self.runs.spans():
            if codes is None or code in codes:
                counts = None if batch.counts is None else batch.counts[span]
                own = bare_batch(
                    batch.weights[span], batch.ids[span], batch.clusters[:, span], batch.positions[span], counts
                )
                yield code, span, own

    def alone(self, span: slice) -> Scored:
        return self.scored.take(np.arange(span.start, span.stop))


class Divided(NamedTuple):
    """A batch, cut into levels."""

    rows: Rows
    parts: list[Part]  # for each repeat

    @staticmethod
    def of(rows: Rows, repeats: Sequence[Scored], division: Division, levels: Sequence[Ints]) -> Divided:
        """`levels` has each row's level in each repeat, or one array for them all."""
        cuts = [(runs, repeats[0].batch.take(runs.order)) for runs in map(division.runs, levels)]
        pairs = zip(repeats, cuts * (len(repeats) // len(cuts)), strict=True)
        return Divided(rows, [Part(scored.take(runs.order, batch), runs) for scored, (runs, batch) in pairs])


@dataclass
class _Roots:
    """One repeat's estimate in each level that has one."""

    roots: dict[int, Root] = field(default_factory=dict)
    estimates: dict[int, float] = field(default_factory=dict)
    causes: dict[int, str] = field(default_factory=dict)  # that there is no estimate, or else no interval


class _Asked(NamedTuple):
    """What the pass for the variances needs of one repeat."""

    roots: dict[int, Root]
    sandwiches: dict[int, Sandwich]
    kinds: tuple[Sandwich, ...]  # the fit's, and the same without clusters if some level needs that


def solve_levels(
    plan: Plan, row: Estimate, sample: Sample[Divided], division: Division, by_row: bool = False
) -> list[Estimate]:
    """A finding for each `level` that has rows. One that has an interval and clusters holds each one's `influence`.

    With `by_row`, one without clusters holds the influence of its `rows`.
    """
    evidence = row.evidence
    assert evidence is not None
    supports, sample, found = _estimates(row, evidence, sample, division)
    findings = {code: _estimated(row, code, supports, found) for code in np.flatnonzero(supports[0].sizes).tolist()}
    codes = [code for code, finding in findings.items() if not finding.notes]
    if not codes:
        return list(findings.values())
    clustered = {code: supports[0].is_clustered(code) for code in codes}
    asked = [_asked(*each, clustered) for each in zip(evidence.repeats, found, supports, strict=True)]
    j, group, buckets = evidence.coefficient, row.group, None
    if sample.resident is None:
        buckets = max(BUCKETS // division.count, _FEWEST_BUCKETS)
    cells = (buckets or 2**63 // division.count) if by_row and not all(clustered.values()) else 0

    def summarise(divided: Divided) -> tuple[Any, ...]:
        meats, pulls = zip(*map(partial(_variance_sums, j), divided.parts, asked), strict=True)
        of_rows = _by_row(divided.parts[0], sum(pulls), group, buckets, cells) if cells else None
        return meats, merge(list(map(_by_cluster, divided.parts, pulls))), of_rows

    meats, of_clusters, of_rows = sample.reduce(summarise)
    solvers = [_Solver(*each, division) for each in zip(evidence.repeats, asked, meats, strict=True)]
    ways = [division.apart(keyed, way) for way, keyed in enumerate(of_clusters)]
    units = split(of_rows, division.count, cells) if cells else None
    for code in codes:
        in_arm = supports[0].fewest_clusters(code, clustered[code]) if plan.vcov == "wild" else 0
        estimates = [each.estimates[code] for each in found]
        finding = _with_interval(findings[code], code, estimates, solvers, j, plan.level, in_arm)
        own = {}
        if clustered[code]:
            parts = [Keyed(scramble(each[code].ids, way), each[code].sums) for way, each in enumerate(ways)]
            own = {"influence": merge(parts)}
        elif units:
            start = np.uint64(group * division.count * buckets if buckets else 0)  # no two groups share a bucket
            own = {"rows": Keyed(units[code].ids + start, units[code].sums)}
        findings[code] = replace(finding, details={**finding.details, **own}) if own else finding
    return list(findings.values())


def _estimates(
    row: Estimate, evidence: Evidence, sample: Sample[Divided], division: Division
) -> tuple[list[Support], Sample[Divided], list[_Roots]]:
    """Each repeat's support and roots. A score on another scale costs a pass more, to become a line in each level."""
    census, by_fold, repeats = evidence.census, row.request.method == "dml1", evidence.repeats
    scale, found = evidence.offers.get("scale"), [_Roots() for _ in repeats]

    def score_sums(divided: Divided) -> tuple[Any, ...]:
        return tuple(_score_sums(part, by_fold) for part in divided.parts)

    def summarise(divided: Divided) -> tuple[Any, ...]:
        cuts = {part.runs: part.scored.batch for part in divided.parts}
        counted = tuple(Counted.of(census, divided.rows, runs, batch) for runs, batch in cuts.items())
        return counted, score_sums(divided) if scale is None else tuple(map(_scale_sums, divided.parts))

    counted, sums = sample.reduce(summarise)
    supports = [Support(row, evidence, division, each) for each in counted] * (len(repeats) // len(counted))
    if scale is not None:
        lines = list(map(_lines, (repeat.offers[0]["scale"] for repeat in repeats), sums, found))
        sample = sample.map(lambda divided: divided._replace(parts=list(map(_linearised, divided.parts, lines))))
        sums = sample.reduce(score_sums)
    for repeat, support, (of_score, of_folds), own in zip(repeats, supports, sums, found, strict=True):
        score = repeat.solution.root.score
        for code, size in enumerate(support.sizes.tolist()):
            if (scale is not None and code not in own.estimates and size) or not supports[0].sizes[code]:
                continue
            own.estimates.pop(code, None)
            try:
                if by_fold:
                    estimate = _mean_of_folds(of_folds.get(code), evidence.coefficient)
                level_sums = Sums(*(None if each is None else each[..., code] for each in of_score))  # type: ignore[arg-type]
                own.roots[code] = root = root_of(Score(score.terms, others_among(repeat, size)), level_sums)
                own.estimates[code] = estimate if by_fold else float(root.estimate[evidence.coefficient])
            except DMLError as error:
                own.causes[code] = str(error)
    return supports, sample, found


def _score_sums(part: Part, by_fold: bool) -> tuple[Sums, ByLevel[Floats]]:
    levels = ((code, part.alone(span)) for code, span in (part.runs.spans() if by_fold else ()))
    of_folds = ByLevel({code: own.score.fold_sums(own.batch, own.folds) for code, own in levels})
    return part.scored.score.sums(part.scored.batch, part.runs), of_folds


def _mean_of_folds(sums: Floats | None, j: int) -> float:
    if sums is None or math.isnan(estimate := fold_estimates(sums)[:, j].mean()):
        raise DMLError("method='dml1' solves each fold alone, and one has no rows of this level. Use 'dml2'.")
    return float(estimate)


def _levels_in(part: Part, span: slice) -> scales.Levels:
    assert part.scored.levels is not None
    return scales.Levels(*(each[..., span] for each in part.scored.levels))


def _scale_sums(part: Part) -> ByLevel[scales.Sums]:
    return ByLevel({code: scales.Sums.of(_levels_in(part, span), batch) for code, span, batch in part.pieces()})


def _lines(scale: scales.Scale, sums: Mapping[int, scales.Sums], found: _Roots) -> dict[int, scales.Linearised]:
    lines = {}
    for code, own in sums.items():
        if not (cause := scale.why_not(own)):
            lines[code] = scale.linearised(own)
            found.estimates[code], cause = lines[code].value, scale.why_no_interval(own)
        if cause:
            found.causes[code] = cause
    return lines


def _linearised(part: Part, lines: Mapping[int, scales.Linearised]) -> Part:
    pairs = [(lines.get(code, _NO_LINE), _levels_in(part, span)) for code, span in part.runs.spans()]
    terms = Terms(*map(np.hstack, zip(*(line.terms(levels) for line, levels in pairs), strict=True)))
    noise = Noise(*map(np.hstack, zip(*(line.noise(levels) for line, levels in pairs), strict=True)))
    return part._replace(scored=replace(part.scored, terms=terms, noise=noise, levels=None))


def _estimated(row: Estimate, code: int, supports: Sequence[Support], found: Sequence[_Roots]) -> Estimate:
    """A level's finding without an interval, and with a note if it can have none."""
    first, distinct = supports[0], list(dict.fromkeys(supports))
    finding = partial(row.finding, {"level": code}, first.count(code))
    causes = [each.unidentified(code) for each in distinct]
    causes += [each.causes.get(code) for each in found if code not in each.estimates]
    if cause := next(filter(None, causes), None):
        return finding(cause)
    causes = [each.shortfall(code, first.is_clustered(code)) for each in distinct]
    causes += [each.causes.get(code) for each in found]
    return finding(next(filter(None, causes), None), median(each.estimates[code] for each in found))


def _asked(repeat: Repeat, found: _Roots, support: Support, clustered: Mapping[int, bool]) -> _Asked:
    whole, sizes = repeat.sandwich, support.sizes.tolist()
    sandwiches = {
        code: sandwich_among(whole, sizes[code], support.clusters(code) if own else ())
        for code, own in clustered.items()
    }
    kinds = (whole, replace(whole, clusters=())) if whole.clusters and not all(clustered.values()) else (whole,)
    return _Asked({code: found.roots[code] for code in clustered}, sandwiches, kinds)


def _variance_sums(j: int, part: Part, asked: _Asked) -> tuple[tuple[Any, ...], Floats]:
    """The meats of the estimates and of any reduced form, and any bootstrap's sums; and each row's pull."""
    scored, runs = part
    batch, count = scored.batch, len(scored.terms.regressors)
    roots = [
        (span, piece, asked.roots[code]._replace(score=scored.score_in(span)))
        for code, span, piece in part.pieces(asked.roots)
    ]
    each = [(span, piece, root.influence(piece)) for span, piece, root in roots]
    influences = [_joined(each, count, 1, batch.size)]
    if scored.noise is not None:
        noises = [(span, piece, own.noise or own) for span, piece, own in each]
        influences[0] = influences[0]._replace(noise=_joined(noises, count, 1, batch.size))
    if scored.repeat.instrument is not None:
        reduced = [(span, piece, weak.reduced_form(root, piece)) for span, piece, root in roots]
        influences.append(_joined(reduced, 2 * count, 2 * count, batch.size))
    meats = tuple(tuple(kind.meat(batch, influence, runs) for influence in influences) for kind in asked.kinds)
    draws = ByLevel[wild.Summary | None]()
    for code, span, _ in part.pieces(asked.roots) if asked.kinds[0].wild is not None else ():
        own = part.alone(span)
        draws[code] = wild.summarise(asked.roots[code]._replace(score=own.score), asked.sandwiches[code], own.batch)
    return (meats, draws), batch.weights * influences[0].loadings[j : j + 1] * influences[0].residual


def _joined(parts: Sequence[tuple[slice, Batch, Influence]], estimates: int, residuals: int, rows: int) -> Influence:
    """The levels' influences side by side. The rows of a level that gets no interval have none."""

    def filled(width: int, values: Callable[[Batch, Influence], Floats]) -> Floats:
        out = np.zeros((width, rows))
        for span, batch, influence in parts:
            out[:, span] = values(batch, influence)
        return out

    return Influence(
        filled(estimates, lambda _, own: own.loadings),
        filled(residuals, lambda _, own: own.residual),
        lambda _: filled(1, lambda batch, own: own.leverage(batch))[0],
    )


def _by_cluster(part: Part, pulls: Floats) -> tuple[Keyed, ...]:
    batch = part.scored.repeat.sandwich.independent(part.scored.batch)
    return tuple(part.runs.by_cluster(batch, way, pulls) for way in range(len(batch.clusters)))


def _by_row(part: Part, pulls: Any, group: int, buckets: int | None, cells: int) -> Keyed:
    units, values = row_units(part.scored.batch, pulls, group, buckets)
    ids = part.runs.codes.view(np.uint64) * np.uint64(cells) + units % np.uint64(cells)
    return Keyed.of(*np.unique(ids, return_inverse=True), values)


class _Solver:
    """One repeat's solution in each level, from the sums of `_variance_sums`."""

    def __init__(self, repeat: Repeat, asked: _Asked, sums: tuple[Any, ...], division: Division) -> None:
        self._repeat, self._asked, (meats, self._draws) = repeat, asked, sums
        self._meats = [[_apart(meat, division) for meat in kind] for kind in meats]

    def sandwich(self, code: int) -> Sandwich:
        return self._asked.sandwiches[code]

    def solve(self, code: int) -> tuple[Solution, list[weak.AndersonRubin], list[wild.WildTest]]:
        """It has the whole fit's allowance for what the learners missed, and any tests of each coefficient."""
        root, sandwich, bias = self._asked.roots[code], self.sandwich(code), self._repeat.solution.bias
        meat, *reduced = (each(code) for each in self._meats[0 if sandwich.clusters else -1])
        solution = Solution(root, *sandwich.solved(meat, root.parameters))
        variances, tests = solution.covariance.diagonal(), []
        if bias is not None:
            solution = solution._replace(covariance=solution.covariance + np.outer(bias, bias))
        if (instrument := self._repeat.instrument) is not None:
            covariance = sandwich.covariance(reduced[0], root.parameters)
            tests = weak.AndersonRubin.each(root, covariance, solution.dofs, instrument)
        return solution, tests, wild.tests_of(self._draws.get(code), solution, sandwich, variances)


def _apart(meat: Meat, division: Division) -> Callable[[int], Meat]:
    """A function that gives one level's meat."""
    scores, loadings, residual = meat
    ways = [division.apart(keyed, way) for way, keyed in enumerate(scores)] if isinstance(scores, tuple) else []

    def own(code: int) -> Meat:
        sums = tuple(each[code] for each in ways) if isinstance(scores, tuple) else scores[..., code]
        return Meat(sums, *(None if each is None else each[..., code] for each in (loadings, residual)))

    return own


def _with_interval(
    finding: Estimate, code: int, estimates: list[float], solvers: Sequence[_Solver], j: int, level: float, in_arm: int
) -> Estimate:
    try:
        solutions, all_tests, all_draws = zip(*(solver.solve(code) for solver in solvers), strict=True)
    except DMLError as error:
        return replace(finding, notes=(str(error),))
    tests, draws = ([each[j] for each in own if each] for own in (all_tests, all_draws))
    finding = finding.with_interval(estimates, solutions, j, tests)
    finding = replace(finding, notes=(weak.note(tests, level),)) if finding.weak else finding
    return finding.bootstrapped(solvers[0].sandwich(code), estimates, draws, in_arm)
