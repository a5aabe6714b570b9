"""Two arms against a control, on three outcomes, with one error rate for all six tests."""

import dmlframe

df = dmlframe.datasets.experiment()

analysis = df.dml.analyze(
    y=["spend", "visits", "rating"],
    d="arm",
    x=["x1", "x2", "x3"],
    reference="control",
    estimand="ate",
    propensity="constant",
    adjust="romano_wolf",
)
print(analysis.tidy(joint=True).select("outcome", "contrast", "estimate", "conf_low", "conf_high", "p_adjusted"))
print(analysis.glance().select("outcome", "contrast", "untreated_mean", "lift", "lift_low", "lift_high"))
