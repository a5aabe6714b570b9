"""A panel whose unit and period effects confound. The true effect is 0.5."""

import polars as pl

import dmlframe

df = dmlframe.datasets.panel(units=400, periods=6)
roles = {"y": "y", "d": "d", "x": ["x1", "x2", "x3"], "method": ["ols", "dml2"]}

pooled = df.dml.fit(**roles, cluster="unit").with_columns(effects=pl.lit("none"))
within = df.dml.fit(**roles, absorb=["unit", "period"]).with_columns(effects=pl.lit("unit and period"))
print(pl.concat([pooled, within]).select("effects", "method", "estimate", "conf_low", "conf_high"))
