"""From a frame to a tidy estimate. The true effect is 0.5, and the confounding is not linear."""

import polars.selectors as cs

import dmlframe

df = dmlframe.datasets.partially_linear(rows=5000, nonlinear=True)

result = df.dml.fit(y="y", d="d", x=cs.starts_with("x"), method=["unadjusted", "ols", "dml2"])
print(result.select("method", "learner", "estimate", "std_error", "conf_low", "conf_high"))
