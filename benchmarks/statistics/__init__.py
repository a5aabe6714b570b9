"""Bias, error and coverage, on designs whose truth is known."""
