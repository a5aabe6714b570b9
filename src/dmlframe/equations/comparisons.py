"""The rows of each comparison in a difference in differences: one cohort and its comparison units, in two periods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask
from dmlframe.core.batches import Block
from dmlframe.design.build import Design, Long
from dmlframe.design.limits import FEWEST_CLUSTERS_IN_ARM, FEWEST_IN_ARM
from dmlframe.design.panel import NEVER
from dmlframe.design.roles import Name

# A row's part in a comparison. A panel has only the first two, with each unit's change in the outcome. A stand-in is
# from another small cohort, and only helps to learn the propensity of a cohort that is too small for its own.
COMPARED, TREATED, COMPARED_BEFORE, TREATED_BEFORE, STAND_IN = range(5)
MEASURED = 0.1  # a control that a smaller share of a side's rows have was not measured there


class Comparison(NamedTuple):
    """The cells of one cohort that rest on the same rows."""

    cohort: int
    cells: Sequence[tuple[Name, int]]  # the outcome and the period of each
    outcomes: Floats  # (cells, rows)
    rows: Ints  # of the long frame
    ids: Hashes  # what learners draw their samples from
    clusters: Ints  # the design's row that each belongs to
    weights: Floats
    parts: Codes
    controls: Block
    unmeasured: tuple[Name, ...]  # controls to leave out
    mass: Floats  # for each cluster, what it adds to the weight of these cells in an average
    dropped: int  # rows or units that lack a control
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Comparisons(ABC):
    """Picks the rows that each cohort is compared on. Panels and repeated cross-sections each have a subclass."""

    design: Design
    long: Long
    never: bool  # whether only the never treated are compared with
    anticipation: int
    adapts: bool  # whether the score is the default, and not the textbook's

    @abstractmethod
    def of(self, cohort: int) -> Iterator[Comparison]: ...

    @abstractmethod
    def rows_of(self, units: Mask, period: int) -> Ints: ...

    @cached_property
    def _timing(self) -> tuple[Ints, Mask]:
        return self.long.panel.cohorts(self.anticipation)

    @cached_property
    def cohorts(self) -> list[int]:
        """The first treated periods that have a period to be compared with."""
        start, dated = self._timing
        return np.unique(start[dated]).tolist()

    def base(self, cohort: int) -> int:
        return cohort - 1 - self.anticipation

    def treated(self, cohort: int) -> Mask:
        start, dated = self._timing
        return dated & (start == cohort)

    def untreated(self, cohort: int, period: int) -> Mask:
        """The units that neither have the treatment nor expect it, in that period and in the cohort's base period."""
        start, _ = self._timing
        if self.never:
            return start == NEVER
        return (start > max(period, self.base(cohort)) + self.anticipation) & (start != cohort)

    @cached_property
    def _small(self) -> Mask:
        """The units of the cohorts that are too small to learn a propensity for."""
        small = np.zeros(len(self.long.panel.ids), bool)
        for cohort in self.cohorts:
            units = self.treated(cohort)
            clusters = np.bincount(self.long.cluster[self.rows_of(units, self.base(cohort))])
            if clusters.sum() < FEWEST_IN_ARM or np.count_nonzero(clusters) < FEWEST_CLUSTERS_IN_ARM:
                small |= units
        return small

    def stand_ins(self, treated: Mask) -> Mask:
        return self._small & ~treated & self._small[treated.argmax()]

    @cached_property
    def gaps(self) -> dict[Name, Mask]:
        """For each control with missing values, the rows that lack it."""
        schema, raw, gaps = self.design.schema, self.long.raw, {}
        for name in schema.controls:
            if name in schema.numbers:
                gaps[name] = np.isnan(raw.numbers[schema.numbers[name]])
            else:
                gaps[name] = raw.codes[schema.codes[name]] == len(schema.values[name].labels)
        return {name: rows for name, rows in gaps.items() if rows.any()}

    @property
    def drops(self) -> bool:
        """Whether a row that lacks a control is left out."""
        return self.design.schema.missing == "drop"

    def outcome(self, name: Name) -> Floats:
        return self.long.raw.numbers[self.design.schema.numbers[name]]
