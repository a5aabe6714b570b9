"""What a survey shows that changes how a result is to be read."""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.design.roles import Name
from dmlframe.design.survey import Survey

_FEW_DOSES = 10
_RELATED = 3.0  # a z statistic


def dose_levels(survey: Survey) -> dict[Name, tuple[float, ...]]:
    """The values of each numeric treatment that has only a few."""
    found = {}
    for part in survey.design.treatments:
        if part.name in survey.design.schema.numbers:
            (target,) = part.targets
            values = (0.0, 1.0) if target.binary else _few(target.values(survey.batch))
            if len(values) <= _FEW_DOSES:
                found[part.name] = tuple(target.offset + target.scale * value for value in values)
    return found


def _few(values: Floats) -> list[float]:
    """The distinct values; for a continuous treatment, only enough of them to show that they are many."""
    first = set(values[: 2 * _FEW_DOSES].tolist())
    return sorted(first) if len(first) > _FEW_DOSES else np.unique(values).tolist()


def missing_confounders(survey: Survey) -> tuple[str, ...]:
    """A note for each control with a flag for missing values that, where known, goes with treatment and outcome."""
    design, batch, notes = survey.design, survey.batch, []
    if design.schema.missing != "indicator":
        return ()
    layout, block = design.controls.layout, batch.controls
    values = np.array([target.values(batch) for target in design.targets])
    outcomes = len(design.outcomes)
    for name in design.schema.roles.x:
        if f"{name}[missing]" in layout.names and str(name) in layout.names:
            known = block.numbers[layout.names.index(f"{name}[missing]")] == 0
            columns = block.numbers[[layout.names.index(str(name))]]
        elif name in layout.sources[len(layout.names) :]:
            row = layout.sources[len(layout.names) :].index(name)
            if layout.levels[row][-1] != design.schema.level_names(name)[-1]:
                continue
            known = block.codes[row] != len(layout.levels[row]) - 1
            columns = (block.codes[row] == np.bincount(block.codes[row, known]).argsort()[-5:, None]).astype(float)
        else:
            continue
        if known.sum() < 20 or known.mean() > 0.99:
            continue
        control, targets = (each[:, known] - each[:, known].mean(axis=1, keepdims=True) for each in (columns, values))
        targets[:outcomes] -= (
            np.linalg.lstsq(targets[outcomes:].T, targets[:outcomes].T, rcond=None)[0].T @ targets[outcomes:]
        )
        related = (np.abs(targets @ control.T) > _RELATED * np.sqrt(targets**2 @ control.T**2)).any(axis=1)
        if related[:outcomes].any() and related[outcomes:].any():
            notes.append(
                f"{name!r} is a confounder, and {1 - known.mean():.0%} of the rows lack it. A flag cannot hold it "
                "fixed there, so the estimate may be biased. Compare it with missing='drop'."
            )
    return tuple(notes)
