"""Cross-products of a design with many levels, where only those that are not zero are kept."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.core.libraries import library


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
    """The products that are not zero in some cell, column by column, with each cell's value of them."""

    starts: Ints
    partners: Ints
    by_cell: Any  # sparse (cells, products)
    squares: Floats  # (blocks, inner folds, columns)

    @staticmethod
    def join(dense: Floats, columns: Ints, levels: Any, shape: tuple[int, int]) -> Entries:
        """From each cell's products among the dense `columns`, and the summed `level_products`."""
        size, found = levels.shape[1], levels.tocoo()
        cell, level = np.divmod(found.row.astype(np.int64), size)
        mirrored = np.isin(found.col, columns)
        dense_cell, left, right = np.indices(dense.shape).reshape(3, -1)
        cell = np.concatenate([cell, cell[mirrored], dense_cell])
        own = np.concatenate([level, found.col[mirrored], columns[left]])
        other = np.concatenate([found.col, level[mirrored], columns[right]])
        values = np.concatenate([found.data, found.data[mirrored], dense.ravel()])
        squares = np.zeros((len(dense), size))
        squares[cell[own == other], own[own == other]] = values[own == other]
        pairs, place = np.unique(own * size + other, return_inverse=True)
        by_cell = library("scipy.sparse").csr_array((values, (cell, place)), shape=(len(dense), len(pairs)))
        return Entries(
            pairs.searchsorted(np.arange(size + 1) * size), pairs % size, by_cell, squares.reshape(*shape, size)
        )

    def of(self, training: Mask) -> tuple[Ints, Ints, Floats]:
        """One training set's products in each inner fold, and then in all of them."""
        inner = self.squares.shape[1]
        members = np.kron(training, np.vstack([np.eye(inner), np.ones(inner)]))
        return self.starts, self.partners, np.ascontiguousarray(members @ self.by_cell)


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
