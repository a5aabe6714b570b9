"""An encoding and the built-in learners' fits as steps. Each function gives the place of the value that it wrote.

Effects are never a 0/1 target, so no model here is logistic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import DMLError
from dmlframe.design.encoding import Encoding
from dmlframe.design.raw import Schema
from dmlframe.learners import boosting, terms
from dmlframe.learners.adaptive import Spline
from dmlframe.learners.binning import Bins
from dmlframe.learners.dictionary import Bases, Curves, Dictionary
from dmlframe.learners.forest import Groves
from dmlframe.learners.kernel_ridge import Smoothed, kernel_length
from dmlframe.learners.linear_model import LinearModel
from dmlframe.learners.neural import Perceptron
from dmlframe.learners.rows import Constant, Predictor, RowModel
from dmlframe.learners.spline import Expanded
from dmlframe.learners.task import Fitted, Sum
from dmlframe.learners.tree_ensemble import Grove
from dmlframe.saving import steps
from dmlframe.saving.inputs import Input
from dmlframe.saving.programs import Builder
from dmlframe.saving.steps import Between, Clipped, Lookup, Scaled
from dmlframe.saving.trees import Trees


@dataclass(frozen=True)
class Columns:
    """A program in the making, with the places of a block's variables. An unseen level has the code `sizes[j]`."""

    builder: Builder
    numbers: list[int]
    codes: list[int]
    sizes: Ints
    centre: Floats
    shared: dict[Any, list[int]] = field(default_factory=dict)  # what several folds' models are built on

    def add(self, kind: Any, place: int, *numbers: float) -> int:
        return self.builder.add(kind((place,), *map(float, numbers)))

    def by_level(self, category: int, table: Floats) -> int:
        return self.builder.add(Lookup((self.codes[category],), np.array(table, float)))

    def indicator(self, category: int, level: int) -> int:
        return self.add(Between, self.codes[category], level - 1, level)


def encoded(inputs: Sequence[Input], schema: Schema, encoding: Encoding) -> Columns:
    """Start a program with the encoding of a fit's columns. Missing and unseen values count as average."""
    builder, layout = Builder(len(inputs)), encoding.layout
    places = {each.name: place for place, each in enumerate(inputs)}

    def recoded(name: Any, by_code: np.ndarray) -> int:
        """`by_code` has an entry for each of the schema's labels, then for a gap, and last for an unseen level."""
        known = {label: code for code, label in enumerate(schema.values[name].labels)}
        gap = len(known) if schema.missing == "indicator" else -1
        codes = [*(known.get(label, -1) for label in inputs[places[name]].labels), gap, -1]
        return builder.add(Lookup((places[name],), by_code[codes].astype(float)))

    numbers = []
    for row, (name, mean) in enumerate(zip(layout.sources, layout.centre.tolist(), strict=False)):
        number = None if isinstance(encoding.numbers, slice) else encoding.numbers[row]
        if number is not None and number.by_code is not None:
            numbers.append(recoded(name, number.by_code))
        else:
            own = (places[name],)
            numbers.append(builder.add(steps.Missing(own) if number and number.flag else steps.Filled(own, mean)))
    categories = zip(layout.sources[len(numbers) :], encoding.categories, layout.sizes, strict=True)
    codes = [recoded(name, np.where(new < 0, size, new)) for name, (_, new), size in categories]
    return Columns(builder, numbers, codes, layout.sizes, layout.centre)


def mean_of_folds(columns: Columns, fit: Fitted, label: str) -> int:
    """`label` names the learner, should it be another library's."""
    return columns.builder.total((1 / fit.task.folds.count, each) for each in each_fold(columns, fit, label))


def each_fold(columns: Columns, fit: Fitted, label: str) -> list[int]:
    return [_fitted(columns, fit, fold, label) for fold in range(fit.task.folds.count)]


def _fitted(columns: Columns, fit: Fitted, fold: int, label: str) -> int:
    if isinstance(fit, Sum):
        parts = ((weight, _fitted(columns, part, fold, label)) for weight, part in fit.parts)
        return columns.builder.total(parts, fit.constant)
    if isinstance(fit, LinearModel):
        return _linear(columns, fit.coefs[fold])
    if isinstance(fit, Expanded):
        numbers, centre = columns.numbers + _dictionary(columns, fit.dictionary), fit.model.task.features.layout.centre
        return _linear(replace(columns, numbers=numbers, centre=centre), fit.model.coefs[fold])
    predictor = fit.predictors[fold] if isinstance(fit, RowModel) else _WithRows(fit, fold, label)
    return _predictor(columns, predictor, label)


def _predictor(columns: Columns, model: Predictor, label: str) -> int:
    builder = columns.builder
    match model:
        case Constant():
            return builder.total((), model.value)
        case Spline():
            surface = _terms(columns, _spline_columns(columns, model), *model.surface)
            return columns.add(Clipped, surface, *model.reach)
        case Smoothed():
            own, count = _spline_columns(columns, model.spline), len(model.terms)
            read = tuple(own[column] for column in model.columns)
            kernels = builder.add(steps.Radial(read, model.centres, model.coefs[count:], kernel_length(len(read))))
            surface = builder.total([(1, _terms(columns, own, model.terms, model.coefs[:count])), (1, kernels)])
            return columns.add(Clipped, surface, *model.spline.reach)
        case boosting.Trees():
            return builder.total([(1, grove_total(columns, model.bins, [model.grove]))], model.base)
        case boosting.Continued():
            start = [] if model.start is None else [_fitted(columns, model.start, model.fold, label)]
            return builder.total((1, each) for each in (_predictor(columns, model.trees, label), *start))
        case Groves():
            return builder.total([(1 / sum(map(len, model.groves)), grove_total(columns, model.bins, model.groves))])
        case Perceptron():
            return _network(columns, model)
    read = (*columns.numbers, *columns.codes)
    return builder.add(steps.Foreign(read, columns.sizes, steps.Borrowed(label, model)))


