"""The pieces from which estimands build their estimating equations."""
