"""An A/B test: conversion, revenue, revenue per session, segments and a balance check."""

import dmlframe
from dmlframe.estimands import ATE

visitors = dmlframe.datasets.ab_test()
test = {"d": "variant", "x": ["device", "past_spend", "tenure"], "propensity": 0.5, "method": ["unadjusted", "dml2"]}
shown = ["outcome", "method", "estimate", "conf_low", "conf_high"]

lifts = visitors.dml.analyze(["converted", "revenue"], estimand=ATE(scale="lift"), **test)
per_session = visitors.dml.fit("revenue", estimand=ATE(scale="lift", denominator="sessions"), **test)

print(lifts.tidy().select(shown))
print(per_session.select(shown))
print(lifts.group_effects("device").filter(method="dml2").select("device", *shown, "p_equal"))
print(lifts.balance().filter(method="dml2", outcome="revenue").select("control", "before"))
