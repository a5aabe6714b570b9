"""Whether a lazy frame is streamed, fitted a few groups at a time, or collected. The options alone decide."""

from __future__ import annotations

import logging

import polars as pl

from dmlframe.core.errors import DMLError, warn
from dmlframe.design.fields import check_type
from dmlframe.design.roles import ROLES
from dmlframe.planning.plan import Plan
from dmlframe.sources.base import Source
from dmlframe.sources.stream import StreamSource, Use

_WORTH_A_WARNING = 100e6  # bytes collected
ADD_A_KEY = (
    "Pass key=, a column with a value of its own in each row, or cluster=, and it will stream. If there is no such "
    "column, add a row number and save the frame, so that the numbers stay the same."
)


def why_not_streamable(plan: Plan) -> str | None:
    """Why the rows of a group must be in memory together, and what to do about it."""
    roles = plan.roles
    if roles.absorb:
        return "absorb= cannot stream. Put a category of up to a few hundred levels in x=, or raise memory_limit=."
    for request in plan.requests:
        if not request.estimand.streams:
            return f"estimand={request.estimand.label!r} cannot stream. Use fewer columns, or raise memory_limit=."
    if roles.key or roles.cluster or roles.serial:
        return None
    if not plan.given:
        return f"{ADD_A_KEY} Or raise memory_limit=."
    if plan.adjust == "romano_wolf":
        return "Without cluster=, adjust='romano_wolf' cannot stream residuals. Use 'holm', or fit with key=."
    return None


def choose_route(source: Source, plan: Plan, keep: bool) -> Source:
    """The source to fit on. With `keep`, the rows must stay within reach once the fit is done."""
    if not isinstance(source, StreamSource):
        return source
    roles, arms = plan.roles, plan.reference is not None or plan.compares_arms
    if roles.absorb and roles.key:
        raise DMLError(
            "absorb= cannot stream, and key= asks for streaming. Leave out key= to collect the columns used, "
            "or put a category of up to a few hundred levels in x=."
        )
    stream = used_for(source, Use(roles, plan.threads, plan.bytes_allowed, arms))
    reason = why_not_streamable(plan)
    if reason is None or (roles.by and not keep):
        return stream
    admit(stream, len(roles.used), reason, plan.memory_limit is not None)
    return stream.collect(roles.used)


def used_for(source: StreamSource, use: Use) -> StreamSource:
    """The stream for one use. It refuses a column of a type that no role takes, which an engine may not hand over."""
    for role in ROLES:
        for name in getattr(use.roles, role):
            if source.backend.schema[name].is_nested() or source.backend.schema[name] == pl.Object:
                check_type(source.column(name), role)
    return StreamSource(source.backend, use)


def admit(source: StreamSource, columns: int, reason: str, asked: bool) -> None:
    """Refuse to collect past the memory limit, and say so when collecting. `asked`: the caller set the limit."""
    rows = source.backend.admit(columns, reason)
    message = f"Collecting {rows:,} rows of {columns:,} columns ({8 * rows * columns / 1e9:.3g} GB) into memory."
    logging.getLogger("dmlframe").info(message)
    if 8 * rows * columns > _WORTH_A_WARNING and not asked:
        warn(f"{message} {reason}")
