"""Random halves of the rows that keep clusters whole, for honest trees."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmlframe.core.arrays import Ints, Mask


def random_half(counts: Ints, clusters: Sequence[Ints], rng: np.random.Generator) -> tuple[Ints, Mask]:
    """How many of each row's copies are in a random half, and the rows that share nothing with that half.

    With two cluster columns, a row needs both of its clusters drawn, so that the halves vary with either kind of shock.
    """
    if not clusters:
        first = rng.integers(2, size=len(counts))  # one copy stands for the row
        return first + (rng.binomial(counts - 1, 0.5) if counts.max(initial=0) > 1 else 0), first == 0
    chosen = []
    for place in clusters:
        present = np.flatnonzero(np.bincount(place))
        marks = np.zeros(place.max(initial=0) + 1, bool)
        marks[rng.permutation(present)[: len(present) // 2]] = True
        chosen.append(marks[place])
    return counts * np.all(chosen, axis=0), ~np.any(chosen, axis=0)
