"""The delta method: a smooth function of several solved scores, as one more linear score."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmlframe.core.batches import Batch
from dmlframe.inference.scores import Root, Score, Terms


def combine(parts: Sequence[Root], value: float, gradient: Sequence[float], rows: int) -> Score:
    """The score whose root is `value`, a function of the parts' estimates with that `gradient`.

    The parts have one coefficient each, on the same `rows`. Leverage and degrees of freedom are the first part's.
    """

    def terms(batch: Batch) -> Terms:
        pulls = sum(slope * part.pull(batch)[0] for slope, part in zip(gradient, parts, strict=True))
        ones = np.ones((1, batch.size))
        return Terms(value + rows * np.asarray(pulls), ones, ones)

    first = parts[0].score
    return Score(terms, first.others, first.leverage, first.noise)
