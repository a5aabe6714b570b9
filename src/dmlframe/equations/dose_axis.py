"""The values that a numeric treatment takes: its mass points, the curves that fit between them, and its support."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Ints, Mask, powers_of
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import InapplicableError
from dmlframe.design.build import Design
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.survey import drawn

PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 48)  # of a spline; each divides the last, so they share their knots
MOST_POINTS = 25
SURVEYED = 50_000
_FEWEST_BEYOND = 5  # units on each side of a dose or a knot
_STRAYS = 0.1  # the share of rows that may lie off a list of points
_HEAP, _END_SHARE, _INNER_SHARE = 3, 0.01, 0.05  # times a neighbouring value's rows; and shares of all the rows
_GAP = 0.05  # of the doses' range: how far the nearest may be, unless there are few
_NEAR, _THINNING = (
    0.05,
    2.0,
)  # the share of rows at an end; at a limit they reach at most so many times the next as many
_OFFSET = 0.3  # of the step between doses: from there, the slopes of a root at even steps add up to its whole rise
_LEVELS = np.linspace(0.02, 0.98, 49)


@dataclass(frozen=True)
class Scale:
    """A standardised dose. With a `width` it is the inverse hyperbolic sine, a logarithm that allows any sign."""

    origin: float
    width: float | None
    mean: float = 0.0
    spread: float = 1.0

    @staticmethod
    def of(sample: Floats, width: float | None = None, origin: float = 0.0) -> Scale:
        values = Scale(origin, width)(sample)
        return Scale(origin, width, float(values.mean()), float(values.std()) or 1.0)

    @staticmethod
    def evening(sample: Floats) -> Scale:
        """For skewed or long-tailed doses, the scale on which they are closest to normal."""
        plain, quantiles = Scale.of(sample), np.quantile(sample, _LEVELS)
        standard, reach = plain(sample), quantiles[-5] - quantiles[4]
        if not reach or (abs(np.mean(standard**3)) < 1 and np.mean(standard**4) < 6):
            return plain
        options = [(reach * share, origin) for origin in quantiles[[0, 24, -1]] for share in (0.5, 0.2, 0.1, 0.05)]
        fits = [np.corrcoef(Scale(at, width)(quantiles), special.ndtri(_LEVELS))[0, 1] for width, at in options]
        return Scale.of(sample, *options[int(np.argmax(np.round(fits, 9)))])

    def __call__(self, doses: Floats) -> Floats:
        values = doses if self.width is None else np.arcsinh((doses - self.origin) / self.width)
        return (values - self.mean) / self.spread

    def doses(self, scaled: Floats) -> Floats:
        """The inverse."""
        values = self.mean + self.spread * scaled
        return values if self.width is None else self.origin + self.width * np.sinh(values)

    def slope(self, doses: Floats) -> Floats:
        return (
            1 / self.spread / (np.ones(len(doses)) if self.width is None else np.hypot(self.width, doses - self.origin))
        )


class Limit(NamedTuple):
    """An end of the continuous doses with many rows right beside it.

    The average slope rests on the curve's height at that very end, which a spline misses if the curve is steep there.
    """

    end: float
    sign: int  # of the way into the doses
    gap: float  # from the last dose to where the root starts

    def root(self, doses: Floats, derivative: bool) -> Floats:
        """The square root of the distance from it, or its derivative."""
        distance = self.sign * (doses - self.end)
        root = np.sqrt(distance.clip(0) + self.gap)
        return 0.5 * self.sign * (distance >= 0) / root if derivative else root


@dataclass(frozen=True, eq=False)
class Axis:
    """The doses that one treatment takes, and the spline through them.

    A unit here is a row, or all the rows of one cluster that have the same dose.
    """

    target: Target
    points: Floats  # doses that many rows share, each of which gets a mean of its own
    shares: Floats  # of the rows, at each
    counts: Ints  # of the units, at each
    rest: Floats  # the dose of every other unit, sorted
    discrete: bool  # whether the rest are only strays
    tolerance: float  # within which two doses are the same
    units: float  # in the whole design
    plain: Scale
    scale: Scale
    knots: Floats  # on that scale
    places: Ints  # each knot's number among those of the finest spline

    @staticmethod
    def of(design: Design, target: Target) -> Axis:
        values, rows, units = _tally(design, target)
        if len(values) < 2:
            raise InapplicableError(
                f"All but a very few rows have {target.name!r} = {values[0]:g}, which leaves no curve to draw. "
                "Use estimand='coef', or fit the rows that could have had another dose."
            )
        discrete, heaped = _mass_points(rows, units)
        rest = values[~heaped].repeat(units[~heaped])
        sample = values.repeat(units) if discrete else rest
        scale = Scale.of(sample) if discrete else Scale.evening(sample)
        total = (design.counted or design.rows) * units.sum() / rows.sum()
        finest = PIECES[-1]
        places = np.arange(0) if discrete else np.arange(1, finest) if total > 5000 else np.arange(2, finest, 2)
        knots = _spaced(sample, scale, places / finest)
        inside = np.minimum(rest.searchsorted(knots), len(rest) - rest.searchsorted(knots, "right")) >= _FEWEST_BEYOND
        return Axis(
            target, values[heaped], rows[heaped] / rows.sum(), units[heaped], rest, discrete, _tolerance(values),
            float(total), Scale.of(sample), scale, scale(knots[inside]), places[inside],
        )  # fmt: skip

    @property
    def sample(self) -> Floats:
        """The dose of every surveyed unit."""
        return np.concatenate([self.points.repeat(self.counts), self.rest])

    @property
    def ends(self) -> Mask:
        """The mass points that lie beyond all of a continuous treatment's other doses, as a mass at zero does."""
        if self.discrete:
            return np.zeros(len(self.points), bool)
        return (self.points < self.rest[0]) | (self.points > self.rest[-1])

    @property
    def limits(self) -> tuple[Limit, ...]:
        """The ends at which the doses stop short, and do not thin out."""
        count, found = max(round(_NEAR * len(self.rest)), FEWEST_IN_ARM), []
        for sign in (1, -1) if not self.discrete and len(self.rest) >= 10 * count else ():
            distances = np.abs(self.rest[::sign] - self.rest[::sign][0])
            reach = float(distances[count])
            if 0 < reach <= _THINNING * (distances[2 * count] - reach):
                step = 0 if distances[1] else float(distances[distances > 0][0])  # of doses that were rounded
                found.append(Limit(float(self.rest[::sign][0]), sign, _OFFSET * max(reach / count, step)))
        return tuple(found)

    def inner(self, doses: Floats) -> Mask:
        """Which doses are not in a mass at an end."""
        return self.members(doses)[self.ends].sum(axis=0) == 0

    def members(self, doses: Floats) -> Mask:
        """(points, doses): which dose is at which mass point."""
        return np.abs(doses - self.points[:, None]) <= self.tolerance

    def curves(self, doses: Floats, pieces: int, derivative: bool = False, spare: int = 0) -> Floats:
        """An indicator of each mass point, and a quadratic spline for the other doses; or their derivatives on the
        continuous part. After them come so many `spare` rows, which the caller fills, so that nothing is copied.
        """
        members = self.members(doses)
        whole = [powers(self.scale, doses, 1 if self.discrete else 3, derivative)] if len(self.rest) else []
        if whole and self.scale.width is not None:  # so that a line or a parabola in the dose itself is still exact
            whole.append(powers(self.plain, doses, 2, derivative)[1:])
        first = len(members) + sum(map(len, whole))
        last = first + np.count_nonzero(self.knots_of(pieces))
        out = np.empty((last + spare, len(doses)))
        np.concatenate([members * (not derivative), *whole], out=out[:first])
        self.hinges(doses, pieces, derivative, out[first:last])
        if len(members) and not derivative:
            out[len(members) : last] *= ~members.any(axis=0)
        return out

    def columns(self, pieces: int) -> Ints:
        """Where the curves of a coarser spline lie among those of the finest."""
        first = len(self.curves(np.empty(0), 1))
        return np.concatenate([np.arange(first), first + np.flatnonzero(self.knots_of(pieces))])

    @property
    def past_a_parabola(self) -> Ints:
        """Where the curves of one piece lie that a parabola in the dose itself does not need."""
        return len(self.points) + np.array([3] if self.scale.width is None else [1, 2, 3])

    def knots_of(self, pieces: int) -> Mask:
        """Which of the knots a spline has."""
        return self.places % (PIECES[-1] // pieces) == 0

    def hinges(self, doses: Floats, pieces: int, derivative: bool, out: Floats | None = None) -> Floats:
        """The squared distance past each knot. They open away from the middle, to be far from collinear."""
        knots, scaled, zeros = self.knots[self.knots_of(pieces)], self.scale(doses), np.zeros(len(doses))
        out = np.empty((len(knots), len(doses))) if out is None else out
        slopes = 2 * self.scale.slope(doses) if derivative else None
        for past, knot in zip(out, knots.tolist(), strict=True):  # a row at a time stays in the cache
            np.subtract(scaled, knot, out=past)
            (np.minimum if knot < 0 else np.maximum)(past, zeros, out=past)
            past *= past if slopes is None else slopes
        return out

    def snapped(self, dose: float) -> float:
        """The mass point that a dose stands for, as 9.99 does for its value in single precision; or else the dose."""
        near = np.abs(self.points - dose) <= max(self.tolerance, 1e-7 * abs(dose))
        return float(self.points[near][0]) if near.any() else dose

    def objection(self, dose: float) -> str | None:
        """Why the doses that were given cannot support this one."""
        name, rest, at = self.target.name, self.rest, self.members(np.array([dose]))[:, 0]
        if at.any():
            return None if self.counts[at][0] >= FEWEST_IN_ARM else self._few(dose, int(self.counts[at][0]))
        if self.discrete:
            if count := np.count_nonzero(np.abs(rest - dose) <= self.tolerance):
                return self._few(dose, int(count))
            nearest = " and ".join(
                f"{each:g}" for each in np.sort(self.points[np.abs(self.points - dose).argsort()[:2]])
            )
            return f"No row has {name!r} = {dose:g}: it takes only a few values, of which the nearest are {nearest}."
        if len(rest) < 2 * _FEWEST_BEYOND:
            return f"Too few rows or clusters have a value of {name!r} near {dose:g} to draw a curve through."
        low, high = rest[_FEWEST_BEYOND - 1], rest[-_FEWEST_BEYOND]
        if not low <= dose <= high:
            points = "".join(f" and at {each:g}" for each in self.points[self.ends])
            return f"The data support {name!r} from {low:.4g} to {high:.4g}{points}, but not at {dose:g}."
        after = int(rest.searchsorted(dose))
        ends = rest[[max(after - 1, 0), after]]
        reach = max(_GAP, 20 / len(rest)) * np.ptp(self.scale(self.usual))
        if np.abs(self.scale(ends) - self.scale(np.array([dose]))).min() > reach:
            return f"No rows have {name!r} near {dose:g}, which lies in a gap from {ends[0]:.4g} to {ends[1]:.4g}."
        return None

    def _few(self, dose: float, count: int) -> str:
        return f"Too few rows or clusters have {self.target.name!r} = {dose:g}: {count}. A mean needs {FEWEST_IN_ARM}."

    @property
    def usual(self) -> Floats:
        """The ends of the continuous doses, less 5% on each side."""
        skipped = min(max(len(self.rest) // 20, FEWEST_IN_ARM), (len(self.rest) - 1) // 3)
        return self.rest[[skipped, -1 - skipped]]


def powers(scale: Scale, doses: Floats, degree: int, derivative: bool) -> Floats:
    """The scaled dose to the powers 0 to `degree`, or their derivatives in the dose."""
    out = powers_of(scale(doses), degree)
    return np.arange(degree + 1)[:, None] * np.roll(out, 1, axis=0) * scale.slope(doses) if derivative else out


def _spaced(sample: Floats, scale: Scale, steps: Floats) -> Floats:
    """Knots as dense as the square root of the doses' density. At equal quantiles, a long tail would be one piece."""
    levels = np.linspace(0, 1, 41)
    lengths = np.append(0, np.sqrt(np.diff(scale(np.quantile(sample, levels))).clip(0)).cumsum())
    return np.quantile(sample, np.interp(steps * lengths[-1], lengths, levels), method="lower")


def _tolerance(values: Floats) -> float:
    """Sums such as 0.1 + 0.2 miss a price point by their rounding."""
    return 1e-12 * float(np.abs(values).max())


def _tally(design: Design, target: Target) -> tuple[Floats, Ints, Ints]:
    """The distinct doses in a hashed sample, with the rows and the units that have each."""
    share = SURVEYED / design.rows

    def summarise(batch: Batch) -> list[tuple[Any, Any]]:
        rows = drawn(batch, share) if share < 1 else slice(None)
        return [(target.observed(batch)[rows], batch.clusters[:, rows])]

    doses, clusters = (np.concatenate(part, axis=-1) for part in zip(*design.sample.reduce(summarise), strict=True))
    order = doses.argsort()
    new = np.append(True, np.diff(doses[order]) > _tolerance(doses))
    place = new.cumsum() - 1
    units = rows = np.bincount(place)
    for ids in clusters[:, order]:
        _, first = np.unique(ids + place.astype(np.uint64), return_index=True)
        units = np.minimum(units, np.bincount(place[first], minlength=len(rows)).clip(1))
    return doses[order][new], rows, units


def _mass_points(rows: Ints, units: Ints) -> tuple[bool, Mask]:
    """Whether the treatment is a short list of values, and which values are mass points."""
    common = units >= FEWEST_IN_ARM
    if len(rows) <= 3:
        return True, np.ones(len(rows), bool)
    if 2 <= common.sum() <= MOST_POINTS and rows[~common].sum() <= _STRAYS * (rows.sum() - rows.max()):
        return True, common
    beside = np.minimum(np.append(units[1], units[:-1]), np.append(units[1:], units[-2]))
    least = np.concatenate([[_END_SHARE], np.full(len(rows) - 2, _INNER_SHARE), [_END_SHARE]])
    return False, common & (units >= _HEAP * beside) & (rows >= least * rows.sum())
