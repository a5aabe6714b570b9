"""Cross-products of a design with many levels, where only those that are not zero are kept."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask, distinct
from dmlframe.core.libraries import library
from dmlframe.core.workers import cached


def level_products(
    dense: Floats, columns: Ints, codes: Codes, first: Ints, weights: Floats, cell: Codes, shape: tuple[int, int]
) -> Any:
    """A sparse (cells · columns, columns) array: each level of each cell, times the `dense` values and every level."""
    sparse, (cells, size), n = library("scipy.sparse"), shape, len(cell)
    levels, seen = codes.clip(0) + first[:, None], (codes >= 0).astype(float)

    def by_row(values: Floats, places: Ints, width: int) -> Any:
        return sparse.csr_array((values.T.ravel(), places.T.ravel(), np.arange(n + 1) * len(values)), shape=(n, width))

    everything = by_row(np.concatenate([dense, seen]), np.concatenate([np.tile(columns[:, None], n), levels]), size)
    return by_row(seen * weights, levels + cell.astype(np.int64) * size, cells * size).T.tocsr() @ everything


@dataclass(frozen=True, eq=False)
class Entries:
    """The products that are not zero in some cell. Those of a level with a dense column are held one way round."""

    pairs: Ints  # level · size + any column, in order
    by_cell: Any  # sparse (cells, pairs)
    columns: Ints  # the dense ones
    dense: Floats  # (cells, columns, columns): their products with each other
    shape: tuple[int, int, int]  # blocks, inner folds and the size

    @staticmethod
    def join(dense: Floats, columns: Ints, levels: Any, shape: tuple[int, int]) -> Entries:
        """From each cell's products among the dense `columns`, and the summed `level_products`."""
        size, cells = levels.shape[1], len(dense)
        keys = np.tile(size * np.arange(size), cells).repeat(np.diff(levels.indptr))
        keys += levels.indices
        pairs = distinct(keys).view(np.int64)
        by_cell = library("scipy.sparse").csr_array(
            (levels.data, pairs.searchsorted(keys), levels.indptr[::size]), shape=(cells, len(pairs))
        )
        return Entries(pairs, by_cell, columns, dense, (*shape, size))

    def combined(self, first: int, factors: Floats) -> Entries:
        """With one column, the sum of the dense columns from `first` on, each times its factor, in place of those."""
        size, leading = self.shape[2], len(self.columns) - len(factors)
        level, other = np.divmod(self.pairs, size)
        pairs, place = np.unique(level * size + np.minimum(other, first), return_inverse=True)
        weights = np.concatenate([np.ones(first), factors])[other]
        adding = library("scipy.sparse").csr_array((weights, place, np.arange(len(place) + 1)))
        change = np.eye(len(self.columns), leading + 1)
        change[leading:, leading] = factors
        dense = change.T @ self.dense @ change
        return Entries(pairs, self.by_cell @ adding, self.columns[: leading + 1], dense, self.shape)

    @property
    def squares(self) -> Floats:
        """(blocks, inner folds, size): each cell's diagonal."""
        level, other = np.divmod(self.pairs, self.shape[2])
        squares, diagonal = np.zeros((len(self.dense), self.shape[2])), np.flatnonzero(level == other)
        squares[:, level[diagonal]] = self.by_cell[:, diagonal].toarray()
        squares[:, self.columns] = self.dense.diagonal(0, 1, 2)
        return squares.reshape(self.shape)

    @cached
    def _by_column(self) -> tuple[Ints, Ints, Ints]:
        """Where each column's products start; and of each, the other column and its place among those held."""
        size, columns = self.shape[2], self.columns
        level, other = np.divmod(self.pairs, size)
        mirrored, among_dense = np.flatnonzero(np.isin(other, columns)), (columns[:, None] * size + columns).ravel()
        every = np.concatenate([self.pairs, among_dense, other[mirrored] * size + level[mirrored]])
        order = every.argsort()
        held_at, every = np.append(np.arange(len(level) + len(among_dense)), mirrored)[order], every[order]
        return every.searchsorted(np.arange(size + 1) * size), every % size, held_at

    def of(self, training: Mask) -> tuple[Ints, Ints, Floats]:
        """One training set's products in each inner fold, and then in all of them, column by column."""
        inner, (starts, partners, held_at) = self.shape[1], self._by_column
        members = np.kron(training, np.vstack([np.eye(inner), np.ones(inner)]))
        sums = np.hstack([members @ self.by_cell, members @ self.dense.reshape(len(self.dense), -1)])
        return starts, partners, sums.take(held_at, axis=1)


def least_squares(starts: Ints, partners: Ints, values: Floats, columns: Ints, target: int) -> Floats:
    """The coefficients of `columns`. A slight ridge carries the factors through collinear ones; refining undoes it."""
    sparse, size = library("scipy.sparse"), len(starts) - 1
    order = np.diff(starts)[columns].argsort(kind="stable")  # the sparsest first, so that the factors stay sparse
    columns = columns[order]
    products = sparse.csr_array((values, partners, starts), shape=(size, size))[columns]
    matrix, right = products[:, columns].tocsc(), products[:, [target]].toarray().ravel()
    steadied = matrix + sparse.diags_array(1e-9 * matrix.diagonal(), format="csc")
    factors = library("scipy.sparse.linalg").splu(steadied, "NATURAL", 0, options={"SymmetricMode": True})
    coefs = np.zeros(len(columns))
    for _ in range(6):
        coefs += factors.solve(right - matrix @ coefs)
    return coefs[order.argsort()]
