"""The combinations of method, learner and estimand that a call asks for."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from dmlframe.core.errors import DMLError, one_of
from dmlframe.design.roles import Roles, as_list
from dmlframe.equations.base import Learners
from dmlframe.estimands import Estimand
from dmlframe.estimands.base import CROSS_FITTED, Question, as_estimand
from dmlframe.learners import OLS, Learner, PluginLasso
from dmlframe.learners.names import as_learner, labelled
from dmlframe.planning.options import FitOptions

_UNLEARNED, _SELECTING = ("unadjusted", "ols"), ("partialling_out", "double_selection", "debiased_lasso")
METHODS = (*_UNLEARNED, *_SELECTING, *CROSS_FITTED)


class Request(NamedTuple):
    """One method with one choice of learners, for one estimand."""

    method: str
    learner: str | None
    estimand: Estimand
    learners: Learners

    @property
    def labels(self) -> tuple[str, str | None, str]:
        return self.method, self.learner, self.estimand.label

    @property
    def crossed(self) -> bool:
        return self.method in CROSS_FITTED

    def refusal(self, question: Question) -> str | None:
        """Why a later question cannot be put to its rows."""
        if not self.crossed and self.estimand.treatment == "arms" and question != "subsets":
            return f"method={self.method!r} only compares the arms' means, and cannot answer this. Use 'dml2'."
        return self.estimand.refusal(question)


def choices(what: str, value: Any, known: Collection[str]) -> list[str]:
    """The distinct names in an option that takes one or several."""
    names = [one_of(what, name, known) for name in as_list(value)]
    if not names:
        raise DMLError(f"{what}= is empty. Choose from {', '.join(known)}.")
    return list(dict.fromkeys(names))


def requests_of(options: FitOptions, estimands: list[Estimand], roles: Roles) -> tuple[Request, ...]:
    """Every combination that makes sense. If there is none, the reason for the first is the error."""
    every = isinstance(options.method, str) and options.method == "all"
    methods, learners = METHODS if every else choices("method", options.method, METHODS), labelled(options.learner)
    if not learners:
        raise DMLError("learner= is empty.")
    given = {"y": options.learner_y, "d": options.learner_d, "z": options.learner_z}
    replaced = {role: as_learner(value) for role, value in given.items() if value is not None}
    for estimand in estimands:
        if estimand.instruments == "required" and not roles.z:
            raise DMLError(f"estimand={estimand.label!r} needs an instrument in z=.")
    if roles.z and all(estimand.instruments == "unused" for estimand in estimands):
        raise DMLError(f"estimand={estimands[0].label!r} uses no instrument. With z=, use estimand='late' or 'coef'.")
    requests: dict[tuple[str, str | None, Estimand], Request] = {}
    reasons = []
    for method in methods:
        for label, shared in learners.items():
            title, chosen = _learners_for(method, label, shared, replaced, "ydz" if roles.z else "yd")
            for estimand in (each.under(method) for each in estimands):
                if reason := estimand.objection(method, roles) or _objection(method, title, chosen):
                    reasons.append(reason)
                else:
                    requests.setdefault((method, title, estimand), Request(method, title, estimand, chosen))
    if not requests:
        raise DMLError(reasons[0])
    return tuple(requests.values())


def estimands_of(value: Any) -> list[Estimand]:
    """The estimands in `estimand=`."""
    if not (found := list(map(as_estimand, as_list(value)))):
        raise DMLError("estimand= is empty. Name one, such as 'coef' or 'ate'.")
    return found


def _learners_for(
    method: str, label: str, shared: Learner, replaced: dict[str, Learner], used: str
) -> tuple[str | None, Learners]:
    """The learner of each role that is `used`, and their label in the result."""
    if method in _UNLEARNED:
        return None, Learners(OLS(), OLS(), OLS())
    chosen = {role: (replaced[role].label, replaced[role]) if role in replaced else (label, shared) for role in used}
    if method in _SELECTING:
        chosen = {
            role: ("plugin_lasso", PluginLasso()) if pair[1].name == "auto" else pair for role, pair in chosen.items()
        }
    labels = {role: pair[0] for role, pair in chosen.items()}
    each = ", ".join(f"{role}: {text}" for role, text in labels.items())
    title = labels["y"] if len(set(labels.values())) == 1 else each
    return title, Learners(*(chosen.get(role, chosen["d"])[1] for role in "ydz"))


def _objection(method: str, label: str | None, learners: Learners) -> str | None:
    if method in _SELECTING and not all(learner.selects for learner in learners):
        return f"method={method!r} needs a lasso that selects controls, such as 'plugin_lasso', not {label}."
    return None
