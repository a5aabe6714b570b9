"""Confounded designs with a known effect, for the coverage study. Each makes one draw from a generator."""

import numpy as np
import polars as pl

EFFECT = 0.5


def normals(rng, rows, count, correlation=0.5):
    x = rng.standard_normal((count, rows))
    for j in range(1, count):
        x[j] = correlation * x[j - 1] + np.sqrt(1 - correlation**2) * x[j]
    return x


def expit(index):
    return 1 / (1 + np.exp(-index))


def frame(y, d, x, **more):
    return pl.DataFrame({"y": y, "d": d, **{f"x{j}": values for j, values in enumerate(x)}, **more})


def continuous(rng, x, on_d, on_y, **more):
    d = on_d + rng.standard_normal(len(on_d))
    return frame(EFFECT * d + on_y + rng.standard_normal(len(d)), d, x, **more)


def linear(rng):
    x = normals(rng, 1000, 10)
    return continuous(rng, x, 0.5 / np.arange(1, 11) @ x, np.arange(1, 11) ** -0.5 @ x)


def dense_weak(rng):
    x = normals(rng, 1000, 50, 0.3)
    return continuous(rng, x, 0.08 * x.sum(axis=0), 0.08 * x.sum(axis=0))


def sparse_wide(rng):
    """Belloni, Chernozhukov and Hansen (2014): coefficients fall as 1/j², with more controls than rows."""
    x = normals(rng, 200, 300)
    signal = np.arange(1, 301) ** -2.0 @ x
    return continuous(rng, x, signal, 0.7 * signal)


def smooth(rng):
    """Chernozhukov et al. (2018), figure 1."""
    x = normals(rng, 1000, 20, 0.7)
    return continuous(rng, x, x[0] + 0.25 * expit(x[2]), expit(x[0]) + 0.25 * x[2])


def curves(rng):
    x = normals(rng, 1000, 8)
    return continuous(rng, x, np.sin(2 * x[0]) + 0.5 * x[1] ** 2, np.sin(2 * x[0]) + np.abs(x[1]) + np.tanh(x[2]))


def interactions(rng):
    x = normals(rng, 1000, 8, 0.3)
    return continuous(rng, x, x[0] * x[1] + 0.5 * x[2] * x[3] + 0.5 * x[4], x[0] * x[1] - 0.5 * x[2] * x[3] + x[4])


def thresholds(rng):
    x = normals(rng, 2000, 8, 0.3)
    corner = (x[0] > 0.3) & (x[1] > -0.5)
    return continuous(rng, x, 1.5 * corner + (x[2] > 0.7), 1.5 * corner + 0.8 * (x[2] > 0.7) + 0.5 * x[3])


def natural_units(rng):
    n = 1000
    age = rng.integers(20, 66, n).astype(float)
    income = np.exp(10.3 + 0.01 * (age - 40) + 0.9 * rng.standard_normal(n))
    assets, children = income * rng.exponential(2, n) * (rng.random(n) < 0.7), rng.poisson(1.2, n)
    status = np.log(income / 3e4) - ((age - 45) / 20) ** 2
    return continuous(rng, [age, income, assets, children], status + 0.05 * np.log1p(assets), status + 0.2 * children)


def many_levels(rng):
    x, level = normals(rng, 2000, 4), rng.choice(100, 2000, p=(p := 1 / np.arange(5, 105)) / p.sum())
    shared = rng.standard_normal(100)
    on_d, on_y = 0.5 * shared[level] + 0.5 * x[0], (0.4 * shared + 0.3 * rng.standard_normal(100))[level] + x[0]
    return continuous(rng, x, on_d, on_y, place=[f"place {each}" for each in level])


def discrete(rng):
    n = 1000
    flags, grade, size = rng.integers(0, 2, (4, n)), rng.integers(1, 6, n), rng.integers(0, 4, n)
    cell = (flags[0] ^ flags[1]) + (grade == 3) + 0.3 * size * flags[2]
    return continuous(rng, [*flags, grade, size], cell, cell + 0.5 * flags[3])


def heavy_tails(rng):
    n = 1000
    x = rng.standard_t(3, (6, n))
    d = 0.5 * x[0] + np.tanh(x[1]) + rng.standard_t(3, n)
    return frame(EFFECT * d + 0.5 * x[0] + 2 * np.tanh(x[1]) + 0.3 * x[2] + rng.standard_t(3, n), d, x)


def rare_treatment(rng):
    x = normals(rng, 2000, 8)
    d = (rng.random(2000) < expit(-3.8 + 0.7 * x[0] + 0.3 * x[1] ** 2)).astype(float)
    return frame(EFFECT * d + x[0] + 0.5 * x[1] ** 2 + rng.standard_normal(2000), d, x)


