"""A call's options, checked and turned into the list of things to estimate."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_args

from dmlframe.core.errors import DMLError, check_number, one_of
from dmlframe.core.machine import usable_memory
from dmlframe.core.workers import threads_for
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Name, Roles, as_list
from dmlframe.design.splitting import MOST_FOLDS, MOST_REPEATS
from dmlframe.equations.base import Chances, Learners
from dmlframe.estimands import Coef, Estimand
from dmlframe.estimands.base import CROSS_FITTED
from dmlframe.learners.given import Given
from dmlframe.planning.carried import Carried
from dmlframe.planning.options import Adjust, FitOptions, Missing, Score, Vcov
from dmlframe.planning.requests import Request, choices, estimands_of, requests_of
from dmlframe.sources.base import Kind, Source

S = TypeVar("S", bound=Source)
_COLUMNS = ("y", "d", "x", "z", "by", "key", "cluster", "serial", "weights", "frequencies", "absorb", "always")
_RESOLVED = (*_COLUMNS, "learner", "learner_y", "learner_d", "learner_z", "estimand", "method")
_RESULT_COLUMNS = (
    *("term", "method", "learner", "outcome", "estimand", "contrast", "n_obs", "note", "interval"),
    *("statistic", "p_value", "p_adjusted", "estimate", "std_error", "conf_low", "conf_high"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(FitOptions):
    """The checked options. Those that name columns have become `roles`, and those that take lists `requests`."""

    roles: Roles
    requests: tuple[Request, ...]
    folds: int
    repeats: int
    propensity: float | str | Chances | None  # a number, "constant", "column", or one for each arm
    steadies: bool  # `repeats="auto"`: average a noisy learner over further splits
    infers: bool  # whether to look for clusters; `cluster=[]` says not to
    carried: Carried | None = None  # the design that residual columns came with
    omitted: tuple[Name, ...] = ()  # controls that shape the folds but that no learner sees, for a benchmark
    only_offers: tuple[str, ...] | None = None  # all that is kept beside the score, where no interval is to follow

    def check_unsplit(self) -> None:
        """Refuse what cannot do without folds."""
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
        return request.crossed and self.score == "auto" and not request.estimand.randomised

    @property
    def given(self) -> bool:
        """Whether the columns are residuals already."""
        return isinstance(self.requests[0].learners.y, Given)

    @property
    def linear(self) -> bool:
        """Whether every learner is linear in the controls."""
        return all(learner.linear for request in self.requests for learner in request.learners)

    @property
    def compares_arms(self) -> bool:
        """Whether every estimand reads its treatment as arms."""
        return all(request.estimand.treatment == "arms" for request in self.requests)

    @property
    def threads(self) -> int:
        return threads_for(self.n_jobs)

    @property
    def bytes_allowed(self) -> float:
        return float(self.memory_limit or usable_memory() / 2)


def plan_of(source: S, options: FitOptions) -> tuple[S, Plan]:
    """Check the options of a verb that learns. The source comes back with any columns that expressions made."""
    estimands = estimands_of(options.estimand)
    source, roles = _resolved(source, options, estimands)
    columns = {role: _named(role, given, roles) for role, given in _of_estimands(estimands).items()}
    estimands = [
        replace(each, **{role: columns[role][str(given)] for role, given in each.columns.items()}) for each in estimands
    ]
    if options.x is None and options.propensity is None and not all(each.roles for each in estimands):
        raise DMLError("x= is required: name the controls, or pass x=[] for none.")
    if not isinstance(options.folds, numbers.Number) and not roles.folds:
        raise DMLError("folds= must be a count, a column or a list of columns.")
    return source, _checked(options, roles, requests_of(options, estimands, roles))


def plan_of_residuals(source: S, **given: Any) -> tuple[S, Plan]:
    """Check the options of `estimate`. Those that are left out come from the design that the residuals carry."""
    carried = Carried.find(source, given["y"])
    if carried is None and (given["y"] is None or given["d"] is None):
        raise DMLError("Name the residuals in y= and d=: the frame has no 'dml_design' column from with_residuals.")
    options = FitOptions(**(given if carried is None else carried.completed(given)), score="partialling_out", repeats=1)
    source, roles = _resolved(source, options)
    if isinstance(options.folds, numbers.Number):
        raise DMLError("folds= must name the fold column that the residuals were made on.")
    if carried is not None:
        roles = replace(roles, marks=carried.marks, design=(carried.column,) if len(carried.designs) > 1 else ())
    methods, learners = choices("method", options.method, CROSS_FITTED), Learners(Given(), Given(), Given())
    return source, _checked(options, roles, tuple(Request(each, None, Coef(), learners) for each in methods), carried)


def _of_estimands(estimands: Sequence[Estimand]) -> dict[str, list[Any]]:
    """What the estimands give for each of their own roles."""
    given: dict[str, list[Any]] = {}
    for each in estimands:
        for role, column in each.columns.items():
            given.setdefault(role, []).append(column)
    return given


def _named(role: str, given: Sequence[Any], roles: Roles) -> dict[str, Name]:
    """The column that each of a role's names or expressions came to, by its text."""
    texts, names = list(dict.fromkeys(map(str, given))), getattr(roles, role)
    if len(names) not in (1, len(texts)):
        raise DMLError(f"{role}= takes one column, not {len(names)}.")
    return dict(zip(texts, names * len(texts), strict=False))


