"""The spread of many small linear fits' scores, from which the plug-in lasso takes its loadings."""

from __future__ import annotations

from dmlframe.core.arrays import Floats, Ints
from dmlframe.kernels.jit import kernel
from dmlframe.kernels.lanes import item, put


@kernel
def score_squares(
    values: Floats, weights: Floats, problems: Ints, coefs: Floats, means: Floats, pulls: Floats, out: Floats
) -> None:
    """For each of `problems`: Σ weight · residual², and then for each column Σ (weight · residual · centred column)².

    `values` is (the columns and then the target, targets, rows), and `weights` (targets, folds, rows). Problems count
    through each target's folds. `coefs` and `means` have a row for each, which starts with the constant.
    """
    width, rows, folds = len(values) - 1, values.shape[2], weights.shape[1]
    stride = values.shape[1] * rows
    for place in range(len(problems)):
        problem = problems[place]
        start, intercept, total = problem // folds * rows, coefs[problem, 0], 0.0
        for i in range(rows):
            put(pulls, i, item(values, width * stride + start + i) - intercept)
        for c in range(width):
            slope = coefs[problem, 1 + c]
            for i in range(rows if slope != 0 else 0):
                put(pulls, i, item(pulls, i) - slope * item(values, c * stride + start + i))
        for i in range(rows):
            pull = item(weights, problem * rows + i) * item(pulls, i)
            total += pull * item(pulls, i)
            put(pulls, i, pull)
        out[place, 0] = total
        for c in range(width):
            mean, total = means[problem, 1 + c], 0.0
            for i in range(rows):
                score = item(pulls, i) * (item(values, c * stride + start + i) - mean)
                total += score * score
            out[place, 1 + c] = total
