"""Coverage of the options of ATE and ATT: python -m benchmarks.statistics.average_effects [draws] [design ...]

Each design is a large population with both potential outcomes. A draw is a sample of it, fitted with the default
learner, and each truth is a sum over it.
"""

import functools
import sys

import numpy as np
import polars as pl
from scipy.special import expit, ndtr

from benchmarks.simulation import draws, records, summary
from benchmarks.tables import markdown
from dmlframe.estimands import ATE, ATT

SIZE, X = 400_000, ["x1", "x2", "x3"]
ROWS = {"shop": 3000, "survey": 1200, "clinics": 1500}


@functools.cache
def population(name):
    """shop: an experiment with 5% buyers and long tails. survey: curved confounding, poor overlap and weights.
    clinics: clusters of ten, a fifth treated, and counts.
    """
    rng = np.random.default_rng(0)
    x, (shock, call, answer) = rng.standard_normal((3, SIZE)), rng.standard_normal((3, SIZE))
    arm, unit = np.array([[0], [1]]), np.arange(SIZE) // (10 if name == "clinics" else 1)
    if name == "shop":
        x[2], chance = np.exp(x[2]), np.full(SIZE, 0.3)
        sessions = 1 + rng.poisson(np.exp(0.4 * x[0] + 0.1 * arm))
        event = rng.logistic(size=SIZE) < -3.2 + 0.7 * x[0] + 0.3 * arm
        amount, score = event * rng.lognormal(3 + 0.3 * x[1], 0.8), x[0] + 0.5 * arm + shock
    elif name == "survey":
        bend = np.abs(x[0]) + 0.5 * np.sin(2 * x[1]) - 0.8
        chance, sessions = expit(1.2 * bend + 0.8 * x[2]), rng.gamma(4, np.exp(0.3 * bend - 0.2 * arm))
        score = bend + 0.5 * x[2] + arm * (1 + 0.5 * x[2]) + shock
        event, amount = score > 0.5, 4 + score
    else:
        shock = 0.5 * shock[unit] + 0.87 * shock
        x[1], x[2] = x[1][unit], x[2] > 0
        chance, sessions = expit(-1.5 + 0.8 * x[0] + 0.4 * x[1]), 1 + rng.poisson(2 + x[2] + arm)
        amount = rng.poisson(np.exp(0.5 + 0.4 * np.tanh(x[0]) + 0.3 * x[1] - 0.4 * arm + 0.3 * shock))
        event, score = amount > 2, np.tanh(x[0]) * (1 + arm / 2) + x[1] - arm + shock
    d, weights = rng.random(SIZE) < chance, np.exp(0.4 * np.tanh(x[0]) * (name == "survey"))
    potential = {"event": 1.0 * event, "amount": amount, "sessions": sessions, "score": score}
    columns = {key: np.where(d, values[1], values[0]) for key, values in potential.items()}
    index = 0.4 + 0.4 * d + 0.5 * np.tanh(x[0])
    columns["at_random"] = np.where(rng.random(SIZE) < ndtr(index + 0.3 * x[1]), columns["score"], np.nan)
    columns["selected"] = np.where(index + 0.8 * call + 0.6 * shock + 0.8 * answer > 0, columns["score"], np.nan)
    columns |= dict(zip(X, x, strict=True)) | {"d": d, "call": call, "unit": unit, "w": weights}

    def level(key, among=1):
        return np.average(potential[key], axis=1, weights=weights * among)

    def ratio(pair):
        return pair[1] / pair[0]

    def gain(pair):
        return pair[1] - pair[0]

    metric, inside = level("amount") / level("sessions"), np.abs(chance - 0.5) <= 0.4
    calls = [
        ("event", ATE("ratio"), ratio(level("event"))),
        ("event", ATE("odds_ratio"), ratio(level("event") / (1 - level("event")))),
        ("amount", ATE("lift"), ratio(level("amount")) - 1),
        ("amount", ATT("lift"), ratio(level("amount", d)) - 1),
        ("amount", ATE(denominator="sessions"), gain(metric)),
        ("amount", ATE("lift", "sessions"), ratio(metric) - 1),
        ("score", ATE(trim=0.1), gain(level("score", inside))),
        ("score", ATT(trim=0.1), gain(level("score", d * (chance <= 0.9)))),
        ("at_random", ATE(), gain(level("score"))),
        ("at_random", ATT(), gain(level("score", d))),
        ("at_random", "coef", gain(level("score", chance * (1 - chance)))),
        ("selected", ATE(response_instrument="call"), gain(level("score"))),
    ]
    return pl.DataFrame(columns), calls


def one(name, rng):
    (frame, calls), found = population(name), []
    size = 10 if name == "clinics" else 1
    rows = frame[
        (size * rng.choice(SIZE // size, ROWS[name] // size, replace=False)[:, None] + np.arange(size)).ravel()
    ]
    options = {"shop": {"propensity": 0.3}, "survey": {"weights": "w"}, "clinics": {"cluster": "unit"}}[name]
    for outcome in dict.fromkeys(call[0] for call in calls):
        _, estimands, truths = zip(*(call for call in calls if call[0] == outcome), strict=True)
        result = rows.dml.fit(outcome, "d", X, estimand=estimands, missing="weight", n_jobs=1, **options)
        found += records(result, truths, outcome=outcome)
    return found


if __name__ == "__main__":
    count, table = int(sys.argv[1]) if sys.argv[1:] else 500, []
    for name in sys.argv[2:] or ROWS:
        found = summary(draws(f"average_effects_{name}", count, functools.partial(one, name)), "outcome", "estimand")
        for row in found.to_dicts():
            figures = f"{row['coverage']:.1%}", f"{row['bias'] / row['rmse']:+.2f}", row["refused"]
            table.append([name, row["outcome"], f"`{row['estimand']}`", *figures])
    markdown(["Design", "Outcome", "Estimand", "Coverage", "Bias / RMSE", "Draws refused"], table)
