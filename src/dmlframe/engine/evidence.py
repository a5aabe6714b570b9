"""What a fit keeps for later questions. In memory that is arrays alone, so that its models and controls can go."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from dmlframe.core.batches import Batch, bare_batch
from dmlframe.core.samples import Resident
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.solving import Solved
from dmlframe.equations.base import Equation
from dmlframe.equations.propensity import Propensity
from dmlframe.results.values import Evidence, Repeat


def kept(prepared: Prepared, solved: dict[Equation, Solved]) -> dict[Equation, Solved]:
    """The solved equations with what each offers."""
    design, values_of = prepared.design, cache(prepared.design.joined)

    def keep(equation: Equation) -> Solved:
        if not isinstance(repeat := solved[equation], Repeat):
            return repeat
        own = [equation.offers(repeat.solution.root, j) for j in range(len(equation.labels))]
        repeat = replace(repeat, offers=[_about_rows(prepared, equation, j, each) | each for j, each in enumerate(own)])
        repeat = repeat if (names := prepared.plan.only_offers) is None else _with_only(repeat, names)
        return repeat if design.sample.resident is None else repeat.holding(values_of)

    return dict(zip(solved, design.sample.each(keep, list(solved)), strict=True))


def _with_only(repeat: Repeat, names: tuple[str, ...]) -> Repeat:
    """Without the arrays that only intervals and diagnostics read, which are most of them."""
    root = repeat.solution.root
    root = root._replace(score=replace(root.score, leverage=None, noise=None))
    offers = [{name: each[name] for name in names if name in each} for each in repeat.offers]
    return replace(repeat, solution=repeat.solution._replace(root=root), offers=offers)


def _about_rows(prepared: Prepared, equation: Equation, j: int, offers: Mapping[str, Any]) -> dict[str, Any]:
    """What `balance` and `predictions` need beside an equation's own offers, and cannot read from the frame again.

    - `schema`, `encoding`: how the controls were read.
    - `y_reference`, `y_arm`, `d_reference`, `d_arm`, or else `y_predicted` and the like: the columns of `predictions`.
    - `reference_chances`: the reference arm's propensity, where there are more than two arms.
    """
    design, fits = prepared.design, equation.fits
    if not fits and "weights" not in offers:
        return {}
    found: dict[str, Any] = {"schema": design.schema, "encoding": design.encoding}
    if "partialled" in offers and "riesz" in offers:
        return found | _about_regression(prepared, equation.labels[j])
    if "modelled" not in offers:
        for role, own in fits.items():  # a model of anything but the column itself would be misread
            if len(own) == 1 and own[0].task.arm is None and own[0].task.target in design.targets:
                found[f"{role}_predicted"] = own[0].predicted
        return found
    names = ("reference", "arm") if len(equation.arms or ()) != 1 else ("arm", "arm")
    for role in "yd" if "z" in fits else "y":
        for side, fit in zip(offers["modelled"], fits.get(role, ()), strict=False):
            found[f"{role}_{names[side]}"] = fit.predicted
    if "z" not in fits and len(fits.get("d", ())) > 1:
        propensity = Propensity(design.treatments[0], fits["d"], 0.0)
        found["reference_chances"] = lambda batch: propensity.unclipped(batch)[0].copy()
    return found


def _about_regression(prepared: Prepared, labels: Mapping[str, Any]) -> dict[str, Any]:
    """The offers of one coefficient, which describe its columns as they were before any effects were swept out.

    - `taken`, `offered`: who is in the two arms of the treatment, and of the instrument. `sides` says whose each is.
    - `assigned`, `centre`: the one column that was set from outside, if there is one, and its mean.
    - `dose`: its values, if it is continuous and the rows may have come from a stream.
    """
    design = prepared.design
    assigned = treatment = next(each for each in design.treatments if each.name == labels["term"])
    parts = {"taken": (treatment, 1 + treatment.contrasts.index(labels["contrast"]))}
    if single := [len(each.targets) for each in design.instruments] == [1]:
        parts["offered"] = (assigned := design.instruments[0], 1)
    parts = {name: (part, arm) for name, (part, arm) in parts.items() if part.arms}
    found: dict[str, Any] = {name: partial(part.members, (0, arm)) for name, (part, arm) in parts.items()}
    found["sides"] = {part.name: name for name, (part, _) in parts.items()}
    if single or not design.schema.roles.z:
        found |= {"assigned": assigned.name, "centre": assigned.targets[0].centre}
        if not assigned.arms and (design.sample.resident is None or prepared.within):
            found["dose"] = assigned.values
    return found


class _Gathered(Resident[Batch]):
    """A stream's rows that the fit had to gather. No frame holds their controls, so they stay, but not in a pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, ([replace(each, controls=each.instruments) for each in self.batches], self.workers)


def evidence_of(prepared: Prepared, streamed: bool) -> Evidence:
    """What all the estimates of a group share."""
    design, sample, doses = prepared.design, prepared.design.sample, {}
    if isinstance(sample, Resident):
        names = ["weights", "ids", "clusters", "positions", *(["counts"] if design.counted else [])]
        batch = bare_batch(*(design.joined(attrgetter(name)) for name in names))
        arms = [design.joined(part.arm) for part in design.treatments + design.instruments if part.arms]
        sample = Resident([replace(batch, targets=np.array(arms, float).reshape(-1, batch.size))], sample.workers)
        if streamed:
            sample = _Gathered([replace(sample.batches[0], controls=design.batch.controls)], sample.workers)
        # Under fixed effects these are the swept values, so that a treatment has to vary within the effects.
        for part in prepared.fitted.treatments:
            doses[part.name] = {each.name: design.joined(each.values) for each in part.targets if not each.binary}
    width, effects = design.controls.layout.width, prepared.within.effects if prepared.within else None
    evidence = Evidence(sample, design.schema.roles, prepared.census, design.dropped, width, effects, doses)
    if isinstance(sample, Resident):
        return evidence
    clusters = tuple(keyed.ids for keyed in design.clusters)
    return replace(evidence, assigned=design.treatments + design.instruments, clusters=clusters)
