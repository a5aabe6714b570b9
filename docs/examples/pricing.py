"""Personalised pricing: estimate each customer's elasticity, check that the differences are real, and set prices.

The data is simulated, so the result can be compared with the truth. Past prices were higher for richer customers, who
also buy more, so a plain regression understates how much demand responds to price.
"""

import numpy as np
import polars as pl

import dmlframe

UNIT_COST, LOWEST, HIGHEST = 6.0, 8.0, 14.0  # prices stay inside the range that the data has seen

rng = np.random.default_rng(0)
customers, visits = 2000, 5
customer = np.repeat(np.arange(customers), visits)
income, member = rng.normal(0, 1, customers)[customer], (rng.random(customers) < 0.4)[customer]
season = rng.normal(0, 1, len(customer))
elasticity = -2.6 + 0.5 * np.tanh(income) + 0.4 * member
log_price = np.log(10) + 0.08 * income + 0.04 * season + rng.normal(0, 0.15, len(customer))
taste = 0.5 * income + 0.2 * season + rng.normal(0, 0.2, customers)[customer]
log_units = 1 + taste + elasticity * (log_price - np.log(10)) + rng.normal(0, 0.2, len(customer))
sales = pl.DataFrame(
    {
        "customer": customer,
        "income": income,
        "member": member,
        "season": season,
        "log_price": log_price,
        "log_units": log_units,
        "true_elasticity": elasticity,
    }
)

# One customer's visits belong together: cluster= keeps them in one fold and widens the intervals.
roles = {"y": "log_units", "d": "log_price", "x": ["income", "member", "season"], "cluster": "customer"}
analysis = dmlframe.analyze(sales, **roles)
numbers = ["estimate", "conf_low", "conf_high"]
print("The average elasticity", analysis.tidy().select(numbers))
print("By membership", analysis.group_effects("member").select("member", *numbers, "p_equal"))

curve = analysis.cate(["income", "member"], basis="spline").curve("income", points=5)
print("Along income, with a uniform band", curve.select("income", "estimate", "band_low", "band_high"))

# A calibration slope near 1 says that the learner's differences are real, and to scale.
learned = analysis.cate(["income", "member"], learner="auto")
print("Calibration", learned.test().select(*numbers, "p_value"))
print("By predicted elasticity", learned.tidy().select("quantile", "predicted", *numbers))

# Out-of-fold effects: no customer's elasticity comes from a model that trained on their own purchases.
priced = dmlframe.with_effects(sales, **roles, on=["income", "member"])


def best_price(elasticity: pl.Expr) -> pl.Expr:
    """With a constant elasticity e below -1, profit peaks at cost · e / (1 + e)."""
    return (
        pl.when(elasticity < -1)
        .then(UNIT_COST * elasticity / (1 + elasticity))
        .otherwise(HIGHEST)
        .clip(LOWEST, HIGHEST)
    )


def true_profit(price: pl.Expr) -> pl.Expr:
    units = (pl.col("log_units") + pl.col("true_elasticity") * (price.log() - pl.col("log_price"))).exp()
    return ((price - UNIT_COST) * units).mean()


print(
    "Profit for each visit",
    priced.select(
        past_prices=true_profit(pl.col("log_price").exp()),
        one_price=true_profit(best_price(pl.lit(analysis.tidy()["estimate"][0]))),
        personalised=true_profit(best_price(pl.col("effect"))),
        best_possible=true_profit(best_price(pl.col("true_elasticity"))),
    ),
)
