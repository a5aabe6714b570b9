"""The kernels that a default fit calls after its first lasso, which are worth compiling ahead."""

from __future__ import annotations

from typing import Any

import numpy as np

from dmlframe.kernels import boosting, knots, products, residuals, tree_bins


def usual_calls() -> list[tuple[Any, tuple[Any, ...]]]:
    """Each kernel with values of the types that it is called with, in the order of need."""
    floats, ints, codes, places, pairs = (np.empty(0, kind) for kind in ("f8", "i8", "i4", "u4", "c16"))
    table, int_table, code_table, bins = (np.empty((0, 0), kind) for kind in ("f8", "i8", "i4", "u2"))
    fixed = np.empty((0, 0))
    fixed.flags.writeable = False
    space = boosting.Space(
        places, places, pairs, pairs, table, int_table, floats, int_table, ints, codes, ints, pairs, codes
    )
    mask, levels, cube = np.empty(0, bool), np.empty(0, np.uint16), np.empty((0, 0, 0))
    return [
        (products.linear_index, (table, code_table, ints, floats, table, codes)),
        (tree_bins.choose_bins, (table, 0, floats, table, table, ints)),
        (tree_bins.look_up, (fixed, fixed, ints, bins)),
        (knots._scan, (bins, ints, table, floats, floats, floats, mask, 0, places, pairs, int_table, floats, table)),
        (residuals.score_squares, (cube, cube, ints, table, table, floats, table)),
        (
            boosting.boost,
            (
                bins, ints, places, 0, 0, floats, floats, floats, False, 0.0, 0, 0.0, 0, 0, space,
                ints, code_table, floats, levels, 0,
            ),
        ),
    ]  # fmt: skip
