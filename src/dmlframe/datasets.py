"""Seeded simulators with known effects. Each returns a Polars frame, or a pandas one with `backend="pandas"`."""

from __future__ import annotations

from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import check_number, one_of

Backend = Literal["polars", "pandas"]


def _frame(columns: dict[str, Any], backend: Backend) -> Any:
    one_of("backend", backend, ("polars", "pandas"))
    return nw.from_dict(columns, backend=backend).to_native()


def _controls(rng: np.random.Generator, rows: int, count: int) -> Floats:
    """Standard normals, correlated 0.5 to the power of their distance."""
    check_number("rows", rows, 1, whole=True)
    check_number("controls", count, 3, whole=True)
    x = rng.standard_normal((count, rows))
    for j in range(1, count):
        x[j] = 0.5 * x[j - 1] + 0.75**0.5 * x[j]
    return x


def _named(x: Floats, stem: str = "x") -> dict[str, Floats]:
    return {f"{stem}{j}": values for j, values in enumerate(x, 1)}


def _draw(rng: np.random.Generator, index: Floats) -> np.ndarray:
    return (rng.random(len(index)) < 1 / (1 + np.exp(-index))).astype(np.int64)


def partially_linear(
    rows: int = 2000,
    controls: int = 10,
    *,
    effect: float = 0.5,
    binary: bool = False,
    nonlinear: bool = False,
    seed: int = 0,
    backend: Backend = "polars",
) -> Any:
    """`y`, `d` and controls `x1`, `x2`, ..., of which the first three confound. The effect of `d` is `effect`."""
    rng = np.random.default_rng(seed)
    x = _controls(rng, rows, controls)
    on_d, on_y = 0.8 * x[0] - 0.4 * x[1] + 0.3 * x[2], x[0] + 0.5 * x[1] - 0.5 * x[2]
    if nonlinear:
        bend = np.abs(x[0]) + 0.5 * x[1] * x[2] - 1
        on_d, on_y = 0.5 * on_d + bend, 0.5 * on_y + bend + np.sin(2 * x[1])
    d = _draw(rng, on_d) if binary else on_d + rng.standard_normal(rows)
    return _frame({"y": effect * d + on_y + rng.standard_normal(rows), "d": d, **_named(x)}, backend)


def heterogeneous(rows: int = 4000, controls: int = 5, *, seed: int = 0, backend: Backend = "polars") -> Any:
    """A confounded 0/1 `d` whose effect on `y` is `true_effect` = 1 + `x1`. The average effect is 1."""
    rng = np.random.default_rng(seed)
    x = _controls(rng, rows, controls)
    d, effect = _draw(rng, 0.5 * x[0] + 0.4 * x[1]), 1 + x[0]
    y = effect * d + x[1] + 0.5 * x[2] + rng.standard_normal(rows)
    return _frame({"y": y, "d": d, **_named(x), "true_effect": effect}, backend)


def instrumented(
    rows: int = 2000,
    controls: int = 5,
    *,
    instruments: int = 1,
    strength: float = 1.0,
    effect: float = 0.5,
    seed: int = 0,
    backend: Backend = "polars",
) -> Any:
    """`y` and `d` share an unseen cause. Of the instruments `z1`, `z2`, ..., the first three move `d`."""
    rng = np.random.default_rng(seed)
    x, hidden = _controls(rng, rows, controls), rng.standard_normal(rows)
    z = 0.5 * x[0] + rng.standard_normal((instruments, rows))
    d = (
        strength * z[:3].sum(axis=0) / min(instruments, 3) ** 0.5
        + 0.5 * x[1]
        + hidden
        + 0.5 * rng.standard_normal(rows)
    )
    y = effect * d + x[0] + x[1] + hidden + 0.5 * rng.standard_normal(rows)
    return _frame({"y": y, "d": d, **_named(z, "z"), **_named(x)}, backend)


