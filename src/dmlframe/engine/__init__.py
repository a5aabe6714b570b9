"""The fit itself, from a plan to estimates. Start reading at `fit.py`."""
