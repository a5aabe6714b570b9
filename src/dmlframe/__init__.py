"""Double Machine Learning as dataframe verbs."""

__version__ = "0.1.0"
