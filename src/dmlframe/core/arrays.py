"""The array types used throughout."""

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
