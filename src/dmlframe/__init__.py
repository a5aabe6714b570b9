"""Double Machine Learning as dataframe verbs. Importing it registers `.dml` on Polars and pandas frames."""

from dmlframe import accessor, datasets, learners
from dmlframe.analysis import Analysis
from dmlframe.effects.verb import with_effects
from dmlframe.errors import DMLError, DMLWarning
from dmlframe.verbs import analyze, estimate, fit, with_folds, with_residuals

__version__ = "0.1.0"

__all__ = [
    "Analysis",
    "DMLError",
    "DMLWarning",
    "accessor",
    "analyze",
    "datasets",
    "estimate",
    "fit",
    "learners",
    "with_effects",
    "with_folds",
    "with_residuals",
]
