"""Flexible learners under fixed effects.

Sweeping the effects out of x is exact only for a function that is linear in x. A flexible learner instead sees x with
its unit means (correlated random effects), and the effects are swept out of its predictions.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Target
from dmlframe.design.absorb import Within
from dmlframe.learners.base import Learner
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.steadiness import as_steady_as, noise_share
from dmlframe.learners.task import Fitted, Known, Task

_ROUNDS = 2
_MANY_ROWS = 200_000


@dataclass(frozen=True)
class Panel:
    learner: Learner
    within: Within

    @property
    def identity(self) -> Hashable:
        return Panel, self.learner.identity

    def cross_fit(self, task: Task) -> Fitted:
        """Sweeping takes a share of the signal out of the target too. Each round puts back what it has learned."""
        assert task.sample.resident is not None
        (batch,) = task.sample.resident
        line = np.zeros(batch.size)
        if not self.within.effects.cells_held_out:  # it sees only the plain controls, so a lasso takes the swept ones
            line = self.within.effects.sweep(task.fit(Lasso()).held_out(batch))
        unexplained = task.target.versions(batch) - line
        swept, target = task.observed(batch) - line, _like(task.target, unexplained)
        features = task.work.once(self.within, self.within.levels)
        for _ in range(_ROUNDS):
            # On many rows a round has a memo of its own, so that its columns go when it ends.
            work = replace(task.work, memo={}) if task.rows > _MANY_ROWS else task.work
            fitted = replace(task, work=work, features=features, target=target).fit(self.learner)
            predicted = fitted.held_out(batch)
            if work is not task.work:
                noise_share(fitted)
                work.memo.clear()
                batch.memo.pop(fitted.token, None)
            left = self.within.effects.sweep(predicted)
            size, shared = float(batch.weights @ left**2), float(batch.weights @ (left * swept))
            gain = min(max(shared / size, 0.0), 2.0) if size > 0 else 0.0
            target = _like(task.target, unexplained + gain * (predicted - left))
            del predicted
        left += line
        result = Known(task, lambda batch: left)
        result.notes, result.members = fitted.notes, fitted.members
        return as_steady_as(fitted, result)


def _like(target: Target, values: Floats) -> Target:
    return Target(target.name, lambda batch: values, float(values.mean()), scale=target.scale, count=target.count)
