import signal
from pathlib import Path

import polars as pl
import pytest
from helpers import pandas_of
from hypothesis import HealthCheck, settings

import dmlframe  # noqa: F401

# So that a failed assertion in these modules shows its values, as one in a test does.
pytest.register_assert_rewrite("awkward_rules", "clean_data", "draws", "engines")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# A shell's background job inherits an ignored Ctrl-C, for which the tests of interruption would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["polars", "pandas"])
def kind(request):
    """Turns a Polars frame into each kind of frame."""
    return (lambda frame: frame) if request.param == "polars" else pandas_of


@pytest.fixture(scope="session")
def textbook():
    return pl.read_parquet(Path(__file__).parent / "data" / "textbook.parquet")
