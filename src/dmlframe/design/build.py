"""One group's design: its encoded sample, what there is to predict, and what to predict it from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask
from dmlframe.core.batches import Batch, Features, Target
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Keyed, Sample
from dmlframe.design.columns import labels_of_pair
from dmlframe.design.encoding import Encoding, encoding_of
from dmlframe.design.panel import Panel
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Name
from dmlframe.kernels.hashing import hash_rows


@dataclass(frozen=True, eq=False)
class Treatment:
    """A continuous or two-valued treatment has one target, and a multi-arm one has one for each arm but the first."""

    name: Name
    targets: tuple[Target, ...]
    contrasts: tuple[str | None, ...]
    arms: tuple[str, ...] = ()  # labels, untreated first; none for a continuous treatment
    counts: tuple[int, ...] = ()
    untreated: Target | None = None  # of a multi-arm treatment

    def arm(self, batch: Batch) -> Codes:
        """Each row's arm, with 0 for the untreated."""
        return sum(i * target.values(batch) for i, target in enumerate(self.targets, 1)).astype(np.int32)  # type: ignore[union-attr]

    def members(self, arms: Sequence[int], batch: Batch) -> Mask:
        """(arms, rows): who is in each of some arms."""
        return self.arm(batch) == np.array(arms)[:, None]

    def titles(self, arms: Sequence[int]) -> tuple[str, ...]:
        return tuple(f"{self.name} = {self.arms[arm]}" for arm in arms)

    def values(self, batch: Batch) -> Floats:
        """The dose, or the number of the arm."""
        return self.targets[0].values(batch) if len(self.targets) == 1 else self.arm(batch).astype(float)


class Long(NamedTuple):
    """The rows of a panel, whose design has only a row for each cluster."""

    panel: Panel
    raw: Raw
    batch: Batch  # the same rows, encoded, with missing values filled
    cluster: Ints  # each one's row in the design

    def summed(self, rows: Ints, values: Floats, clusters: int) -> Floats:
        """The values of some rows, added up in each cluster."""
        return np.bincount(self.cluster[rows], values, clusters).astype(float, copy=False)

    @property
    def is_clustered(self) -> bool:
        """Whether a cluster can hold several rows of one comparison, in which a panel has one for each unit."""
        return bool(self.cluster.max() + 1 < len(self.cluster if self.panel.table is None else self.panel.ids))