def _propensity_columns(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return [each for each in given.values() if not isinstance(each, numbers.Number)]
    known = given is None or isinstance(given, numbers.Number) or (isinstance(given, str) and given == "constant")
    return [] if known else [given]


def _propensity(given: Any, roles: Roles) -> float | str | Chances | None:
    """`Plan.propensity`, checked as far as that needs no rows."""
    for each in given.values() if isinstance(given, Mapping) else [given]:
        if isinstance(each, numbers.Number):
            check_number("propensity", each, 1e-9, 1 - 1e-9)
    columns = _named("propensity", _propensity_columns(given), roles)
    if not isinstance(given, Mapping):
        return "column" if columns else given
    shares = {arm: float(each) for arm, each in given.items() if isinstance(each, numbers.Real)}
    places = {arm: roles.propensity.index(columns[str(each)]) for arm, each in given.items() if arm not in shares}
    return Chances(tuple(shares.items()), tuple(places.items()))


def _resolved(source: S, options: FitOptions, estimands: Sequence[Estimand] = ()) -> tuple[S, Roles]:
    """The columns of each role, including those that the estimands, `propensity` and `folds` name."""
    own = _of_estimands(estimands)
    listed = own | {"propensity": _propensity_columns(options.propensity)}
    source, roles = source.resolved(
        {role: getattr(options, role) for role in _COLUMNS}
        | {role: [item for each in given for item in as_list(each)] for role, given in listed.items()}
        | {"folds": None if isinstance(options.folds, numbers.Number) else options.folds}
    )
    for role in ("y", "d", *own):
        if not getattr(roles, role):
            raise DMLError(f"{role}= names no column.")
    if (roles.propensity or isinstance(options.propensity, Mapping)) and len(roles.z or roles.d) > 1:
        raise DMLError("This propensity= describes one treatment or instrument. Fit each in a call of its own.")
    return source, roles


def _checked(options: FitOptions, roles: Roles, requests: tuple[Request, ...], carried: Carried | None = None) -> Plan:
    """The plan, once the options that name no column have been checked."""
    one_of("score", options.score, get_args(Score))
    one_of("missing=", options.missing, get_args(Missing))
    one_of("vcov", options.vcov, get_args(Vcov))
    check_report(options.level, options.adjust)
    if roles.serial and options.vcov == "wild":
        raise DMLError("vcov='wild' takes clusters to be independent, and cannot allow for serial=. Use vcov='auto'.")
    if roles.serial and (own := next((each.estimand for each in requests if each.estimand.roles), None)):
        raise DMLError(f"estimand={own.label!r} cannot take serial=. Pass units or stretches of time as cluster=.")
    if roles.serial and len(roles.cluster) > 1:
        raise DMLError("Beside serial=, cluster= takes one column: the unit that is followed through time.")
    if steadies := isinstance(options.repeats, str):
        one_of("repeats=", options.repeats, ("auto",))
    repeats = 1 if steadies else options.repeats
    folds = options.folds if isinstance(options.folds, numbers.Number) else 1
    if roles.folds and repeats not in (1, len(roles.folds)):
        raise DMLError(f"repeats={repeats!r} needs a fold column for each repeat, but folds= names {len(roles.folds)}.")
    check_number("folds", folds, 1, MOST_FOLDS, whole=True)
    check_number("repeats", repeats, 1, MOST_REPEATS, whole=True)
    check_number("seed", options.seed, 0, whole=True)
    check_number("clip", options.clip, 0, 0.49)
    check_number("max_train_rows", options.max_train_rows, 20, whole=True, optional=True)
    check_number("memory_limit", options.memory_limit, 1, optional=True)
    threads_for(options.n_jobs)
    if options.progress not in (None, True, False):
        raise DMLError(f"progress= must be True, False or None, not {options.progress!r}.")
    for estimand in (each.estimand for each in requests):
        if options.missing == "weight" and not estimand.takes_means:
            raise DMLError(
                f"estimand={estimand.label!r} cannot take missing='weight'. Leave it out, to drop those rows."
            )
    resolved: dict[str, Any] = dict.fromkeys(_RESOLVED) | {  # what the caller gave may not pickle, and is not needed
        "folds": folds,
        "repeats": len(roles.folds) or int(repeats),
        "propensity": _propensity(options.propensity, roles),
    }
    plan = Plan(
        **vars(options) | resolved,
        roles=roles,
        requests=requests,
        steadies=steadies and not roles.folds,
        infers=options.cluster is None or bool(roles.cluster),
        carried=carried,
    )
    if folds == 1 and not roles.folds:
        plan.check_unsplit()
    return plan


def check_report(level: float, adjust: str | None) -> None:
    """Check the options that say how estimates are reported."""
    if isinstance(level, bool) or not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise DMLError(f"level= must lie between 0 and 1, such as 0.95, not {level!r}.")
    if adjust is not None:
        one_of("adjust=", adjust, get_args(Adjust))


def check_keys(plan: Plan, kind: Kind) -> None:
    """Refuse, before any work, a group's key that the result would have twice."""
    own = dict.fromkeys([*_RESULT_COLUMNS, *(name for request in plan.requests for name in request.estimand.added)])
    if plan.roles.by:
        kind.check_distinct(own, plan.roles.by)
