from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, settings

import dmlframe  # noqa: F401

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


@pytest.fixture(params=["polars", "pandas"])
def kind(request):
    """Turns a Polars frame into each kind of frame."""
    return (lambda frame: frame) if request.param == "polars" else (lambda frame: frame.to_pandas())


@pytest.fixture(scope="session")
def textbook():
    return pl.read_parquet(Path(__file__).parent / "data" / "textbook.parquet")


@pytest.fixture(scope="session")
def reference():
    """Reads a data set that may not be committed, or skips."""

    def read(name):
        if not (REFERENCE / f"{name}.csv").exists():
            pytest.skip(f"{name}.csv is not beside this checkout")
        return pl.read_csv(REFERENCE / f"{name}.csv", infer_schema_length=None)

    return read