def panel(
    units: int = 200, periods: int = 6, *, effect: float = 0.5, seed: int = 0, backend: Backend = "polars"
) -> Any:
    """`y`, `d`, `x1` to `x3`, `unit` and `period`. Unseen unit and period effects drive both `d` and `y`."""
    rng = np.random.default_rng(seed)
    unit, period = np.divmod(np.arange(units * periods), periods)
    level, shock = rng.standard_normal(units)[unit], rng.standard_normal(periods)[period]
    x = _controls(rng, len(unit), 3) + 0.5 * level
    d = level + 0.5 * shock + 0.5 * x[0] + rng.standard_normal(len(unit))
    y = effect * d + 2 * level + shock + x[0] - 0.5 * x[1] + rng.standard_normal(len(unit))
    return _frame({"unit": unit, "period": period, "y": y, "d": d, **_named(x)}, backend)


def store_sales(stores: int = 200, weeks: int = 104, *, seed: int = 0, backend: Backend = "polars") -> Any:
    """Weekly `log_units` and `log_price`, with controls `x_*`. Each `store` has its own `true_elasticity`."""
    rng = np.random.default_rng(seed)
    store, week = np.divmod(np.arange(stores * weeks), weeks)
    elasticity = rng.uniform(-2.5, -0.5, stores)[store]
    season, rival, promoted = np.sin(2 * np.pi * week / 52), rng.normal(0, 0.2, len(week)), rng.random(len(week)) < 0.2
    price = 1 + 0.1 * season + 0.5 * rival - 0.1 * promoted + rng.normal(0, 0.1, len(week))
    units = 5 + elasticity * price + 0.4 * season + rival + 0.3 * promoted + rng.normal(0, 0.15, len(week))
    columns = {"store": store, "week": week, "log_units": units, "log_price": price}
    controls = {"x_season": season, "x_rival_price": rival, "x_promoted": promoted}
    return _frame({**columns, **controls, "true_elasticity": elasticity}, backend)


def experiment(rows: int = 6000, *, seed: int = 0, backend: Backend = "polars") -> Any:
    """A random `arm`: over control, email and coupon add 1 and 3 to `spend`, 0.5 and 0 to `visits`, 0 to `rating`."""
    rng = np.random.default_rng(seed)
    x, arm = _controls(rng, rows, 3), rng.integers(0, 3, rows)
    loyalty = x[0] + 0.5 * x[1] + 0.5 * rng.standard_normal(rows)
    columns = {
        "arm": np.array(["control", "email", "coupon"])[arm].tolist(),
        "spend": 20 + np.array([0, 1, 3])[arm] + 5 * loyalty + 4 * rng.standard_normal(rows),
        "visits": 6 + np.array([0, 0.5, 0])[arm] + loyalty + rng.standard_normal(rows),
        "rating": 3.5 + 0.3 * loyalty + 0.5 * rng.standard_normal(rows),
    }
    return _frame({**columns, **_named(x)}, backend)


def ab_test(rows: int = 20_000, *, seed: int = 0, backend: Backend = "polars") -> Any:
    """A shop's visitors, half of whom saw the new `variant`. It raises `converted` and `revenue` by 30% on mobile only.

    `sessions` is not moved. `device`, `past_spend` and `tenure` were known before the test.
    """
    rng = np.random.default_rng(seed)
    keen, wealth, age = _controls(rng, rows, 3)
    new, mobile = rng.random((2, rows)) < [[0.5], [0.6]]
    converted = rng.random(rows) < 0.7 / (1 + np.exp(2 - 1.6 * keen)) * (1 + 0.3 * new * mobile)
    columns = {
        "variant": np.where(new, "new", "control").tolist(),
        "converted": converted,
        "revenue": (converted * rng.lognormal(3.5 + 0.4 * wealth, 0.4)).round(2),
        "sessions": 1 + rng.poisson(np.exp(0.5 + 0.3 * keen)),
        "device": np.where(mobile, "mobile", "desktop").tolist(),
        "past_spend": (np.exp(3 + 0.7 * keen + 0.3 * wealth) * (rng.logistic(size=rows) < 2 + 2 * keen)).round(2),
        "tenure": np.ceil(np.exp(2 + 0.6 * age)),
    }
    return _frame(columns, backend)
