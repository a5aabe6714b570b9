"""What a fit keeps for later questions. In memory that is arrays alone, so that its models and controls can go."""

from __future__ import annotations

import functools
from dataclasses import replace
from operator import attrgetter

import numpy as np

from dmlframe.core.batches import bare_batch
from dmlframe.core.samples import Resident
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.solving import Solved
from dmlframe.equations.base import Equation
from dmlframe.results.values import Evidence, Repeat


def kept(prepared: Prepared, solved: dict[Equation, Solved]) -> dict[Equation, Solved]:
    """The solved equations with what each offers."""
    design, values_of = prepared.design, functools.cache(prepared.design.joined)

    def keep(equation: Equation) -> Solved:
        if not isinstance(repeat := solved[equation], Repeat):
            return repeat
        repeat = replace(repeat, offers=[equation.offers(repeat.solution.root, j) for j in range(len(equation.labels))])
        return repeat if design.sample.resident is None else repeat.holding(values_of)

    return dict(zip(solved, design.sample.each(keep, list(solved)), strict=True))


def evidence_of(prepared: Prepared) -> Evidence:
    """What all the estimates of a group share."""
    design, sample, doses = prepared.design, prepared.design.sample, {}
    if isinstance(sample, Resident):
        names = ["weights", "ids", "clusters", "positions", *(["counts"] if design.counted else [])]
        batch = bare_batch(*(design.joined(attrgetter(name)) for name in names))
        arms = [design.joined(part.arm) for part in design.treatments + design.instruments if part.arms]
        sample = Resident([replace(batch, targets=np.array(arms, float).reshape(-1, batch.size))], sample.workers)
        # Under fixed effects these are the swept values, so that a treatment has to vary within the effects.
        for part in prepared.fitted.treatments:
            doses[part.name] = {each.name: design.joined(each.values) for each in part.targets if not each.binary}
    width, effects = design.controls.layout.width, prepared.within.effects if prepared.within else None
    return Evidence(sample, design.schema.roles, prepared.census, design.dropped, width, effects, doses)
