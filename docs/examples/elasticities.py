"""A price elasticity for each of 300 stores, with the false discovery rate held at 5%."""

import polars as pl
import polars.selectors as cs

import dmlframe

sales = dmlframe.datasets.store_sales(stores=300)

elasticities = sales.dml.fit(y="log_units", d="log_price", x=cs.starts_with("x_"), by="store", adjust="bh")
print(elasticities.filter(pl.col("p_adjusted") < 0.05).sort("estimate").select("store", "estimate", "std_error"))

checked = elasticities.join(sales.select("store", "true_elasticity").unique(), on="store")
covered = checked.select(pl.col("true_elasticity").is_between("conf_low", "conf_high").mean()).item()
print(f"{covered:.0%} of the intervals hold their store's true elasticity")