@dataclass(frozen=True, eq=False)
class Design:
    """One group's sample, with its targets, controls and clusters."""

    schema: Schema
    sample: Sample[Batch]
    rows: int
    dropped: int
    outcomes: tuple[Target, ...]
    treatments: tuple[Treatment, ...]
    instruments: tuple[Treatment, ...]  # each as a target, where there are exactly as many as treatments
    controls: Features
    excluded: Features  # the instruments, of the treatment or of response, as features
    encoding: Encoding
    fold_labels: tuple[tuple[str, ...], ...]  # of each fold column
    clusters: tuple[Keyed, ...] = ()  # for any periods and each cluster column, the rows of each in each stratum
    cluster_names: tuple[str, ...] = ()  # quoted, for messages
    implied: bool = False  # whether the clusters are those of an absorbed effect, which nobody asked for
    units: tuple[Name, ...] = ()  # the columns whose cells were found to be the last clusters
    whole_units: bool = False  # whether the treatment was set for whole clusters
    formulas: dict[Name, tuple[Name, ...]] = field(default_factory=dict)  # treatments worked out from some controls
    notes: tuple[str, ...] = ()
    strata: Codes | None = None  # for the folds to balance, in place of the arms
    long: Long | None = None
    denominator: Target | None = None  # of a ratio metric
    responses: dict[Target, Target] = field(default_factory=dict)  # who has a value, of a target that some lack
    counted: int | None = None  # under `frequencies`, the rows that these stand for
    control_function: tuple[Name, ...] = ()  # the controls that were made from a response instrument

    @property
    def targets(self) -> tuple[Target, ...]:
        return self.outcomes + tuple(target for part in self.treatments + self.instruments for target in part.targets)

    @property
    def assigned(self) -> tuple[Treatment, ...]:
        """What was set from outside: the instruments if each is a target, and otherwise the treatments."""
        listed = tuple(part for part in self.treatments if part.name in self.schema.residual_instruments)
        return self.instruments or listed or self.treatments

    @property
    def discrete(self) -> tuple[Treatment, ...]:
        """The first treatment and the instrument, where they have arms for the folds to balance."""
        return tuple(part for part in dict.fromkeys(self.treatments[:1] + self.assigned[:1]) if part.arms)

    @property
    def batch(self) -> Batch:
        """All the rows, of a design that holds them in one batch."""
        (only,) = self.sample.resident or ()
        return only

    def joined(self, values: Callable[[Batch], Any]) -> Any:
        """An array, or a tuple of arrays, over all the rows of a design in memory. The rows lie on the last axis."""
        first, *rest = (values(batch) for batch in self.sample.resident or ())
        if not rest:  # a view of a target would keep all the controls alive
            return first.copy() if isinstance(first, np.ndarray) and first.base is not None else first
        if not isinstance(first, tuple):
            return np.concatenate([first, *rest], axis=-1)
        parts = list(zip(first, *rest, strict=True))
        keys = [tuple(map(id, each)) for each in parts]  # a score's regressors are often its instruments too
        whole = {key: np.concatenate(each, axis=-1) for key, each in dict(zip(keys, parts, strict=True)).items()}
        return getattr(first, "_make", tuple)(whole[key] for key in keys)

    @property
    def cluster_count(self) -> int | None:
        return min((len(keyed.ids) for keyed in self.clusters), default=None)


class _Targets:
    """Collects the rows of `Batch.targets` while describing each."""

    def __init__(self) -> None:
        self.makers: list[Callable[[Raw], np.ndarray]] = []
        self.unchanged: list[int] = []  # the rows of `Raw.numbers` that are targets as they are

    def add(self, name: Name, make: Callable[[Raw], np.ndarray], centre: float, **rest: float) -> Target:
        row = len(self.makers)
        self.makers.append(make)
        return Target(name, lambda batch: batch.targets[row : row + 1], centre, **rest)  # type: ignore[arg-type]

    def of(self, raw: Raw) -> Floats:
        if self.unchanged == list(range(len(self.makers))):
            return raw.numbers[: len(self.makers)]
        return np.array([make(raw) for make in self.makers], float)

    def number(self, name: Name, role: str, schema: Schema, profile: Profile) -> Target:
        """A numeric column as it is, or as 0 and 1 if it has two values."""
        row = schema.numbers[name]
        low, high, mean = float(profile.low[row]), float(profile.high[row]), float(profile.mean[row])
        if np.isnan(low):
            raise DMLError(f"{role} {name!r} is missing in all {profile.rows:,} rows.")
        if high - low <= 1e-14 * max(abs(low), abs(high)):
            raise DMLError(
                f"{role} {name!r} is constant ({low:g} in all {profile.rows:,} rows): no effect is identified."
            )
        if not profile.two_valued[row] and schema.keeps_unobserved and profile.incomplete[row]:
            return self.filled(name, schema, profile)
        if not profile.two_valued[row]:
            self.unchanged.append(row)
            return self.add(name, lambda raw: raw.numbers[row], mean)
        share = (mean - low) / (high - low)
        return self.add(name, lambda raw: raw.numbers[row] == high, share, binary=True, scale=high - low, offset=low)

    def filled(self, name: Name, schema: Schema, profile: Profile) -> Target:
        """A number, with its mean in place of any missing value."""
        row = schema.numbers[name]
        mean = float(profile.mean[row])
        return self.add(name, lambda raw: np.where(np.isnan(raw.numbers[row]), mean, raw.numbers[row]), mean)

    def response(self, name: Name, schema: Schema) -> Target:
        """Whether an outcome was observed."""
        row = schema.numbers[name]
        return self.add(f"{name} is observed", lambda raw: ~np.isnan(raw.numbers[row]), 0.5, binary=True)

    def treatment(self, name: Name, role: str, schema: Schema, profile: Profile) -> Treatment:
        """A treatment or instrument, with the arms that occur in this group."""
        if name in schema.numbers:
            target = self.number(name, role, schema, profile)
            if not target.binary:
                return Treatment(name, (target,), (None,))
            treated = round(target.centre * profile.rows)
            arms = labels_of_pair(target.offset, target.offset + target.scale)
            return Treatment(name, (target,), (None,), arms, (profile.rows - treated, treated))
        row, labels = schema.codes[name], schema.level_names(name)
        counts = profile.level_counts[row]
        seen = np.flatnonzero(counts).tolist()
        if schema.pair is not None and schema.pair[0] == name and not counts[schema.pair[1]]:
            raise DMLError(f"No row of {name!r} has the level {labels[schema.pair[1]]!r}.")
        if len(seen) < 2 and schema.pair is None:
            raise DMLError(f"{role} {name!r} is constant ({labels[seen[0]]!r} in all {profile.rows:,} rows).")
        if seen[0] != 0 and role == "Treatment":
            raise DMLError(f"No row of {name!r} has the untreated level {labels[0]!r}.")

        def indicator(code: int) -> Target:
            title = name if len(labels) == 3 else f"{name}_{labels[code]}"
            return self.add(title, lambda raw: raw.codes[row] == code, counts[code] / profile.rows, binary=True)

        return Treatment(
            name,
            tuple(map(indicator, seen[1:])),
            tuple(f"{labels[code]} - {labels[seen[0]]}" for code in seen[1:]),
            tuple(labels[code] for code in seen),
            tuple(int(counts[code]) for code in seen),
            indicator(seen[0]) if len(seen) > 2 else None,
        )


