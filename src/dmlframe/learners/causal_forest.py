"""The settings of the causal forest, which `dmlframe.effects.causal_forest` fits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from dmlframe.core.errors import check_number
from dmlframe.learners.base import label_of


@dataclass(frozen=True)
class CausalForest:
    """An honest forest of effects with an interval for each row, for `cate(learner=)` and `learner_effect=`.

    It predicts no outcome and no treatment, so it cannot be a fit's `learner`.

    Attributes:
        trees: How many, rounded up to a multiple of ten.
        min_leaf: The fewest rows in a leaf, among the quarter of the rows on which a tree chooses its splits. By
            default 15, and more where a tree would otherwise pass 128 leaves.
        max_features: The share of the columns tried at each split. By default 20 columns plus the square root of
            their number.
        start: The learner whose effects the trees correct. With None, the trees do all the work.
    """

    name: ClassVar[str] = "causal_forest"

    trees: int = 500
    min_leaf: int | None = None
    max_features: float | None = None
    start: Any = "auto"

    def check(self) -> None:
        check_number("trees", self.trees, 100, whole=True)  # fewer make too few half samples for a variance
        check_number("min_leaf", self.min_leaf, 5, whole=True, optional=True)
        check_number("max_features", self.max_features, 1e-9, 1, optional=True)

    def features(self, columns: int) -> int:
        """How many columns a split tries."""
        wanted = 20 + columns**0.5 if self.max_features is None else columns * self.max_features
        return min(max(int(wanted + 1e-9), 1), columns)

    @property
    def label(self) -> str:
        return label_of(self)
