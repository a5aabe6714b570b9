"""From the fitted models of a CATE or a policy to a `Scorer`: its inputs, its groups, and what to warn of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Block
from dmlframe.design.roles import Name
from dmlframe.effects.modifiers import Modifiers
from dmlframe.results.values import Results
from dmlframe.saving import export
from dmlframe.saving.drift import Watch, rounded_out
from dmlframe.saving.export import Columns
from dmlframe.saving.inputs import Input, Key, holds
from dmlframe.saving.scoring import Part, Predictor, Scorer

_NOTICEABLE = 0.02  # the share of the predictions' variance that a column must move in order to matter
_TRIED = 400  # rows on which that is measured


class ModelToStore(NamedTuple):
    """One fitted model, on its way into a scorer."""

    group: int
    stem: str
    modifiers: Modifiers
    predictor: Callable[[Columns], Predictor]  # finishes a program that has encoded the columns
    on_block: Callable[[Block], Floats]  # its prediction, by which to tell the columns that matter


def scorer_of(results: Results, on: Sequence[Name], stems: Sequence[str], fits: Sequence[ModelToStore]) -> Scorer:
    """It keeps only the labels that some model was fitted on, and the keys of the groups that have one."""
    inputs = tuple(_input(results, name, [fit.modifiers for fit in fits]) for name in on)
    groups = {group: place for place, group in enumerate(dict.fromkeys(fit.group for fit in fits))}
    parts = []
    for fit in fits:
        columns = export.encoded(inputs, fit.modifiers.schema, fit.modifiers.encoding)
        parts.append(Part(groups[fit.group], fit.stem, fit.predictor(columns)))
    read, moved = set().union(*(part.predictor.program.reads for part in parts)), _mattering(fits, on)
    watches = (_watch(place, inputs[place], fits, on[place] in moved) for place in sorted(read))
    return Scorer(inputs, tuple(watches), keys_of(results, list(groups)), tuple(dict.fromkeys(stems)), tuple(parts))


def keys_of(results: Results, groups: Sequence[int]) -> tuple[Key, ...]:
    places = pl.Series(groups, dtype=pl.Int64)
    return tuple(Key.of(name, results.groups.key_series(name).gather(places)) for name in results.groups.by)


def _input(results: Results, name: Name, fitted: Sequence[Modifiers]) -> Input:
    dtype = fitted[0].schema.values[name].dtype if fitted else results.source.dtype(name)
    assert dtype is not None
    # A column with one level leaves no variable, so its label need not be stored.
    seen = (each.layout.originals[name].labels for each in fitted if name in each.layout.sources)
    labels = sorted({label for own in seen for label in own if label is not None})
    return Input(name, holds(dtype) or "numbers", tuple(labels))


def _mattering(fits: Sequence[ModelToStore], on: Sequence[Name]) -> set[Name]:
    """The columns whose values, taken from other rows, would change some model's predictions noticeably."""
    found: set[Name] = set()
    for fit in fits:
        modifiers = fit.modifiers
        if not (untried := [name for name in on if name not in found and name in modifiers.layout.sources]):
            continue
        rows = modifiers.some_rows(_TRIED)
        before = fit.on_block(modifiers.block.take(rows))
        for name in untried:
            change = fit.on_block(modifiers.mixed([name], np.roll(rows, 1), rows)) - before
            if np.mean(change**2) / 2 > _NOTICEABLE * before.var():
                found.add(name)
    return found


def _watch(place: int, column: Input, fits: Sequence[ModelToStore], matters: bool) -> Watch:
    fitted = {fit.group: fit.modifiers for fit in fits if column.name in fit.modifiers.layout.sources}
    rows, missing, rare, low, high = np.array([each.spreads[column.name] for each in fitted.values()]).T
    counts = (int(each.sum()) for each in (rows, missing, rare))
    return Watch(place, matters, *counts, *rounded_out(float(low.min()), float(high.max())))  # type: ignore[call-arg]