class _Encoder(NamedTuple):
    """All that turns one of a group's `Raw`s into a `Batch`."""

    schema: Schema
    controls: Encoding
    excluded: Encoding
    targets: _Targets
    mean_weight: float
    fold_codes: list[Codes]  # for each fold column, its codes renumbered over the folds that this group has

    def encode(self, raw: Raw) -> Batch:
        schema, roles, n = self.schema, self.schema.roles, len(raw.positions)
        controls, instruments = self.controls.apply(raw.numbers, raw.codes), self.excluded.apply(raw.numbers, raw.codes)
        targets, folds = self.targets.of(raw), np.empty((len(roles.folds), n), np.int32)
        for codes, name, new_codes in zip(folds, roles.folds, self.fold_codes, strict=True):
            codes[:] = new_codes[raw.codes[schema.codes[name]]]
        if roles.key:
            ids = raw.hashes[schema.hashes[roles.key[0]]]
            ids = ids if raw.copies is None else ids + raw.copies.astype(np.uint64)
        else:
            ids = hash_rows(controls.numbers, controls.codes)
            if len(raw.hashes):
                ids += raw.hashes.sum(axis=0)
        return Batch(
            controls=controls,
            instruments=instruments,
            targets=targets,
            weights=schema.weights_of(raw) / self.mean_weight if roles.weights + roles.frequencies else np.ones(n),
            ids=ids,
            clusters=raw.hashes[: len(roles.serial + roles.cluster)],
            absorbed=_some(raw.hashes, [schema.hashes[name] for name in roles.absorb + roles.marks]),
            given_folds=folds,
            propensity=raw.numbers[[schema.numbers[name] for name in roles.propensity]] if roles.propensity else None,
            positions=raw.positions,
            start=raw.start,
            running=raw.numbers[schema.numbers[roles.running[0]]] if roles.running else None,
            counts=raw.numbers[schema.numbers[roles.frequencies[0]]] if roles.frequencies else None,
            copies=raw.copies,
        )


