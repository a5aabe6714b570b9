import math

import numpy as np
import polars as pl
import pytest
from helpers import quiet
from pytest import approx
from statsmodels.api import OLS

import dmlframe
from dmlframe.inference import weak


def draw(seed, slopes, confounding=0.9, rows=1000):
    """The effect is 0.5."""
    rng = np.random.default_rng(seed)
    z, (common, x, noise) = rng.normal(size=(len(slopes), rows)), rng.normal(size=(3, rows))
    d = np.array(slopes) @ z + common
    y = 0.5 * d + confounding * common + math.sqrt(1 - confounding**2) * noise
    return pl.DataFrame({"x": x, "d": d, "y": y} | {f"z{j}": column for j, column in enumerate(z)})


def fitted(frame, d="d", **options):
    """The Anderson-Rubin tests of the first row, and that row."""
    with quiet():
        fit = dmlframe.analyze(frame, "y", d, "x", z=pl.selectors.starts_with("z"), n_jobs=1, **options)
    evidence = fit._results.rows[0].evidence  # none if a lasso kept no instrument
    return [repeat.tests[0] for repeat in evidence.repeats] if evidence else [], fit.tidy().row(0, named=True)


@pytest.mark.parametrize(
    ("method", "count", "longest"),
    [("ols", 30, 1.5), ("ols", 100, 2), ("partialling_out", 30, 2.5), ("partialling_out", 100, 4), ("dml2", 30, 1.1)],
)
def test_many_instruments_cover_with_a_short_interval(method, count, longest):
    covered, lengths = [], []
    for seed in range(300):
        options = {"learner": "lasso"} if method == "dml2" else {}
        tests, found = fitted(draw(seed, [0.14] * count), method=method, **options)
        low, high = found["conf_low"], found["conf_high"]
        if weak.is_weak(tests):
            low, high, _ = weak.combined_interval(tests, 0.95)
        covered.append(low <= 0.5 <= high)
        lengths.append((high - low) / (3.92 * found["std_error"]) if tests else math.inf)
    assert np.mean(covered) >= 0.92
    assert np.median(lengths) < longest


@pytest.mark.parametrize(
    ("slopes", "confounding", "method"),
    [
        ([0.3] * 3, 0.9, "ols"),
        ([0.5] * 30, 0.9, "ols"),
        ([0.2] * 30, 0.1, "ols"),
        ([0.5] * 3 + [0] * 97, 0.9, "partialling_out"),
        ([0.5] * 3 + [0] * 97, 0.9, "dml2"),
    ],
)
def test_strong_designs_are_not_called_weak(slopes, confounding, method):
    assert not any(weak.is_weak(fitted(draw(seed, slopes, confounding), method=method)[0]) for seed in range(5))


def test_two_rays_and_the_tests_own_p_value():
    """An instrument that moves y but hardly d rules out every small effect, and no large one."""
    frame = draw(0, [0.0]).with_columns(y=pl.col("y") + 0.3 * pl.col("z0"))
    tests, found = fitted(frame, method="ols", vcov="HC0")

    def p_value(effect):
        left = (frame["y"] - effect * frame["d"]).to_numpy()
        return OLS(left, np.c_[frame["z0", "x"], np.ones(1000)]).fit(cov_type="HC0", use_t=True).pvalues[0]

    (start, below), (above, end) = weak.confidence_set(tests, 0.95)
    assert (start, end) == (found["conf_low"], found["conf_high"]) == (-math.inf, math.inf)
    assert [p_value(below), p_value(above)] == approx([0.05, 0.05])
    assert found["p_value"] == approx(p_value(0), rel=1e-6, abs=0)
    assert found["p_value"] < 1e-6
    assert weak.note(tests, 0.95).endswith(f"95% confidence set is (-inf, {below:.3g}] and [{above:.3g}, inf).")


@pytest.mark.parametrize("options", [{"method": "ols"}, {"learner": "ols", "repeats": 4}])
@pytest.mark.parametrize("slope", [0.01, 0.03, 0.14])
def test_the_set_is_what_the_test_does_not_reject(options, slope):
    tests, _ = fitted(draw(1, [slope] * 30), **options)
    ranges = weak.confidence_set(tests, 0.9)
    for effect in np.tan(np.linspace(-1.57, 1.57, 400)):
        assert any(low <= effect <= high for low, high in ranges) == (weak.p_value(tests, effect) >= 0.1)


def test_a_second_treatment_does_not_hide_the_bias():
    frame = draw(0, [0.2] * 30 + [0]).with_columns(e=3 * pl.col("z30") + pl.col("x").sin())
    alone, _ = fitted(frame, method="ols")
    joint, _ = fitted(frame.with_columns(y=pl.col("y") + 5 * pl.col("e")), ["d", "e"], method="ols")
    assert weak.is_weak(joint)
    assert "too low for 31 instruments" in weak.note(joint, 0.95)
    assert weak.combined_interval(joint, 0.95)[:2] == approx(weak.combined_interval(alone, 0.95)[:2], abs=0.005)
