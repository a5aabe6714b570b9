"""Double Machine Learning as dataframe verbs. Importing it registers `.dml` on Polars and pandas frames."""

from dmlframe import accessor, datasets, estimands, learners
from dmlframe.analysis import Analysis
from dmlframe.core.errors import DMLError, DMLWarning
from dmlframe.design.formulas import formula
from dmlframe.effects.policy import Policy
from dmlframe.loading import load
from dmlframe.report.curve import Cate
from dmlframe.report.forest import plot
from dmlframe.report.models import etable, to_models
from dmlframe.report.table import table
from dmlframe.verbs import analyze, estimate, fit, with_effects, with_folds, with_residuals

__version__ = "0.2.0"

__all__ = [
    "Analysis",
    "Cate",
    "DMLError",
    "DMLWarning",
    "Policy",
    "accessor",
    "analyze",
    "datasets",
    "estimands",
    "estimate",
    "etable",
    "fit",
    "formula",
    "learners",
    "load",
    "plot",
    "table",
    "to_models",
    "with_effects",
    "with_folds",
    "with_residuals",
]
