"""A call's options, checked and turned into the list of things to estimate."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dmlframe.core.errors import DMLError, check_number, one_of
from dmlframe.core.machine import usable_memory
from dmlframe.core.workers import usable_cores
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Roles, as_list
from dmlframe.design.splitting import MOST_FOLDS
from dmlframe.engine.carried import Carried
from dmlframe.inference.multiple import ADJUSTMENTS
from dmlframe.inference.sandwich import KINDS
from dmlframe.learners import OLS, Learner, PluginLasso
from dmlframe.learners.given import Given
from dmlframe.learners.names import as_learner, labelled
from dmlframe.models import ESTIMANDS, METHODS, Model
from dmlframe.models.base import Learners


class Request(NamedTuple):
    """One method with one choice of learners, for one estimand."""

    method: str
    learner: str | None
    estimand: str
    learners: Learners

    @property
    def crossed(self) -> bool:
        return METHODS[self.method].model is None

    @property
    def model(self) -> Model:
        return METHODS[self.method].model or ESTIMANDS[self.estimand]


@dataclass(frozen=True)
class Plan:
    roles: Roles
    requests: tuple[Request, ...]
    score: str = "partialling_out"
    folds: int = 1
    repeats: int = 1
    steadies: bool = False  # `repeats="auto"`: average a noisy learner over further splits
    infers: bool = True  # whether to look for clusters; `cluster=[]` says not to
    carried: Carried | None = None  # the design that residual columns came with
    seed: int = 0
    reference: Any = None
    propensity: float | str | None = None  # a number, "constant", or "column"
    clip: float = 0.01
    missing: str = "auto"
    vcov: str = "auto"
    level: float = 0.95
    adjust: str | None = None
    max_train_rows: int | None = None
    memory_limit: float | None = None
    n_jobs: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        one_of("score", self.score, ("auto", "partialling_out", "iv_type"))
        one_of("missing=", self.missing, ("auto", "drop", "indicator", "raise"))
        one_of("vcov", self.vcov, KINDS)
        check_report(self.level, self.adjust)
        check_number("folds", self.folds, 1, MOST_FOLDS, whole=True)
        check_number("repeats", self.repeats, 1, 10_000, whole=True)
        check_number("seed", self.seed, 0, whole=True)
        check_number("clip", self.clip, 0, 0.49)
        check_number("max_train_rows", self.max_train_rows, 20, whole=True, optional=True)
        check_number("memory_limit", self.memory_limit, 1, optional=True)
        check_number("n_jobs", None if self.n_jobs == -1 else self.n_jobs, 1, 1024, whole=True, optional=True)
        if self.progress not in (None, True, False):
            raise DMLError(f"progress= must be True, False or None, not {self.progress!r}.")
        if not isinstance(self.propensity, str):
            check_number("propensity", self.propensity, 1e-9, 1 - 1e-9, optional=True)
        if self.folds == 1 and not self.roles.folds:
            self.check_unsplit()

    def check_unsplit(self) -> None:
        for request in self.requests:
            if request.method == "dml1":
                raise DMLError("method='dml1' averages over folds, so it needs folds= with at least two.")
            if not all(learner.linear for learner in request.learners):
                raise DMLError(
                    f"One fold is no splitting. Only linear learners can do without it, not {request.learner}. "
                    "Use two or more folds, or a learner such as 'plugin_lasso'."
                )

    def serving(self, schema: Schema) -> Plan:
        """The plan with only the requests that a schema is for."""
        if schema.requests is None:
            return self
        return replace(self, requests=tuple(self.requests[place] for place in schema.requests))

    def adapts(self, request: Request) -> bool:
        """Whether a request gets the default treatment of arms and levels, and not a textbook's."""
        return request.crossed and self.score == "auto"

    @property
    def given(self) -> bool:
        """Whether the columns are residuals already."""
        return isinstance(self.requests[0].learners.y, Given)

    @property
    def linear(self) -> bool:
        """Whether every learner is linear in the controls."""
        return all(learner.linear for request in self.requests for learner in request.learners)

    @property
    def threads(self) -> int:
        return usable_cores() if self.n_jobs in (None, -1) else int(self.n_jobs or 1)

    @property
    def bytes_allowed(self) -> float:
        return float(self.memory_limit or usable_memory() / 2)


