"""The verbs that add columns: folds and cross-fitted residuals."""