@dataclass(frozen=True)
class _WithRows:
    """One fold of a caller's own kind of fit, which cannot be parted from its task."""

    fit: Fitted
    fold: int
    label: str

    def __call__(self, block: Block) -> Floats:
        return self.fit.predict(block, np.full(block.numbers.shape[1], self.fold, np.int32))

    def __reduce__(self) -> Any:
        raise DMLError(f"A fit of {self.label} holds its rows, so it cannot be stored. Use a scikit-learn estimator.")


def _linear(columns: Columns, coefs: Floats) -> int:
    slopes, *tables = np.split(coefs[1:], np.cumsum([len(columns.numbers), *columns.sizes])[:-1])
    lines = zip(slopes, columns.numbers, columns.centre, strict=True)
    parts = [(slope, columns.add(Scaled, place, centre)) for slope, place, centre in lines if slope]
    parts += [(1, columns.by_level(row, np.append(table, 0))) for row, table in enumerate(tables) if table.any()]
    return columns.builder.total(parts, coefs[0])


def _bases(columns: Columns, bases: Bases) -> list[int]:
    if bases in columns.shared:
        return columns.shared[bases]
    builder = columns.builder
    out = [columns.add(Scaled, *each) for each in zip(columns.numbers, bases.mean, bases.spread, strict=True)]
    for row, quantiles, scores in bases.scored:
        coefs = np.array([[0, *np.diff(scores) / np.diff(quantiles), 0], [scores[0], *scores]])
        out.append(builder.add(steps.Piecewise((out[row],), quantiles, coefs)))
    for row, level, share in bases.levels:
        out.append(columns.add(Scaled, columns.indicator(row, level), share, (share * (1 - share)) ** 0.5))
    for index in bases.indices:
        assert isinstance(index, partial)
        out.append(_linear(columns, index.keywords["coefs"]))
    for left, right in bases.mixed:
        out += [builder.total([(1, out[left]), (sign, out[right])]) for sign in (1, -1)]
        out.append(builder.product([out[left], out[right]]))
    return columns.shared.setdefault(bases, out)


def _dictionary(columns: Columns, dictionary: Dictionary) -> list[int]:
    bases, builder, out = _bases(columns, dictionary.bases), columns.builder, []
    for part in dictionary.parts:
        if not isinstance(part, Curves):
            out += [builder.product([bases[each] for each in factors]) for factors in part.factors.T]
            continue
        for base, power, knot in zip(part.base, part.power, part.knot, strict=True):
            ends = (knot, np.inf) if knot > -1e-9 else (-np.inf, knot)
            out.append(builder.product([bases[base]] * power) if power else columns.add(Clipped, bases[base], *ends))
    if dictionary.limits is None:
        return out
    return [columns.add(Clipped, *each) for each in zip(out, *dictionary.limits[..., 0], strict=True)]


def _spline_columns(columns: Columns, spline: Spline) -> list[int]:
    limited = zip(_bases(columns, spline.bases), *spline.limits[..., 0], strict=True)
    out = [columns.add(Clipped, *each) for each in limited]
    for left, right, factors in spline.mixes:
        parts = out[left], out[right], columns.builder.product([out[left], out[right]])
        out.append(columns.builder.total(zip(factors, parts, strict=True)))
    return out


def _terms(columns: Columns, places: list[int], products: Sequence[terms.Term], coefs: Floats) -> int:
    def factor(column: int, shape: int, knot: float) -> int:
        if shape in (terms.ABOVE, terms.BELOW):
            return columns.add(Between, places[column], *((knot, np.inf) if shape == terms.ABOVE else (-np.inf, knot)))
        if shape == terms.LINE:
            return places[column]
        return columns.add(Clipped, columns.add(Scaled, places[column], knot, 1 if shape == terms.RISE else -1), 0)

    made = (columns.builder.product([factor(*each) for each in term]) for term in products)
    return columns.builder.total(zip(coefs, made, strict=True))


def grove_total(columns: Columns, bins: Bins, groves: Sequence[Grove]) -> int:
    """The sum of all the trees. Leaves keep seven digits, which halves a file."""
    parts = []
    for grove in groves:
        trees = Trees.of_grove(columns.numbers + columns.codes, bins, grove)
        unit = float(np.abs(trees.leaves).max(initial=0)) or 1.0
        short = replace(trees, leaves=(trees.leaves / unit).astype(np.float32).astype(float))
        parts.append((unit, columns.builder.add(short)))
    return columns.builder.total(parts)


def _network(columns: Columns, model: Perceptron) -> int:
    scales = zip(columns.numbers, model.centre[:, 0], 2 * model.spread[:, 0], strict=True)
    read = [columns.builder.total([(2, columns.add(steps.Arcsinh, columns.add(Scaled, *each)))]) for each in scales]
    read += [columns.indicator(row, level) for row, size in enumerate(columns.sizes) for level in range(size)]
    weights = tuple(each.T.astype(float, order="C") for each in model.network.coefs_)
    biases = tuple(each.astype(float) for each in model.network.intercepts_)
    network = columns.builder.add(steps.Network(tuple(read), weights, biases))
    return columns.builder.total([(model.unit, network)], model.mean)