def check_report(level: float, adjust: str | None) -> None:
    if isinstance(level, bool) or not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise DMLError(f"level= must lie between 0 and 1, such as 0.95, not {level!r}.")
    if adjust is not None:
        one_of("adjust=", adjust, ADJUSTMENTS)


def choices(what: str, value: Any, known: Collection[str]) -> list[str]:
    names = [one_of(what, name, known) for name in as_list(value)]
    if not names:
        raise DMLError(f"{what}= is empty. Choose from {', '.join(known)}.")
    return list(dict.fromkeys(names))


def requests_of(
    roles: Roles, method: Any, learner: Any, per_target: dict[str, Any], estimand: Any
) -> tuple[Request, ...]:
    """Every combination that makes sense. If there is none, the reason for the first is the error."""
    methods = list(METHODS) if isinstance(method, str) and method == "all" else choices("method", method, METHODS)
    estimands, learners = choices("estimand", estimand, ESTIMANDS), labelled(learner)
    if not learners:
        raise DMLError("learner= is empty.")
    replaced = {role: as_learner(value) for role, value in per_target.items() if value is not None}
    _check_estimands(roles, estimands)
    requests: dict[tuple[str, str | None, str], Request] = {}
    reasons = []
    for name in methods:
        for label, shared in learners.items():
            title, chosen = _learners_for(name, label, shared, replaced, "ydz" if roles.z else "yd")
            for each in estimands:
                if reason := _objection(roles, name, title, chosen, each):
                    reasons.append(reason)
                else:
                    requests.setdefault((name, title, each), Request(name, title, each, chosen))
    if not requests:
        raise DMLError(reasons[0])
    return tuple(requests.values())


def _check_estimands(roles: Roles, estimands: list[str]) -> None:
    if "late" in estimands and not roles.z:
        raise DMLError("estimand='late' needs an instrument in z=.")
    if roles.z and not {"coef", "late"} & set(estimands):
        raise DMLError(f"estimand={estimands[0]!r} uses no instrument. With z=, use estimand='late' or 'coef'.")


def _learners_for(
    method: str, label: str, shared: Learner, replaced: dict[str, Learner], used: str
) -> tuple[str | None, Learners]:
    kind = METHODS[method].learners
    if kind == "none":
        return None, Learners(OLS(), OLS(), OLS())
    chosen = {role: (replaced[role].label, replaced[role]) if role in replaced else (label, shared) for role in used}
    if kind == "selecting":
        chosen = {
            role: ("plugin_lasso", PluginLasso()) if pair[1].name == "auto" else pair for role, pair in chosen.items()
        }
    labels = {role: pair[0] for role, pair in chosen.items()}
    title = (
        labels["y"] if len(set(labels.values())) == 1 else ", ".join(f"{role}: {text}" for role, text in labels.items())
    )
    return title, Learners(*(chosen.get(role, chosen["d"])[1] for role in "ydz"))


def _objection(roles: Roles, method: str, label: str | None, learners: Learners, estimand: str) -> str | None:
    rules = METHODS[method]
    if rules.model is not None and estimand != "coef":
        return f"method={method!r} estimates 'coef' only. For estimand={estimand!r}, use 'dml2' or 'dml1'."
    if roles.z and not rules.instruments:
        return f"method={method!r} takes no instruments. With z=, use 'partialling_out', 'ols' or 'dml2'."
    if rules.learners == "selecting" and not all(learner.selects for learner in learners):
        return f"method={method!r} needs a lasso that selects controls, such as 'plugin_lasso', not {label}."
    return None
