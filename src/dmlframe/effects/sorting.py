"""The order of many numbers."""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Floats, Ints


def stable_order(values: Floats) -> Ints:
    """`argsort(kind="stable")` of numbers without NaN. NumPy's default sort is several times faster."""
    order = values.argsort()
    ordered = values.take(order)
    rises = ordered[1:] != ordered[:-1]
    if rises.all():
        return order
    # Each run of ties gets a range of integers to itself, within which its rows sort by their places.
    starts = np.append(0, rises.cumsum() * len(values))
    return np.sort(starts + order) - starts
