"""From rows and their evidence to tidy tables."""
