"""Running a job on each group, so that one group's failure loses nothing else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.core.samples import Sample
from dmlframe.core.workers import SERIAL, Workers
from dmlframe.design.limits import null_counts
from dmlframe.design.profile import Profile, profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Name
from dmlframe.engine.audit import audit, sketch
from dmlframe.engine.plan import Plan
from dmlframe.engine.prepare import Prepared, prepare
from dmlframe.engine.progress import Progress
from dmlframe.sources.base import Groups

T = TypeVar("T")
Tick = Callable[[float], None]


@dataclass(frozen=True)
class Job(Generic[T]):
    work: Callable[[int, Prepared, Tick], list[T]]
    failure: Callable[[int, Schema, int, str], list[T]]  # given the group, its schema, its rows and the cause
    by_outcome: bool  # whether each outcome keeps its own rows
    keeps: Literal["rows", "models"] | None = None  # what the results hold on to


@dataclass
class Report(Generic[T]):
    """What came of one group."""

    results: list[T] = field(default_factory=list)
    nulls: Counter[object] = field(default_factory=Counter)
    dropped: int = 0
    causes: list[str] = field(default_factory=list)


def run_group(
    groups: Groups, group: int, schemas: Sequence[Schema], plan: Plan, job: Job[T], workers: Workers, tick: Tick
) -> Report[T]:
    report: Report[T] = Report()

    def attempt(schema: Schema, share: float, top: bool) -> list[tuple[Name, ...]]:
        """Returns the sets of outcomes that must be tried apart."""
        raws, outcomes = groups.sample(group, schema, workers), schema.roles.y
        seen, prepared = _first_pass(raws, schema, plan.serving(schema))
        if top:
            report.nulls |= Counter(null_counts(schema, seen))
            report.dropped = max(report.dropped, seen.dropped)
        if groups.has_null[group] and seen.rows == 0 and not seen.ragged.any() and schema.missing != "raise":
            return []  # empty rows, which are no group
        ragged = [name for name, count in zip(outcomes, seen.ragged, strict=True) if count]
        parts: list[tuple[Name, ...]] = [(name,) for name in outcomes]
        if ragged and job.by_outcome and schema.missing != "raise":
            parts = [tuple(name for name in outcomes if name not in ragged), *((name,) for name in ragged)]
        else:
            try:
                forms = prepared()
                found = [job.work(group, each, lambda amount: tick(amount * share / len(forms))) for each in forms]
                report.results += [result for results in found for result in results]
                return []
            except DMLError as error:
                # One pair of arms, or one choice of method, must not sink the others.
                isolated = len(schemas) > 1 and (schema.pair is not None or isinstance(error, InapplicableError))
                if not (groups.by or isolated) or (seen.dropped and schema.missing == "raise"):
                    raise
                if len(outcomes) == 1 or not job.by_outcome:
                    report.results += job.failure(group, schema, seen.rows, str(error))
                    report.causes.append(str(error))
                    tick(share)
                    return []
        return [part for part in parts if part]

    waiting = [(schema, 1 / len(schemas), True) for schema in reversed(schemas)]
    while waiting:
        schema, share, top = waiting.pop()
        for part in reversed(attempt(schema, share, top)):
            waiting.append((schema.for_outcomes(part), share * len(part) / len(schema.roles.y), False))
    return report


def _first_pass(raws: Sample[Raw], schema: Schema, plan: Plan) -> tuple[Profile, Callable[[], list[Prepared]]]:
    """The profile, and the way on from it."""
    if raws.resident is not None or not schema.roles.key:
        seen = profile(raws, schema)
        return seen, partial(prepare, raws, schema, seen, plan)
    jobs: list[Callable[[], Any]] = [partial(profile, raws, schema), partial(sketch, raws, schema)]
    seen, sketches = raws.sharing_passes(*jobs)
    return seen, lambda: [audit(each, raws, seen, sketches) for each in prepare(raws, schema, seen, plan)]


def run_resident(
    groups: Groups, chosen: Sequence[int], schemas: Sequence[Schema], plan: Plan, job: Job[T], progress: Progress
) -> dict[int, Report[T]]:
    """A large group has every thread to itself; the small ones then take one each."""
    workers, sizes = Workers(plan.threads), groups.sizes
    total = sum(sizes[group] for group in chosen)
    large = [group for group in chosen if sizes[group] * 4 * workers.count > total]
    small = sorted(set(chosen) - set(large), key=lambda group: -sizes[group])

    def run(group: int, threads: Workers) -> Report[T]:
        return run_group(groups, group, schemas, plan, job, threads, progress.of_share(sizes[group]))

    reports = {group: run(group, workers) for group in large}
    reports.update(zip(small, workers.map(lambda group: run(group, SERIAL), small), strict=True))
    return reports
