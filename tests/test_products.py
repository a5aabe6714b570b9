"""The sums behind linear learners and the spline's screen, against the same sums written out."""

import numpy as np
import pytest

from dmlframe.kernels import products
from dmlframe.kernels.lanes import padded
from dmlframe.learners.dictionary import Curves


@pytest.mark.parametrize(
    ("count", "sizes", "outcomes", "rows"),
    [(0, [3], 1, 50), (7, [], 1, 1), (7, [8], 2, 90), (3, [2, 30], 9, 200), (15, [25], 1, 99), (70, [5, 19], 2, 4000)],
)
def test_each_cell_has_its_rows_products_wherever_the_levels_fall(count, sizes, outcomes, rows):
    rng = np.random.default_rng(0)
    numbers, targets = rng.normal(size=(count, rows)), rng.normal(size=(outcomes, rows))
    codes = np.array([rng.integers(-1, size, rows) for size in sizes], np.int32).reshape(-1, rows)
    weights, cell = rng.random(rows) * (rng.random(rows) < 0.9), rng.integers(0, 3, rows).astype(np.int32)
    first, used = 1 + count + np.cumsum([0, *sizes])[:-1], 1 + count + sum(sizes) + outcomes
    columns, centre = np.r_[: 1 + count, used - outcomes : used], np.append(0, rng.normal(size=count + outcomes))
    out = np.zeros((3, padded(used), padded(used)))
    for _ in range(2):
        products.cell_products(numbers, codes, first, targets, columns, centre, weights, cell, out)
    products.mirror(out)

    indicators = [each == level for each, size in zip(codes, sizes, strict=True) for level in range(size)]
    table = np.vstack([np.ones(rows), numbers, *indicators, targets, np.zeros((padded(used) - used, rows))])
    table[columns] -= centre[:, None]
    np.testing.assert_allclose(out, [2 * (table * weights * (cell == c)) @ table.T for c in range(3)], atol=1e-9)


def test_each_fold_screens_curves_on_its_own_rows():
    rng = np.random.default_rng(0)
    bases = np.array([rng.normal(size=300), rng.exponential(size=300) - 1])
    curves, used = Curves.of(bases, 0, 5, np.array([False, True])), rng.random((3, 300)) < 0.7
    residuals, wanted = used * (bases[0] ** 2 + rng.normal(size=(3, 300))), rng.random((3, len(curves))) < 0.5
    values, expected = np.empty((len(curves), 300)), np.zeros(wanted.shape)
    curves.write(bases, values)
    for fold, term in zip(*np.nonzero(wanted), strict=True):
        base, curve = bases[curves.base[term], used[fold]], values[term, used[fold]]
        line = np.polyfit(base, curve, int(curves.power[term] != 1))
        scores = (curve - np.polyval(line, base)) * residuals[fold, used[fold]]
        alike = wanted[fold] & (curves.base == curves.base[term])
        expected[fold, alike] = np.maximum(expected[fold, alike], abs(scores.sum()) / np.sqrt(scores @ scores))
    np.testing.assert_allclose(curves.strengths(bases, residuals, used, wanted), expected, rtol=1e-8)
