"""A finished fit, for asking more without fitting again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from dmlframe.engine.calls import Results
from dmlframe.engine.plan import check_report
from dmlframe.results import details
from dmlframe.results.tidy import tidy

Frame = TypeVar("Frame")


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(Generic[Frame]):
    """What `analyze` returns. Every table inherits the fit's clusters, weights, repeats and groups."""

    _results: Results

    def tidy(self, level: float | None = None, adjust: str | None = None, joint: bool = False) -> Frame:
        """The result, as `fit` gives it.

        Args:
            level: The intervals' level. By default the fit's.
            adjust: `holm`, `bonferroni`, `bh` or `romano_wolf` adds `p_adjusted`. By default the fit's.
            joint: Whether the intervals of one method and learner cover all at once.
        """
        plan = self._results.plan
        level, adjust = plan.level if level is None else level, plan.adjust if adjust is None else adjust
        check_report(level, adjust)
        return tidy(self._results, level, adjust, joint)

    def glance(self) -> Frame:
        """Diagnostics and settings, for each row of the result."""
        return details.glance(self._results)

    def splits(self) -> Frame:
        """The estimate of each repeat (where `fold` is null) and of each of its folds."""
        return details.splits(self._results)

    def selected(self) -> Frame:
        """The controls that each lasso kept for each `target`, and in what `share` of the folds."""
        return details.selected(self._results)

    def learners(self) -> Frame:
        """Each `member` of a stack for each `target`, with its out-of-fold mean squared error (`loss`) and `weight`."""
        return details.learners(self._results)
