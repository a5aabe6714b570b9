"""One row of a result, before it is a frame."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dmlframe.core.arrays import Floats
from dmlframe.engine.plan import Request
from dmlframe.engine.prepare import Prepared
from dmlframe.inference.sandwich import Sandwich
from dmlframe.inference.scores import Solution
from dmlframe.inference.weak import AndersonRubin
from dmlframe.models.base import Context, Equation


class Loss(NamedTuple):
    """Weighted sums over the rows that a fit is about, in the target's own units."""

    mass: float
    total: float
    squares: float
    errors: float

    @property
    def rmse(self) -> float:
        return math.sqrt(self.errors / self.mass)

    @property
    def r2(self) -> float:
        variation = self.squares - self.total**2 / self.mass
        return 1 - self.errors / variation if variation > 1e-12 * self.squares else math.nan


@dataclass(frozen=True, eq=False)
class Trial:
    """One equation, solved on one repeat's folds."""

    context: Context
    equation: Equation
    solution: Solution
    by_fold: Floats | None  # (folds, coefficients), where DML1 was asked for
    losses: Mapping[str, Sequence[Loss]]  # for each of `equation.fits`
    clipped: int | None  # propensities
    tests: Sequence[AndersonRubin]  # for each coefficient, with instruments
    sandwich: Sandwich
    alerts: tuple[str, ...] = ()
    withheld: str | None = None  # why there is no variance


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a row rests on, for later questions."""

    prepared: Prepared
    trials: Sequence[Trial]
    coefficient: int
    estimates: Sequence[float]  # of each repeat


@dataclass(frozen=True, eq=False)
class Row:
    group: int
    request: Request
    term: Hashable
    outcome: Hashable
    contrast: str | None
    n_obs: int
    notes: tuple[str, ...] = ()
    warns: bool = False  # whether a note calls for a warning
    estimate: float = math.nan
    std_error: float = math.nan
    dof: float = math.nan
    weak: Sequence[AndersonRubin] = ()  # of each repeat, where these give the interval
    unbounded: bool = False  # the instruments say nothing at all
    evidence: Evidence | None = None
    skew: float = 0.0
    unit: str | None = None  # shown as the contrast of a numeric treatment, where that needs saying

    @property
    def failed(self) -> bool:
        return math.isnan(self.estimate) and not self.unbounded
