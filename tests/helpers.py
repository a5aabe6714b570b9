import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest
from sklearn.neural_network import MLPRegressor
from sklearn.utils.validation import has_fit_parameter

from dmlframe import DMLWarning

NUMBERS = ["estimate", "std_error", "conf_low", "conf_high"]
TEXTBOOK = {"score": "partialling_out", "vcov": "HC3", "repeats": 1}
TEXTBOOK_RESIDUALS = {name: TEXTBOOK[name] for name in ("score", "repeats")}
QUIET = pytest.mark.filterwarnings("ignore::dmlframe.DMLWarning")
NETS_TAKE_WEIGHTS = has_fit_parameter(MLPRegressor(), "sample_weight")  # from scikit-learn 1.7 on


def polars_of(frame):
    return pl.from_pandas(frame) if isinstance(frame, pd.DataFrame) else frame


def pandas_of(frame):
    """An Enum becomes an ordered category, and a Categorical has its own levels alone, also in older Polars."""
    result = frame.to_pandas()
    for name in frame.select(cs.enum()).columns:
        result[name] = result[name].cat.as_ordered()
    for name in frame.select(cs.categorical()).columns:
        result[name] = result[name].cat.remove_unused_categories()
    return result


def row(result):
    """The only row of a result, as a dict."""
    (only,) = polars_of(result).to_dicts()
    return only


def assert_same(left, right, rtol=1e-8):
    left, right = (polars_of(result).select(NUMBERS).to_numpy() for result in (left, right))
    assert np.isfinite(left[:, 0]).any()
    np.testing.assert_allclose(left, right, rtol=rtol)


def assert_no_interval(result):
    """Every row has its estimate, and nothing that needs a standard error."""
    result = polars_of(result)
    assert np.isfinite(result["estimate"].to_numpy()).all()
    for name in ("interval", "std_error", "statistic", "p_value", "conf_low", "conf_high"):
        assert result[name].is_null().all(), name


def names(count, stem="x"):
    return [f"{stem}{j}" for j in range(1, count + 1)]


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DMLWarning)
        yield