def _some(hashes: Hashes, rows: list[int]) -> Hashes:
    """`hashes[rows]`, without a copy if the rows lie side by side."""
    start = min(rows, default=0)
    return hashes[start : start + len(rows)] if rows == list(range(start, start + len(rows))) else hashes[rows]


def build(raws: Sample[Raw], schema: Schema, profile: Profile) -> Design:
    """Encode one group's rows. Constant outcomes and treatments, and too few instruments, are refused."""
    roles, targets = schema.roles, _Targets()
    outcomes = tuple(targets.number(name, "Outcome", schema, profile) for name in roles.y)
    treatments = tuple(targets.treatment(name, "Treatment", schema, profile) for name in roles.d)
    controls = encoding_of(schema.controls, schema, profile, raws)
    excluded = encoding_of(schema.instruments, schema, profile)

    instruments: tuple[Treatment, ...] = ()
    if roles.z:
        needed = sum(len(treatment.targets) for treatment in treatments)
        offered = excluded.layout.width - len(excluded.layout.levels)
        if offered < needed:
            raise DMLError(
                f"{needed} treatments need as many instruments, and only {offered} in z= vary: not identified."
            )
        if offered == needed:
            varying = [name for name in schema.instruments if name in excluded.layout.sources]
            instruments = tuple(targets.treatment(name, "Instrument", schema, profile) for name in varying)

    present = [profile.level_counts[schema.codes[name]] > 0 for name in roles.folds]
    fold_labels = tuple(
        tuple(label for label, used in zip(schema.level_names(name), seen, strict=True) if used)
        for name, seen in zip(roles.folds, present, strict=True)
    )
    denominator = targets.filled(roles.denominator[0], schema, profile) if roles.denominator else None
    responses = {
        each: targets.response(each.name, schema)
        for each in (*outcomes, *filter(None, [denominator]))
        if schema.keeps_unobserved and profile.incomplete[schema.numbers[each.name]]
    }
    counted = round(profile.mean[schema.numbers[roles.frequencies[0]]] * profile.rows) if roles.frequencies else None
    mean_weight = profile.weight / profile.rows
    fold_codes = [(seen.cumsum() - 1).astype(np.int32) for seen in present]
    design = Design(
        schema=schema,
        sample=raws.map(_Encoder(schema, controls, excluded, targets, mean_weight, fold_codes).encode),
        rows=profile.rows,
        dropped=profile.dropped,
        outcomes=outcomes,
        treatments=treatments,
        instruments=instruments,
        controls=Features(controls.layout, attrgetter("controls"), frozenset(roles.always), roles.x),
        excluded=Features(excluded.layout, attrgetter("instruments"), order=roles.z + roles.response_instrument),
        encoding=controls,
        fold_labels=fold_labels,
        cluster_names=tuple(map(repr, roles.serial + roles.cluster)),
        denominator=denominator,
        responses=responses,
        counted=counted,
    )
    return replace(design, clusters=_count_clusters(design)) if design.cluster_names else design


def with_clusters(design: Design, names: tuple[str, ...], clusters: Callable[[Batch], Hashes]) -> Design:
    """The design with other clusters than the caller's."""
    sample = design.sample.map(lambda batch: replace(batch, clusters=clusters(batch), memo={}))
    design = replace(design, sample=sample, cluster_names=names)
    return replace(design, clusters=_count_clusters(design))


def _count_clusters(design: Design) -> tuple[Keyed, ...]:
    assigned = design.discrete[-1:]  # the instrument, if there is one, is what was assigned

    def summarise(batch: Batch) -> tuple[Keyed, ...]:
        members: Floats = np.ones((1, batch.size))
        for part in assigned:
            members = (part.arm(batch) == np.arange(len(part.arms))[:, None]).astype(float)
        return tuple(batch.by_cluster(way, members) for way in range(len(batch.clusters)))

    return design.sample.reduce(summarise)
