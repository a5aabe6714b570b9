"""The nine workloads. A goal is how many times faster than the fastest peer dmlframe should be."""

from dataclasses import dataclass

import numpy as np
import polars as pl

EFFECT = 0.5


@dataclass(frozen=True)
class Workload:
    rows: int
    controls: int
    goal: float | None = None
    learner: str = "lasso"
    binary: bool = False
    groups: int = 1

    @property
    def x(self):
        return [f"x{j}" for j in range(self.controls)]

    def frame(self, seed=0):
        """Normal controls correlated 0.5 ** distance, of which ten matter; trees get nonlinear confounding."""
        rng = np.random.default_rng(seed)
        n = self.rows * self.groups
        x = rng.standard_normal((self.controls, n))
        for j in range(1, self.controls):
            x[j] = 0.5 * x[j - 1] + np.sqrt(0.75) * x[j]
        on_d, on_y = 0.5 / np.arange(1, 11) @ x[:10], 1 / np.arange(1, 11) ** 0.5 @ x[:10]
        if self.learner != "lasso":
            on_d, on_y = on_d + np.sin(2 * x[0]) + 0.5 * x[1] * x[2], 0.5 * on_y + np.abs(x[0]) + (x[1] > 0) * x[2]
        d = on_d + rng.standard_normal(n)
        if self.binary:
            d = (rng.random(n) < 1 / (1 + np.exp(-on_d))).astype(float)
        y = EFFECT * d + on_y + rng.standard_normal(n)
        return pl.DataFrame({"y": y, "d": d, "group": np.arange(n) % self.groups, **dict(zip(self.x, x, strict=True))})


WORKLOADS = {
    "small": Workload(10_000, 10, goal=25),
    "binary": Workload(10_000, 10, goal=50, binary=True),
    "p100": Workload(10_000, 100, goal=30),
    "p100_binary": Workload(10_000, 100, goal=50, binary=True),
    "tall": Workload(1_000_000, 50, goal=100),
    "wide": Workload(300, 1000, goal=20),
    "groups": Workload(500, 20, goal=40, groups=200),
    "forest": Workload(10_000, 10, goal=12, learner="forest"),
    "boosting": Workload(100_000, 20, goal=5, learner="boosting"),
}
