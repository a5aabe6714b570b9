"""Pricing: estimate each segment's demand curve, and choose the price that earns most.

The data is simulated, so the result can be compared with the truth. Past prices were higher for richer customers, who
also buy more, so the raw data understate how much demand responds to price.
"""

import numpy as np
import polars as pl

import dmlframe
from dmlframe.estimands import DoseResponse

COST = 6.0

rng, visits = np.random.default_rng(0), 12_000
income, season, member = rng.normal(size=visits), rng.normal(size=visits), rng.random(visits) < 0.4
price = 11 + 0.6 * income + 0.3 * season + rng.normal(0, 1.5, visits)
demand = 12 * np.exp(0.2 * income + 0.1 * season) / (1 + np.exp(price - np.where(member, 13, 11)))
sales = pl.DataFrame(
    {"member": member, "income": income, "season": season, "price": price, "units": rng.poisson(demand)}
)

# The mean of units had every customer of a segment been offered each price.
prices = DoseResponse(np.arange(8.5, 13.6, 0.25))
analysis = dmlframe.analyze(
    sales, "units", "price", ["income", "season"], estimand=prices, by="member", learner="lasso"
)
curves = analysis.tidy(joint=True)
curves.dml.plot().save("demand.html")

# A joint band holds at every price at once, so it also holds at the price that we pick from it.
margin = pl.col("dose") - COST
profits = curves.drop_nulls("estimate").select(
    "member",
    price="dose",
    profit=margin * pl.col("estimate"),
    low=margin * pl.col("conf_low"),
    high=margin * pl.col("conf_high"),
)
best = profits.filter(pl.col("profit") == pl.col("profit").max().over("member"))
print("The best price, and its profit for each visit. The true best prices are 9.9 and 11.5.", best)
