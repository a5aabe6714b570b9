"""Time and memory, beside peers and beside earlier versions. Run these on a machine that does nothing else."""
