"""Evaluating a targeting policy: is the rule in use worth its cost, and is there a better one?

The data is simulated. A coupon costs 4. It was sent more often to big spenders, but it works on customers who have
been away for long, and not at all on those who come through the app.
"""

import numpy as np
import polars as pl

import dmlframe

COST = 4.0

rng = np.random.default_rng(0)
rows = 8000
past_spend, days_away = rng.gamma(4, 25, rows).round(), rng.integers(1, 120, rows)
channel = rng.choice(["app", "store", "web"], rows)
coupon = rng.random(rows) < 0.25 + 0.5 * past_spend / (past_spend + 100)
effect = np.where(channel == "app", 0, np.where(days_away > 45, 10, 1))
spend = 20 + 0.3 * past_spend - 0.1 * days_away + effect * coupon + rng.normal(0, 10, rows)
customers = pl.DataFrame(
    {"past_spend": past_spend, "days_away": days_away, "channel": channel, "coupon": coupon, "spend": spend}
)

traits = ["past_spend", "days_away", "channel"]
analysis = dmlframe.analyze(customers, "spend", "coupon", traits, estimand="ate")
numbers = ["estimate", "conf_low", "conf_high"]
print("The average effect, before cost", analysis.tidy().select(numbers))

in_use = analysis.policy(rule=pl.col("past_spend") > 100, cost=COST)
print("Coupons for big spenders", in_use.tidy().select("versus", "share_treated", *numbers))

learned = analysis.policy(traits, cost=COST)
print(learned)
print("The learned rule, on rows that it did not train on", learned.tidy().select("versus", "share_treated", *numbers))
print(f"The best possible gain over sending none is {np.maximum(effect - COST, 0).mean():.2f}")

# Suppose that there are coupons for only a fifth of the customers.
cate = analysis.cate(traits, learner="auto")
curve = cate.qini(points=5)
print("The gain from each top share, before cost", curve.select("share", *numbers, "random", "p_area"))
for name, on in {"A tree": traits, "The CATE's ranking": cate}.items():
    limited = analysis.policy(on, cost=COST, budget=0.2)
    print(f"{name} under the budget", limited, limited.tidy().select("versus", *numbers), sep="\n")

# Coupons were not sent at random. How much would a confounder as strong as past spending move the average effect?
bounds = analysis.sensitivity(benchmark="past_spend")
print("Sensitivity", bounds.select("benchmark", "cf_y", "cf_d", "bound_low", "bound_high", "robustness_value"))

new = pl.DataFrame({"past_spend": [40, 250], "days_away": [90, 10], "channel": ["web", "store"]})
print("Next week's list", learned.predict(new))
print(f"The same in the warehouse:\nSELECT *, {learned.to_sql('postgresql')} AS treat FROM customers")
