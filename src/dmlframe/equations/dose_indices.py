"""What the learners say of each row: where its dose tends to lie, and its outcome's level and response.

These few indices stand for all the controls. So no learner is ever asked for a derivative, or for a curve.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Arm, Batch, Block, Features, Layout, Target
from dmlframe.core.errors import DMLError, InapplicableError
from dmlframe.core.moments import slopes_from
from dmlframe.design.build import Design, Treatment
from dmlframe.design.survey import drawn
from dmlframe.equations.base import Context
from dmlframe.equations.dose_axis import SURVEYED, Axis
from dmlframe.learners.auto import Auto
from dmlframe.learners.task import Fitted

_MOST_CLASSES, _LEAST_SHARE, _FEWEST_UNITS = 8, 0.05, 20  # of the mass points that get a propensity
_MOST_WEIGHT = 20.0  # of a row, relative to that of a random assignment
_MOST_SPREAD = 3.0  # times the typical one, or its inverse
_ROWS_FOR_A_PRODUCT, _MOST_PRODUCTS = 50, 50
_PIECES = 4  # of the spline that a linear learner is given


def each_treatment(context: Context, estimand: str) -> list[tuple[Context, Axis]]:
    """Each treatment's axis, with a context on the plain rows in which any other treatments are controls."""
    design, within = context.plain, context.within
    if context.propensity is not None:
        raise DMLError(f"estimand={estimand!r} learns how doses were given, so it takes no propensity=. Leave it out.")

    def alone(part: Treatment) -> tuple[Context, Axis]:
        if part.name not in design.schema.numbers and part.contrasts != (None,):
            raise InapplicableError(
                f"estimand={estimand!r} needs a numeric treatment, but {part.name!r} is read as arms. "
                "Use estimand='mean' or 'ate', or make it a number and leave out reference=."
            )
        (target,) = part.targets
        controls, axis = design.controls if within is None else within.levels(), Axis.of(design, target)
        for other in (each for rest in design.treatments if rest is not part for each in rest.targets):
            _check_apart(design, axis, other, estimand)
            controls = controls.beside(Features.of_numbers([other.name], [other.centre], other.versions))
        if within is not None:  # a level's mean dose stands for what sets the doses there (Mundlak 1978)
            means = within.effects.means(target.versions(design.batch))
            controls = controls.beside(Features.of_numbers([f"{part.name}[mean]"], [means.mean()], lambda batch: means))
        plain = replace(design, controls=controls, treatments=(part,))
        return replace(context, design=plain, within=None), axis

    key = "doses", design, context.learners.y.identity, context.learners.d.identity
    return [context.work.once((key, part), partial(alone, part)) for part in design.treatments]


def _check_apart(design: Design, axis: Axis, other: Target, estimand: str) -> None:
    """Refuse a second treatment that is a curve of this one, since it could not stay fixed while this one moves."""

    def summarise(batch: Batch) -> Floats:
        values = np.vstack([axis.curves(axis.target.observed(batch), 8), other.values(batch) - other.centre])
        return (values * batch.weights) @ values.T

    products = design.sample.reduce(summarise)
    if products[-1, :-1] @ slopes_from(products[:-1, :-1], products[:-1, -1]) > 0.999 * products[-1, -1]:
        raise InapplicableError(
            f"{other.name!r} follows from {axis.target.name!r}, so one cannot move while the other stays fixed. "
            f"estimand={estimand!r} finds the curve itself: pass only one of them in d=."
        )


