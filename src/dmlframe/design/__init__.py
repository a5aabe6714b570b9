"""From a frame's columns to encoded batches: roles, types, checks. The only place that knows column types."""
