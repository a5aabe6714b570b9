"""The mean outcome had every row been given each dose."""

from __future__ import annotations

import math
import numbers
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import ones
from dmlframe.equations.base import Context, Equation, Own, refused
from dmlframe.equations.dose_axis import Axis
from dmlframe.equations.dose_grid import default_doses
from dmlframe.equations.dose_indices import each_treatment
from dmlframe.equations.dose_series import Margin, Regression
from dmlframe.estimands.base import Estimand
from dmlframe.estimands.coef import check_variation
from dmlframe.inference.scores import Noise, Terms

_MARGIN = Margin(1.7, 1.15)  # a curve that needs many pieces may have a kink, whose bias fades only slowly
_REMARKED, _REFUSED = 0.1, 1 / 3  # shares of the rows that could hardly have had a dose
_MOST_KEPT = 8_000_000  # rows times doses; past it the signals are worked out in each pass, to save 16 bytes for each


@dataclass(frozen=True)
class DoseResponse(Estimand):
    """The mean outcome had every row been given a dose of a numeric treatment, for each dose.

    Args:
        doses: One or several values of the treatment. One that the data do not support gets nulls and the reason. By
            default they are 25 that the data support, or the treatment's own values if it has no more.
    """

    doses: Iterable[float] | float | None = field(default=None, repr=False)

    name, title, treatment = "dose_response", "Mean", "regressors"
    is_effect, takes_means = False, True

    def __post_init__(self) -> None:
        if self.doses is None:
            return
        given = self.doses.tolist() if isinstance(self.doses, np.ndarray) else self.doses
        doses = list(given) if isinstance(given, Iterable) and not isinstance(given, (str, bytes)) else [given]
        if not doses:
            raise DMLError("doses= is empty. List some values of the treatment, or leave it out for 25 of them.")
        for dose in doses:
            if not isinstance(dose, numbers.Number) or isinstance(dose, complex) or not math.isfinite(dose):  # type: ignore[arg-type]
                raise DMLError(f"doses= takes finite numbers, which are values of the treatment, not {dose!r}.")
        vars(self).update(doses=tuple(dict.fromkeys(map(float, doses))))

    @property
    def added(self) -> tuple[str, ...]:
        return ("dose",)

    def equations(self, context: Context) -> list[Equation]:
        found = []
        for plain, axis in each_treatment(context, self.label):
            doses = np.array(default_doses(plain, axis) if self.doses is None else self.doses)
            curves = context.work.sample.each(partial(_curve, context, plain, axis, doses), context.plain.outcomes)
            found += [equation for curve in curves for equation in curve]
        return found


def _latest(make: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
    """`make`, remembered only for the batch that each thread last asked about."""
    held: dict[int, tuple[Batch, Any]] = {}

    def remembered(batch: Batch) -> Any:
        thread = threading.get_ident()
        if thread not in held or held[thread][0] is not batch:
            held[thread] = batch, make(batch)
        return held[thread][1]

    return remembered


def _curve(context: Context, plain: Context, axis: Axis, asked: Floats, outcome: Target) -> list[Equation]:
    fit = Regression.of(context, plain, axis, outcome, _MARGIN)
    series, absorbs, rows = fit.series, context.within is not None, plain.design.rows
    doses = np.array([axis.snapped(dose) for dose in asked.tolist()])
    reasons = [axis.objection(dose) for dose in doses.tolist()]
    doses[[reason is not None for reason in reasons]] = axis.plain.mean  # a wild dose must not overflow

    def own_terms(batch: Batch) -> Floats:
        return series.at(axis.target.observed(batch), series.modifiers.values(batch))

    def summarise(batch: Batch) -> tuple[Floats, Floats, Floats | None]:
        own = own_terms(batch) @ batch.weights if absorbs else None
        return series.modifiers.values(batch) @ batch.weights, fit.assignment.beyond(batch, doses), own

    modifiers, beyond, own = context.work.sample.reduce(summarise)
    # Absorbed effects hold the level, so there the curve is the mean outcome plus the change from each row's own dose.
    goals = series.at(doses, modifiers[:, None] / rows) - (0 if own is None else own[:, None] / rows)

    def signals(batch: Batch) -> tuple[Floats, Floats, Floats]:
        representers, residual = fit.parts(batch, goals)
        found = series.curves_of_rows(fit.coefs, doses, series.modifiers.values(batch))
        if absorbs:
            found += outcome.observed(batch) - residual - fit.coefs @ own_terms(batch)
            representers += 1
        else:
            found += outcome.offset + outcome.scale * outcome.centre
        found += representers * residual
        return found, representers, residual

    # Later questions read one dose at a time, for all the batches. A fit reads one batch at a time, for all the doses.
    too_many = context.work.sample.resident is not None and not context.keeps and rows * len(doses) > _MOST_KEPT
    remembered = _latest(signals) if too_many else methodcaller("once", object(), signals)

    def terms(place: int, batch: Batch) -> Terms:
        constant = ones(batch.size)[None]
        return Terms(remembered(batch)[0][place], constant, constant)

    def noise(place: int, batch: Batch) -> Noise:
        _, representers, residual = remembered(batch)
        return Noise(representers[place : place + 1], residual)

    def equation(place: int, balanced: bool) -> Equation:
        made = fit.equation({"dose": float(asked[place])}, partial(terms, place), partial(noise, place))
        share, dose = beyond[place] / rows, f"{axis.target.name!r} = {asked[place]:g}"
        unlike = f"{share:.0%} of the rows are unlike any that had about {dose}"
        if reason := reasons[place]:
            return refused(made, reason)
        if share > _REFUSED or not balanced:
            cause = unlike if share > _REFUSED else f"the rows that had about {dose} cannot stand for all the others"
            return refused(made, f"No overlap: {cause}. Ask for a more usual dose, or fit similar rows with by=.")
        remarks = (f"{unlike}, so their part of the curve is extrapolated.",) if share > _REMARKED else ()
        return replace(made, screen=partial(check_variation, plain, made), own=Own(remarks=remarks))

    return [equation(place, balanced) for place, balanced in enumerate(fit.balances(goals))]
