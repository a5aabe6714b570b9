"""Solving linear scores, and their errors, intervals and tests. It knows no model."""
