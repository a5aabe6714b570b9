"""The one loop: over groups, then repeats, then what was asked for."""
