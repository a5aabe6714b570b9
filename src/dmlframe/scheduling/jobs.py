"""Running a job on each group, so that one group's failure loses nothing else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.core.workers import SERIAL, Workers
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.limits import null_counts
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Name
from dmlframe.planning.plan import Plan
from dmlframe.planning.requests import Request
from dmlframe.scheduling.progress import Progress
from dmlframe.sources.base import Groups
from dmlframe.sources.memory import MemoryGroups

T = TypeVar("T")
Tick = Callable[[float], None]


@dataclass(frozen=True)
class Job(Generic[T]):
    """What to do with each group. `work` is called for each schema, with the plan of the requests that it serves."""

    plan: Plan
    schemas: Sequence[Schema]
    work: Callable[[int, FirstPass, Plan, Tick], list[T]]
    # Given the requests, group, schema, rows and cause. A job that has it also lets each outcome keep its own rows.
    failure: Callable[[Sequence[Request], int, Schema, int, str], list[T]] | None = None
    keeps: Literal["rows", "models"] | None = None  # what the results hold on to
    # Gives the one result of each of those groups that it can do together. The others are left to `work`.
    in_bulk: Callable[[MemoryGroups, Sequence[int], Job[T], Progress], dict[int, T]] | None = None


@dataclass
class Report(Generic[T]):
    """What came of one group."""

    results: list[T] = field(default_factory=list)
    nulls: Counter[object] = field(default_factory=Counter)
    dropped: int = 0
    causes: list[str] = field(default_factory=list)


def run_group(groups: Groups, group: int, job: Job[T], workers: Workers, tick: Tick) -> Report[T]:
    """Run the job on each schema of one group. Outcomes that fail, or miss other rows, are tried apart."""
    report: Report[T] = Report()
    schemas = job.schemas

    def attempt(schema: Schema, share: float, top: bool) -> list[tuple[Name, ...]]:
        """Run the job on one schema, and return the sets of outcomes that must be tried apart."""
        first = FirstPass.of(groups.sample(group, schema, workers), schema)
        seen, outcomes, plan = first.profile, schema.roles.y, job.plan.serving(schema)
        if top:
            report.nulls |= Counter(null_counts(schema, seen))
            report.dropped = max(report.dropped, seen.dropped)
        if groups.has_null[group] and seen.rows == 0 and not seen.ragged.any() and schema.missing != "raise":
            return []  # empty rows, which are no group
        ragged = [name for name, count in zip(outcomes, seen.ragged, strict=True) if count]
        parts: list[tuple[Name, ...]] = [(name,) for name in outcomes]
        if ragged and job.failure and schema.missing != "raise":
            parts = [tuple(name for name in outcomes if name not in ragged), *((name,) for name in ragged)]
        else:
            try:
                report.results += job.work(group, first, plan, lambda amount: tick(amount * share))
                return []
            except DMLError as error:
                # One pair of arms, or one choice of method, must not sink the others.
                isolated = len(schemas) > 1 and (schema.pair is not None or isinstance(error, InapplicableError))
                if not (groups.by or isolated) or (seen.dropped and schema.missing == "raise"):
                    raise
                if len(outcomes) == 1 or not job.failure:
                    if job.failure:
                        report.results += job.failure(plan.requests, group, schema, seen.rows, str(error))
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


def run_resident(groups: MemoryGroups, chosen: Sequence[int], job: Job[T], progress: Progress) -> dict[int, Report[T]]:
    """Run a job on groups in memory. A large group has every thread to itself; the small ones then take one each."""
    workers, sizes = Workers(job.plan.threads), groups.sizes
    done = job.in_bulk(groups, chosen, job, progress) if job.in_bulk else {}
    chosen = [group for group in chosen if group not in done]
    total = sum(sizes[group] for group in chosen)
    large = [group for group in chosen if sizes[group] * 4 * workers.count > total]
    small = sorted(set(chosen) - set(large), key=lambda group: -sizes[group])

    def run(group: int, threads: Workers) -> Report[T]:
        return run_group(groups, group, job, threads, progress.of_share(sizes[group]))

    reports = {group: Report([result]) for group, result in done.items()}
    reports.update({group: run(group, workers) for group in large})
    reports.update(zip(small, workers.map(lambda group: run(group, SERIAL), small), strict=True))
    return reports