@dataclass(frozen=True, eq=False)
class Assignment:
    """How doses were given: their centre and spread given the controls, and the propensity of each mass point."""

    axis: Axis
    centre: Fitted
    spread: Fitted | None  # of the absolute residual, where the controls predict it
    typical: float  # absolute residual
    classes: tuple[int, ...]  # the mass points that have a propensity; -1 is all the other doses
    shares: Floats
    chances: Sequence[Fitted]  # of each class; of two that hold all the rows, only the first's
    extremes: tuple[float, float] = (-np.inf, np.inf)  # of the standardised residuals
    token: object = field(default_factory=object)

    @staticmethod
    def of(context: Context, axis: Axis) -> Assignment:
        return context.work.once(("assignment", axis), partial(_assignment, context, axis))

    def location(self, batch: Batch) -> Floats:
        """Each row's expected dose, on the axis's scale."""
        expected = self.centre.predicted(batch)
        return self.axis.scale(expected) if self.centre.task.target is self.axis.target else expected

    def residual(self, batch: Batch) -> Floats:
        return self.axis.scale(self.axis.target.observed(batch)) - self.location(batch)

    def width(self, batch: Batch) -> Floats:
        if self.spread is None:
            return np.full(batch.size, self.typical)
        return self.spread.held_out(batch).clip(self.typical / _MOST_SPREAD, self.typical * _MOST_SPREAD)

    def odds(self, batch: Batch) -> Floats:
        """(classes, rows): each propensity, relative to its class's share of the rows."""

        def make(batch: Batch) -> Floats:
            chances = [fit.held_out(batch) for fit in self.chances]
            chances += [1 - chances[0]] if len(chances) < len(self.classes) else []
            return np.array(chances).reshape(-1, batch.size) / self.shares[:, None]

        return batch.once(self.token, make)

    def weights(self, batch: Batch) -> Floats:
        """Inverse propensities, which make the rows at each mass point like all the rows."""
        members = _in_classes(self.axis, self.classes, self.axis.target.observed(batch))
        return 1 + (members * (1 / self.odds(batch).clip(1 / _MOST_WEIGHT) - 1)).sum(axis=0)

    def beyond(self, batch: Batch, doses: Floats) -> Floats:
        """For each dose, the weight of the rows that could hardly have had it."""
        location, width, scaled = self.location(batch), self.width(batch), self.axis.scale(doses)[:, None]
        outside = (scaled < location + self.extremes[0] * width) | (scaled > location + self.extremes[1] * width)
        for place, members, odds in zip(
            self.classes, _in_classes(self.axis, self.classes, doses), self.odds(batch), strict=True
        ):
            outside[members] = (odds < 1 / _MOST_WEIGHT) | (outside[members] & (place < 0))
        return outside @ batch.weights


def _in_classes(axis: Axis, classes: Sequence[int], doses: Floats) -> np.ndarray:
    members = axis.members(doses)
    others = members[[place for place in classes if place >= 0]].sum(axis=0) == 0
    return np.concatenate([members, others[None]])[list(classes)]


def _assignment(context: Context, axis: Axis) -> Assignment:
    dose, rows, sample = axis.target, context.design.rows, context.work.sample
    largest = np.sort(np.argsort(-axis.shares, kind="stable")[:_MOST_CLASSES]).tolist()
    classes = [each for each in largest if axis.shares[each] >= _LEAST_SHARE and axis.counts[each] >= _FEWEST_UNITS]
    others = 1 - axis.shares[classes].sum()
    if classes and others >= _LEAST_SHARE and others * axis.units >= _FEWEST_UNITS:
        classes.append(-1)
    classes = classes if len(classes) > 1 else []

    def indicators(batch: Batch) -> Floats:
        return _in_classes(axis, classes, dose.observed(batch)).astype(float)

    counts, masses = sample.reduce(lambda batch: (indicators(batch).sum(axis=1), indicators(batch) @ batch.weights))
    shares = masses / rows

    def indicator(place: int) -> Target:
        return Target(dose.name, lambda batch: indicators(batch)[place : place + 1], shares[place], binary=True)

    targets = list(map(indicator, range(len(classes))))
    # Beside a mass at zero, the centre and the spread are those of the other doses.
    arm = None
    if -1 in classes and not axis.discrete and len(axis.rest) >= 5 * _FEWEST_UNITS:
        arm = Arm(targets[-1], 1.0, int(counts[-1]), "continuous")
    scaled = dose if axis.scale.width is None else Target(dose.name, lambda b: axis.scale(dose.observed(b))[None], 0.0)
    learned = targets[:1] if len(classes) == 2 and counts.sum() == rows else targets
    jobs = [partial(context.fit, "d", scaled, arm), *(partial(context.fit, "d", target) for target in learned)]
    centre, *chances = context.together(jobs)
    found = Assignment(axis, centre, None, 1.0, tuple(classes), shares, chances)
    return _with_extremes(context, _with_spread(context, found, arm))


