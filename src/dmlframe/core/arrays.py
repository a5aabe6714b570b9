"""The array types used throughout, and a few small functions of arrays."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Codes = NDArray[np.int32]
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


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
    size = np.sqrt(np.maximum(products.diagonal(), 1e-300))
    return products / np.outer(size, size), size


def pseudo_inverse(products: Floats) -> Floats:
    """The inverse of some columns' cross-products, without any direction in which they are all but collinear."""
    correlations, size = as_correlations(products)
    return np.linalg.pinv(correlations, 1e-8, hermitian=True) / np.outer(size, size)


def one_each(values: np.ndarray, place: Ints) -> np.ndarray:
    """The value of any one row in each place."""
    out = np.empty(place.max() + 1, values.dtype)
    out[place] = values
    return out
