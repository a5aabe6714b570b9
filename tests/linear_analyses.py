"""Quick analyses of `datasets.heterogeneous`, for the tests of the questions that follow a fit."""

from functools import partial

from helpers import names

import dmlframe

X = names(5)


def analyze(frame, y="y", d="d", x=X, **options):
    return dmlframe.analyze(frame, y, d, x, **{"learner": "linear", "n_jobs": 1, **options})


analyze_ate = partial(analyze, estimand="ate")