def _with_spread(context: Context, found: Assignment, arm: Arm | None) -> Assignment:
    task = found.centre.task
    total, mass = task.sample.reduce(lambda b: (task.weights(b) @ np.abs(found.residual(b)), task.weights(b).sum()))
    typical = max(float(total / mass), 1e-12)
    if found.axis.target.binary or (found.axis.discrete and len(found.classes) == len(found.axis.points)):
        return replace(found, typical=typical)
    sizes = Target(found.axis.target.name, lambda batch: np.abs(found.residual(batch))[None], typical)
    spread = replace(context, refold=None).fit("d", sizes, arm)

    def gain(batch: Batch) -> float:
        return float(task.weights(batch) @ ((sizes.values(batch) - typical) ** 2 - spread.residual(batch) ** 2))

    return replace(found, typical=typical, spread=spread if task.sample.reduce(gain) > 0 else None)


def _with_extremes(context: Context, found: Assignment) -> Assignment:
    def summarise(batch: Batch) -> list[Floats]:
        used = (found.centre.task.weights(batch) > 0) & drawn(batch, SURVEYED / context.design.rows)
        return [(found.residual(batch) / found.width(batch))[used]]

    residuals = np.concatenate(context.work.sample.reduce(summarise))
    return replace(found, extremes=(float(residuals.min()), float(residuals.max())))


@dataclass(frozen=True, eq=False)
class Response:
    """The outcome's model given the dose and the controls, which is only read at a low and a high dose."""

    fit: Fitted
    block: Callable[[Batch, Floats], Block]
    doses: Floats
    token: object = field(default_factory=object)

    @staticmethod
    def of(context: Context, axis: Axis, outcome: Target) -> Response:
        features, block = context.work.once(("dosed", axis), partial(_dosed, context, axis))
        context = replace(context, design=replace(context.design, controls=features), keep_models=True)
        sample = axis.sample
        doses = np.quantile(sample, [0.2, 0.8], method="nearest")
        doses = doses if doses[0] < doses[1] else np.array([sample[sample != doses[0]].mean(), doses[0]])
        return Response(context.fit("y", outcome), block, doses)

    def indices(self, batch: Batch) -> Floats:
        """Each row's level, and its change from the low dose to the high one."""

        def make(batch: Batch) -> Floats:
            low, high = (self.fit.held_out_at(batch, self.block(batch, np.full(batch.size, at))) for at in self.doses)
            return np.array([(low + high) / 2 - self.fit.task.target.centre, high - low])

        return batch.once(self.token, make)


def _dosed(context: Context, axis: Axis) -> tuple[Features, Callable[[Batch, Floats], Block]]:
    """The controls with the dose. A linear learner also gets its curves and products, which it could not make."""
    controls, name, learner = context.design.controls, axis.target.name, context.learners.y
    layout, expands = controls.layout, learner.linear or isinstance(learner, Auto)
    crossed = expands and 0 < layout.width <= min(context.design.rows / _ROWS_FOR_A_PRODUCT, _MOST_PRODUCTS)
    centres = np.append(layout.centre, np.zeros(layout.width - len(layout.centre)))[:, None]

    def own(doses: Floats) -> Floats:
        if not expands or axis.target.binary:
            return doses[None]
        return np.concatenate(
            [axis.curves(doses, _PIECES)[varying], *([axis.plain(doses)[None]] if axis.discrete else [])]
        )

    def block(batch: Batch, doses: Floats) -> Block:
        given = controls.block(batch)
        products = [(layout.dense(given) - centres) * axis.scale(doses)] if crossed else []
        return Block(np.concatenate([given.numbers, own(doses), *products]), given.codes)

    varying = np.ptp(axis.curves(axis.sample, _PIECES), axis=1) > 0
    means = own(axis.sample).mean(axis=1)
    products = tuple(f"{name} × {column}" for column, _ in layout.columns) if crossed else ()
    names = (str(name), *(f"{name}[{place}]" for place in range(1, len(means))), *products)
    added = Layout(names, (name,) * len(means) + products, (), np.append(means, np.zeros(len(products))))
    features = replace(
        controls, layout=layout.beside(added), block=lambda batch: block(batch, axis.target.observed(batch))
    )
    return features, block
