"""Scripts that measure dmlframe. Run each as a module from the repository's root: python -m benchmarks.statistics.did

`speed` times it, `statistics` checks its errors and coverage, and `oracles` records other libraries' numbers for the
tests. They share the timer in `measuring`, the seeded draws that resume in `simulation`, `peers` and `tables`.
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