def binary_outcome(rng):
    """The chance of y rises by 0.1 with the treatment; y is scaled so that this is the effect."""
    x = normals(rng, 1000, 8)
    risk = x[0] + 0.7 * np.abs(x[1]) - 0.5
    d = (rng.random(1000) < expit(risk)).astype(float)
    return frame(10 * EFFECT * (rng.random(1000) < 0.05 + 0.1 * d + 0.8 * expit(risk + 0.5 * x[2])), d, x)


def dense_wide(rng):
    x = normals(rng, 500, 100, 0.0)
    return continuous(rng, x, 0.1 * x.sum(axis=0), 0.1 * x.sum(axis=0))


def friedman(rng):
    """Friedman's (1991) function on uniform controls."""
    x = rng.random((10, 1500))
    shape = (10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]) / 5
    return continuous(rng, x, shape, shape)


def kang_schafer(rng):
    """Kang and Schafer (2007): the causes are seen only through nonlinear transforms. The outcome is in tens."""
    z = rng.standard_normal((4, 1000))
    x = [np.exp(z[0] / 2), z[1] / (1 + np.exp(z[0])) + 10, (z[0] * z[2] / 25 + 0.6) ** 3, (z[1] + z[3] + 20) ** 2]
    d = (rng.random(1000) < expit([-1, 0.5, -0.25, -0.1] @ z)).astype(float)
    return frame(EFFECT * d + 21 + [2.74, 1.37, 1.37, 1.37] @ z + rng.standard_normal(1000), d, x)


def ratios(rng):
    n = 1000
    debt, income, tenure = rng.lognormal(9, 0.8, n), rng.lognormal(10.5, 0.6, n), rng.exponential(6, n)
    burden = np.minimum(debt / income, 1.5)
    return continuous(rng, [debt, income, tenure], 2 * burden + 0.3 * np.sqrt(tenure), 2 * burden - 0.1 * tenure)


def distance(rng):
    x = rng.uniform(-2, 2, (5, 1000))
    nearness = 2 * np.exp(-np.hypot(x[0] - 0.5, x[1] + 0.3))
    return continuous(rng, x, nearness + 0.3 * x[2], 1.5 * nearness + 0.3 * x[3])


def jumps(rng, rows):
    """Two jumps and a wave, at any size, to see whether the bias keeps falling."""
    x = rng.standard_normal((6, rows))
    shape = 2 * (x[0] > 0) * (x[1] > 0) + 1.5 * (x[2] * x[3] > 0.3) + np.sin(2 * x[4] + x[5])
    return continuous(rng, x, shape, shape)


TUNING = [linear, dense_weak, dense_wide, sparse_wide, smooth, curves, interactions, friedman, thresholds]
TUNING += [natural_units, many_levels, discrete, heavy_tails, rare_treatment, binary_outcome]
TUNING += [kang_schafer, ratios, distance]


# The designs below were not used to choose anything about `auto`.


def softplus(rng):
    """Nie and Wager (2021), setup C."""
    x = rng.standard_normal((6, 1000))
    d = (rng.random(1000) < expit(-x[1] - x[2])).astype(float)
    return frame(EFFECT * d + 2 * np.log1p(np.exp(x[0] + x[1] + x[2])) + rng.standard_normal(1000), d, x)


def sigmoid_steps(rng):
    """The product of two steep sigmoids from Wager and Athey (2018), as the confounder."""
    x = rng.random((5, 1000))
    shape = (1 + expit(20 * (x[0] - 1 / 3))) * (1 + expit(20 * (x[1] - 1 / 3)))
    return continuous(rng, x, shape, shape)


def factors(rng):
    causes = rng.standard_normal((3, 600))
    x = np.cos(np.outer(np.arange(60), [1, 2, 3])) @ causes + 0.7 * rng.standard_normal((60, 600))
    on_d, on_y = x[::3].sum(axis=0) / 8 + x[1] / 2, x[1::2].sum(axis=0) / 8
    return continuous(rng, x, on_d, on_y)


def segments(rng):
    n = 1200
    plan, channel, usage = rng.integers(0, 4, n), rng.integers(0, 3, n), rng.gamma(2, 2, n)
    pull = 0.4 * plan * (channel == 1) + np.where(plan == 2, 0.25, 0.05) * usage
    labels = {"plan": [f"plan {each}" for each in plan], "channel": [f"channel {each}" for each in channel]}
    return continuous(rng, [usage], pull, pull + 0.2 * channel, **labels)


def few_rows(rng):
    x = normals(rng, 150, 6, 0.4)
    return continuous(rng, x, 0.6 * x[0] + 0.4 * x[1] ** 2, x[0] + 0.4 * x[1] ** 2 + 0.5 * x[2])


UNSEEN = [softplus, sigmoid_steps, factors, segments, few_rows]
