"""Running a job on each group of a frame, in memory or as a stream. It holds no statistics."""
