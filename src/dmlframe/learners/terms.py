"""Products of lines, hinges and steps, and the surface that is a sum of them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask

LINE, RISE, FALL, ABOVE, BELOW = range(5)  # the column itself; hinges that start at a knot or end there; steps
_MIRRORS = {RISE: FALL, FALL: RISE, ABOVE: BELOW, BELOW: ABOVE}


class Factor(NamedTuple):
    column: int
    shape: int = LINE
    knot: float = 0.0

    @property
    def mirrored(self) -> Factor:
        return Factor(self.column, _MIRRORS.get(self.shape, LINE), self.knot)

    def values(self, columns: Floats) -> Floats:
        x = columns[self.column]
        if self.shape == LINE:
            return x
        if self.shape >= ABOVE:
            return (x > self.knot if self.shape == ABOVE else x <= self.knot).astype(np.float64)
        return np.maximum(x - self.knot if self.shape == RISE else self.knot - x, 0.0)


Term = tuple[Factor, ...]  # in order; the constant has none


def times(term: Term, factor: Factor) -> Term:
    return tuple(sorted((*term, factor)))


def without(term: Term, place: int) -> Term:
    return term[:place] + term[place + 1 :]


class TermValues(dict[Term, Floats]):
    """The values of terms on some rows, each worked out when it is first asked for."""

    def __init__(self, columns: Floats) -> None:
        super().__init__({(): np.ones(columns.shape[1])})
        self.columns = columns

    def __missing__(self, term: Term) -> Floats:
        if len(term) == 1:
            self[term] = term[0].values(self.columns)
            return self[term]
        return self[term[:-1]] * self[term[-1:]]

    def of(self, terms: Sequence[Term], keep: bool = True) -> Floats:
        """(terms, rows). Without `keep`, any last factors that are new are not remembered."""
        out = np.empty((len(terms), self.columns.shape[1]))
        for row, term in zip(out, terms, strict=True):
            last = self[term[-1:]] if keep or term[-1:] in self else term[-1].values(self.columns)
            np.multiply(self[term[:-1]], last, out=row)
        return out


class Surface(NamedTuple):
    """A weighted sum of terms, of which the first is the constant."""

    terms: tuple[Term, ...]
    coefs: Floats

    def values(self, table: TermValues) -> Floats:
        total = np.zeros(table.columns.shape[1])
        for coef, term in zip(self.coefs.tolist(), self.terms, strict=True):
            total += coef * table[term]
        return total

    def only(self, kept: Sequence[bool] | Mask) -> Surface:
        return Surface(tuple(compress(self.terms, kept)), self.coefs[np.asarray(kept)])
