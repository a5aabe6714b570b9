"""The array types used throughout, and a few small functions of arrays."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Codes = NDArray[np.int32]
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def spans(count: int, step: int) -> list[slice]:
    """`count` rows, cut into runs of at most `step`."""
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def distinct(ids: Hashes) -> Hashes:
    """`np.unique`, by sorting: on many distinct integers its hash table is tens of times slower."""
    ids = np.sort(ids)
    first = np.ones(len(ids), bool)
    first[1:] = ids[1:] != ids[:-1]
    return ids[first]


def powers_of(values: Floats, degree: int) -> Floats:
    """The powers 0 to `degree`, a row each. Multiplying is several times faster than `**`."""
    powers = np.ones((degree + 1, len(values)))
    for power in range(degree):
        np.multiply(powers[power], values, out=powers[power + 1])
    return powers


def as_correlations(products: Floats) -> tuple[Floats, Floats]:
    """Cross-products or covariances scaled to a diagonal of 1, and each column's size. A zero column stays zero."""
    size = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    return products / np.outer(size, size), size


def pseudo_inverse(products: Floats, cutoff: float = 1e-8) -> Floats:
    """The inverse of some columns' cross-products, without any direction in which they are all but collinear.

    Those are the eigenvectors of their correlations whose eigenvalue is below `cutoff` times the largest.
    """
    correlations, size = as_correlations(products)
    return np.linalg.pinv(correlations, cutoff, hermitian=True) / np.outer(size, size)


def dense(values: np.ndarray) -> Ints:
    """Each value's place among the distinct ones, in their sorted order."""
    return np.unique(values, return_inverse=True)[1]


def one_each(values: np.ndarray, place: Ints) -> np.ndarray:
    """The value of any one row in each place."""
    out = np.empty(place.max() + 1, values.dtype)
    out[place] = values
    return out


def constant_within(cells: Ints, values: np.ndarray) -> bool:
    """Whether the rows of each cell all have one value."""
    return bool((one_each(values, cells)[cells] == values).all())
