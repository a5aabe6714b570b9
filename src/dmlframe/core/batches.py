"""Encoded rows: what learners and scores see."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask
from dmlframe.core.samples import Keyed, merge
from dmlframe.kernels.hashing import scramble

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Block:
    """Some variables, a row of the arrays each. A category holds its level's number, or -1 for an unseen level."""

    numbers: Floats
    codes: Codes

    def take(self, rows: Ints) -> Block:
        return Block(self.numbers.take(rows, axis=1), self.codes.take(rows, axis=1))

    def beside(self, other: Block) -> Block:
        return Block(np.concatenate([self.numbers, other.numbers]), np.concatenate([self.codes, other.codes]))

    @staticmethod
    def join(blocks: Sequence[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        return Block(np.hstack([block.numbers for block in blocks]), np.hstack([block.codes for block in blocks]))

    @staticmethod
    def of(numbers: Floats) -> Block:
        return Block(numbers, np.empty((0, numbers.shape[1]), np.int32))


class Original(NamedTuple):
    """What it takes to turn a column's variables back into the caller's column."""

    dtype: Any  # in Polars
    native: Any  # in pandas, if it came from there
    typical: float | str | None  # stands in where the column is constant or left out
    labels: tuple[str | None, ...] = ()  # of each code, with None for missing values
    parts: tuple[str, ...] = ()  # the names of the numbers that hold its hour, weekday and season


@dataclass(frozen=True, eq=False)
class Layout:
    """What a block's variables are. Spelled out, its columns are the numbers and then one for each level."""

    names: tuple[str, ...]  # of each number
    sources: tuple[Hashable, ...]  # the frame's column behind each number, and then each category
    levels: tuple[tuple[str, ...], ...]  # of each category
    centre: Floats  # near each number's mean
    originals: Mapping[Hashable, Original] = field(default_factory=dict)  # also of columns that left no variable

    @cached_property
    def sizes(self) -> Ints:
        return np.array([len(levels) for levels in self.levels], np.int64)

    @cached_property
    def width(self) -> int:
        return len(self.names) + sum(map(len, self.levels))

    @cached_property
    def first(self) -> Ints:
        """Each category's first column, when a constant is column 0."""
        return 1 + len(self.names) + self.sizes.cumsum() - self.sizes

    @cached_property
    def columns(self) -> list[tuple[str, Hashable]]:
        """The name and the source of each column."""
        categories = zip(self.sources[len(self.names) :], self.levels, strict=True)
        indicators = [(f"{source}[{level}]", source) for source, levels in categories for level in levels]
        return [*zip(self.names, self.sources, strict=False), *indicators]

    def in_order(self, sources: Sequence[Hashable]) -> list[int]:
        """The columns, sorted by the order of their sources."""
        rank = {source: place for place, source in enumerate(sources)}
        return sorted(range(self.width), key=lambda column: rank.get(self.columns[column][1], len(rank)))

    def dense(self, block: Block) -> Floats:
        """The block with its indicators spelled out: (columns, rows)."""
        if not self.levels:
            return block.numbers
        out = np.zeros((self.width, block.codes.shape[1]))
        out[: len(self.names)] = block.numbers
        for first, codes in zip(self.first, block.codes, strict=True):
            out[first - 1 + codes.clip(0), np.arange(len(codes))] = codes >= 0
        return out

    def beside(self, other: Layout) -> Layout:
        mine, theirs = len(self.names), len(other.names)
        sources = self.sources[:mine] + other.sources[:theirs] + self.sources[mine:] + other.sources[theirs:]
        centre = np.concatenate([self.centre, other.centre])
        originals = {**other.originals, **self.originals}
        return Layout(self.names + other.names, sources, self.levels + other.levels, centre, originals)


@dataclass(frozen=True, eq=False)
class Batch:
    """Some complete rows of one group."""

    controls: Block
    instruments: Block
    targets: Floats  # outcomes, treatments and instruments to predict; two-valued ones as 0 and 1
    weights: Floats  # mean one over the group
    ids: Hashes  # what folds and samples are drawn from: the key, or else the row's values
    clusters: Hashes  # (columns, rows)
    absorbed: Hashes  # (columns, rows)
    given_folds: Codes  # (columns, rows)
    propensity: Floats | None  # (columns, rows)
    positions: Ints  # in the frame; in a stream they mean nothing
    start: int = 0  # rows in earlier batches, when the sample is resident
    running: Floats | None = None  # the running variable of a discontinuity
    counts: Floats | None = None  # under `frequencies`, how many equal rows each stands for; `weights` holds that too
    copies: Ints | None = None  # and its number among those that were made from one of the frame's rows
    memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def size(self) -> int:
        return len(self.weights)

    @property
    def stands_for(self) -> Floats:
        """How many rows each is."""
        return np.ones(self.size) if self.counts is None else self.counts

    @property
    def span(self) -> slice:
        """Where its rows lie among a resident sample's."""
        return slice(self.start, self.start + self.size)

    def take(self, rows: Ints) -> Batch:
        """Some of the rows."""
        return _remade([self], lambda arrays: arrays[0].take(rows, axis=-1))

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        """The rows of several batches, in one."""
        return batches[0] if len(batches) == 1 else _remade(batches, lambda arrays: np.concatenate(arrays, axis=-1))

    def once(self, key: Hashable, make: Callable[[Batch], T]) -> T:
        """`make(self)`, remembered for as long as the batch lives."""
        if key not in self.memo:
            self.memo[key] = make(self)
        return self.memo[key]

    def cluster_places(self, way: int) -> tuple[Hashes, Ints]:
        """The distinct clusters of one column, or of the pair for `way` 2, and each row's place among them."""

        def find(batch: Batch) -> tuple[Hashes, Ints]:
            ids = batch.clusters[way] if way < 2 else batch.clusters[0] * np.uint64(3) + batch.clusters[1]
            return np.unique(ids, return_inverse=True)

        return self.once(("clusters", way), find)

    def forget_pairs(self) -> None:
        """Drop the places of pairs of clusters, which may be as many as the rows."""
        self.memo.pop(("clusters", 2), None)

    def by_cluster(self, way: int, values: Floats | Sequence[Floats]) -> Keyed:
        return Keyed.of(*self.cluster_places(way), values)

    def by_every_cluster(self, values: Floats) -> Keyed:
        """Sums for the clusters of every cluster column, whose ids are kept apart."""
        parts = [self.by_cluster(way, values) for way in range(len(self.clusters))]
        return merge([Keyed(scramble(part.ids, way), part.sums) for way, part in enumerate(parts)])


def _remade(batches: Sequence[Batch], change: Any) -> Batch:
    """A batch whose every array is `change` of the batches' arrays."""

    def remake(values: list[Any]) -> Any:
        if isinstance(values[0], Block):
            return Block(*(change([getattr(block, part.name) for block in values]) for part in fields(Block)))
        return change(values) if isinstance(values[0], np.ndarray) else None

    names = [part.name for part in fields(Batch) if part.name not in ("start", "memo")]
    return Batch(**{name: remake([getattr(batch, name) for batch in batches]) for name in names})


def bare_batch(weights: Floats, ids: Hashes, clusters: Hashes, positions: Ints, counts: Floats | None = None) -> Batch:
    """Rows with only what variances and folds need."""
    nothing, empty = Block.of(np.empty((0, len(weights)))), np.empty((0, len(weights)))
    absent = clusters[:0], nothing.codes, None
    return Batch(nothing, nothing, empty, weights, ids, clusters, *absent, positions, counts=counts)


@dataclass(frozen=True, eq=False)
class Features:
    """What a learner predicts from."""

    layout: Layout
    block: Callable[[Batch], Block]
    always: frozenset[Hashable] = frozenset()  # sources that are never penalised
    order: tuple[Hashable, ...] = ()  # sources as the caller listed them

    @staticmethod
    def of_numbers(
        sources: Sequence[Hashable], centres: ArrayLike, values: Callable[[Batch], ArrayLike], penalised: bool = True
    ) -> Features:
        """Features that are one number for each source. `values` gives them as (sources, rows)."""
        layout = Layout(tuple(map(str, sources)), tuple(sources), (), np.array(centres, float))
        always = frozenset(() if penalised else sources)
        return Features(layout, lambda batch: Block.of(np.asarray(values(batch))), always)

    @cached_property
    def unpenalised(self) -> Mask:
        if not self.always:
            return np.zeros(self.layout.width, bool)
        return np.array([source in self.always for _, source in self.layout.columns], bool)

    @cached_property
    def as_listed(self) -> list[int]:
        """The layout's columns in the caller's order."""
        return self.layout.in_order(self.order)

    def beside(self, other: Features) -> Features:
        def block(batch: Batch) -> Block:
            # Joined anew each time: remembering it would hold a second copy of every control.
            return self.block(batch).beside(other.block(batch))

        return Features(self.layout.beside(other.layout), block, self.always | other.always, self.order + other.order)

    def without(self, sources: Collection[Hashable]) -> Features:
        """The same features, less everything that was made from some of the frame's columns."""
        layout, count = self.layout, len(self.layout.names)
        kept = [place for place, source in enumerate(layout.sources) if source not in sources]
        numbers = [place for place in kept if place < count]
        categories = [place - count for place in kept if place >= count]
        smaller = Layout(
            tuple(layout.names[place] for place in numbers),
            tuple(layout.sources[place] for place in kept),
            tuple(layout.levels[place] for place in categories),
            layout.centre[numbers],
            layout.originals,
        )

        def block(batch: Batch) -> Block:
            whole = self.block(batch)
            return Block(whole.numbers[numbers], whole.codes[categories])

        return replace(self, layout=smaller, block=block)


@dataclass(frozen=True, eq=False)
class Target:
    """What a learner predicts. In the frame's own units it is `offset + scale · values`."""

    name: Hashable
    versions: Callable[[Batch], Floats]  # (1, rows), or a version for each fold where an earlier fit made it
    centre: float
    binary: bool = False
    scale: float = 1.0
    offset: float = 0.0
    count: int = 1  # of versions

    def values(self, batch: Batch, fold: int = 0) -> Floats:
        return self.versions(batch)[fold % self.count]

    def observed(self, batch: Batch) -> Floats:
        """In the frame's own units."""
        return self.offset + self.scale * self.values(batch)

    def recorded(self, batch: Batch) -> Floats:
        """The same, except that a target which fills in missing values gives the frame's own, with NaN for those."""
        return self.observed(batch)


@dataclass(frozen=True)
class Arm:
    """The rows in which a 0/1 target has one value."""

    target: Target
    value: float
    rows: int
    label: str

    def mask(self, batch: Batch) -> Mask:
        return self.target.values(batch) == self.value
