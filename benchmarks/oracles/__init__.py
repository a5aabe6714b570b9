"""Other libraries' numbers. The `freeze` scripts write them to tests/data, so that the tests need no peer."""

from benchmarks import ROOT

FOLDER = ROOT / "tests" / "data"
