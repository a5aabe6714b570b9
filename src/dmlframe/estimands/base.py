"""What every estimand declares: what it needs from the data, and which later questions it can answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from dmlframe.core.errors import DMLError, one_of
from dmlframe.design.roles import Roles
from dmlframe.equations.base import Context, Equation

CROSS_FITTED = ("dml1", "dml2")
NAMED: dict[str, type[Estimand]] = {}

Question = Literal["subsets", "projection", "signal", "policy", "sensitivity"]
_LACKS = {
    "subsets": "cannot be solved on part of the rows, so it cannot say how effects vary",
    "projection": "is no mean of the rows' own effects, so it cannot be projected on their columns",
    "signal": "gives no signal for every row that a learner could learn effects from",
    "policy": "does not give the doubly robust score of each arm, by which a policy chooses between arms",
    "sensitivity": "has no bound on the bias from an unobserved confounder",
}


@dataclass(frozen=True)
class Estimand(ABC):
    """A quantity to estimate. Its fields are its options."""

    name: ClassVar[str]
    title: ClassVar[str]  # in charts and tables
    # Whether it compares the treatment's arms, or takes all the treatments together as regressors.
    treatment: ClassVar[Literal["arms", "regressors"]]
    instruments: ClassVar[Literal["unused", "optional", "required"]] = "unused"
    is_effect: ClassVar[bool] = True  # False for a level of the outcome, which a title must not call an effect
    randomised: ClassVar[bool] = False  # whether its design alone identifies it, so that controls only add precision
    in_bulk: ClassVar[bool] = False  # whether `equations/bulk.py` computes it for many groups at once
    answers: ClassVar[tuple[Question, ...]] = ()
    roles: ClassVar[tuple[str, ...]] = ()  # its fields that name a column; a design that has any can do without `x`
    takes_means: ClassVar[bool] = False  # whether it needs only E[Y | D, X], and so can take missing='weight'
    optional_roles: ClassVar[tuple[str, ...]] = ()  # its fields that name a column, or are None
    streams: ClassVar[bool] = True  # False if it needs all of a group's rows in memory

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            NAMED[cls.name] = cls

    @abstractmethod
    def equations(self, context: Context) -> list[Equation]:
        """Learn the nuisance functions on one split of one group, and give the equations to solve."""

    @property
    def label(self) -> str:
        """What the `estimand` column says: the name, with any option that is not at its default."""
        options = (each for each in fields(self) if each.name not in self.roles and each.repr)
        changed = [f"{each.name}={value!r}" for each in options if (value := vars(self)[each.name]) != each.default]
        return f"{self.name}({', '.join(changed)})" if changed else self.name

    @property
    def columns(self) -> dict[str, Any]:
        """The column that it names for each of its own roles."""
        given = {role: getattr(self, role) for role in self.roles + self.optional_roles}
        return {role: column for role, column in given.items() if column is not None or role in self.roles}

    @property
    def in_logs(self) -> bool:
        """Whether its equations are for the log of a ratio."""
        return False

    def reported(self, values: Any) -> Any:
        """Solutions of its equations, on the scale of the result."""
        return values

    def under(self, method: str) -> Estimand:
        """The estimand without any option that means nothing to a method."""
        return self

    @property
    def added(self) -> tuple[str, ...]:
        """The columns that its labels add to the result."""
        return ()

    def shows(self, labels: Mapping[str, Any]) -> bool:
        """Whether a row belongs in the result. Any other was made only for later questions."""
        return True

    def objection(self, method: str, roles: Roles) -> str | None:
        """Why a method cannot estimate it."""
        if method in CROSS_FITTED:
            return None
        return f"method={method!r} estimates 'coef' only. For estimand={self.label!r}, use 'dml2' or 'dml1'."

    def can_answer(self, question: Question) -> bool:
        return question in self.answers

    def refusal(self, question: Question) -> str | None:
        """Why a later question cannot be put to it, with the estimands that can answer."""
        if self.can_answer(question):
            return None
        others = " or ".join(repr(name) for name, kind in NAMED.items() if question in kind.answers)
        plain = ", without options" if question in self.answers else ""
        return f"estimand={self.label!r} {_LACKS[question]}. Use estimand={others}{plain}."


def as_estimand(value: Any) -> Estimand:
    if isinstance(value, type) and issubclass(value, Estimand):
        raise DMLError(f"An estimand must be an object, not a class: pass {value.__name__}().")
    if isinstance(value, Estimand):
        return value
    kind = NAMED[one_of("estimand", value, NAMED)]
    if kind.roles:
        call = f"{kind.__name__}({', '.join(f'{role}=...' for role in kind.roles)})"
        raise DMLError(f"estimand={value!r} needs columns of its own. Pass dmlframe.estimands.{call}.")
    return kind()
