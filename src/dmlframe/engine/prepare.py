"""One group's rows, checked, encoded and split: ready for any model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.folds import Folds, salt
from dmlframe.core.samples import Sample
from dmlframe.design import limits
from dmlframe.design.absorb import Within, already_within, within
from dmlframe.design.build import Design, build
from dmlframe.design.census import Census
from dmlframe.design.findings import dose_levels, missing_confounders
from dmlframe.design.levels import Levels, find_levels, with_codes
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Name
from dmlframe.design.splitting import check_folds, identify_rows, make_folds
from dmlframe.design.survey import Survey, in_one_batch
from dmlframe.design.units import cluster_on_an_effect, cluster_on_levels, cluster_on_units, with_units
from dmlframe.design.wild import check_wild
from dmlframe.engine.carried import Facts
from dmlframe.engine.identification import check_identified
from dmlframe.engine.plan import Plan, Request
from dmlframe.inference.sandwich import Sandwich
from dmlframe.learners.task import Workspace
from dmlframe.models.base import Context


@dataclass(frozen=True, eq=False)
class Prepared:
    plan: Plan
    design: Design
    within: Within | None
    work: Workspace
    sandwich: Sandwich
    census: Census
    facts: Facts  # what residuals brought along
    withheld: Mapping[Name, str]  # treatments and instruments whose doses allow no interval, and why
    doses: Mapping[Name, tuple[float, ...]]  # the values of each numeric treatment that has only a few
    remarks: tuple[str, ...] = ()

    def contexts(self, repeat: int, requests: list[Request]) -> tuple[list[Context], tuple[str, ...]]:
        """A context for each request on one repeat's folds, and any notes on those folds."""
        plan, design = self.plan, self.design
        folds = make_folds(design, plan.folds, plan.seed, repeat, not plan.given)
        if folds.count == 1:
            plan.check_unsplit()
        learners, checks = [learner for request in requests for learner in request.learners], []
        if not plan.given and any(request.crossed for request in requests):
            checks.append(partial(check_folds, design, folds, self.census, not all(each.linear for each in learners)))
        if not plan.given and repeat == 0:
            inner = max(learner.inner_folds for learner in learners)
            checks.append(partial(check_identified, self._fitted, self.work, folds, inner))
        notes = tuple(note for found in design.sample.sharing_passes(*checks) for note in found)
        refold = partial(self._refolded, folds) if plan.steadies else None
        options = salt(plan.seed, repeat), self.within, plan.score, plan.propensity, plan.clip, self.census, refold
        return [Context(self._fitted, self.work, folds, request.learners, *options) for request in requests], notes

    @property
    def _fitted(self) -> Design:
        return self.design if self.within is None else self.within.design

    def _refolded(self, first: Folds, split: int) -> Folds:
        def make() -> Folds:
            folds = make_folds(self.design, self.plan.folds, self.plan.seed, split)
            try:
                check_folds(self.design, folds, self.census, False)
            except DMLError:  # this split leaves an arm nothing to learn from, which the first does not
                return first
            return folds

        return self.work.once(("folds", split), make)

    def shortfall(self, term: Name, arms: tuple[int, ...] | None = None) -> str | None:
        """Why there can be no interval for a treatment."""
        doses = (self.withheld.get(name) for name in (term, *self.design.schema.roles.z))
        return self.facts.withheld or self.census.shortfall(term, arms) or next(filter(None, doses), None)


def prepare(raws: Sample[Raw], schema: Schema, profile: Profile, plan: Plan) -> list[Prepared]:
    """The group as its requests need it: where levels must be adapted, the textbook's requests get a second form."""
    limits.check_values(schema, profile)
    limits.check_rows(schema, profile)
    design = build(raws, schema, profile)
    if not plan.given:
        design = identify_rows(design)
    if schema.roles.absorb and plan.infers and not schema.roles.cluster:
        design = cluster_on_an_effect(design)
    if plan.given:
        return [_as_carried(design, profile, plan)]
    survey = Survey.of(design)
    check_wild(survey, profile)
    if plan.infers and not schema.roles.absorb and (design := cluster_on_units(survey)).units:
        survey = Survey.of(design)
    if plan.propensity is None:
        design = replace(design, notes=design.notes + missing_confounders(survey))
    adapting = tuple(request for request in plan.requests if plan.adapts(request) and plan.propensity is None)
    found = []
    if adapting and any(levels := find_levels(survey)):
        found.append(_adapted(design, profile, replace(plan, requests=adapting), levels))
        plan = replace(plan, requests=tuple(request for request in plan.requests if not plan.adapts(request)))
    if plan.requests:
        found.append(_ready(design, profile, plan, {}))
    return [replace(each, doses=dose_levels(survey)) for each in found]


def _adapted(design: Design, profile: Profile, plan: Plan, levels: Levels) -> Prepared:
    """With thin levels absorbed and codes read as categories. Levels whose rows share their shocks are clusters."""
    remarks = levels.notes
    if levels.swept:
        names = listed(each.source for each in levels.swept)
        reason = f"The levels of {names} are too thin to learn, and must be absorbed."
        design = in_one_batch(design, plan.bytes_allowed, reason)
    if plan.infers and not design.clusters and (design := cluster_on_levels(design, levels.swept + levels.units)).units:
        remarks += (f"Folds and errors are clustered on {design.cluster_names[0]}, whose rows are alike.",)
    columns = {each.source: each.read(_only_batch(design)) for each in levels.swept}
    design = replace(design, controls=design.controls.without({each.source for each in levels.swept if each.category}))
    return replace(_ready(with_codes(design, levels.codes), profile, plan, columns), remarks=remarks)


def _as_carried(design: Design, profile: Profile, plan: Plan) -> Prepared:
    """Residuals, with the units and levels that were found when they were made."""
    schema, facts = design.schema, Facts()
    if plan.carried is not None:
        counts = [profile.level_counts[schema.codes[name]] for name in schema.roles.design] or [np.ones(1, np.int64)]
        facts = plan.carried.facts(counts[0], schema.roles.d)

    def mark(name: Name, batch: Batch) -> np.ndarray:
        return batch.absorbed[len(schema.roles.absorb) + schema.roles.marks.index(name)]

    if facts.units and plan.infers:
        design = with_units(design, facts.units, [partial(mark, name) for name in facts.units])
    if facts.swept:
        design = in_one_batch(
            design, plan.bytes_allowed, f"These residuals were made with {listed(facts.swept)} absorbed."
        )
    columns = {name: mark(name, _only_batch(design)) for name in facts.swept}
    return replace(_ready(design, profile, plan, columns), facts=facts)


def _only_batch(design: Design) -> Batch:
    assert design.sample.resident is not None
    return design.sample.resident[0]


def _ready(design: Design, profile: Profile, plan: Plan, levels: dict[Name, np.ndarray]) -> Prepared:
    """`levels` are swept out beside those that the caller absorbs."""
    if absorb := design.schema.roles.absorb:
        levels = dict(zip(absorb, _only_batch(design).absorbed, strict=False)) | levels
    swept = None
    if levels:
        swept = already_within(design, levels) if plan.given else within(design, levels, plan.bytes_allowed)
    clusters = tuple(len(keyed.ids) for keyed in design.clusters)
    targets = (design if swept is None else swept.design).targets
    work = Workspace(
        design.sample,
        design.rows,
        targets,
        bool(clusters),
        plan.max_train_rows,
        plan.bytes_allowed,
        design.cluster_count,
    )
    shrinkage = 0.0 if swept is None else swept.effects.shrinkage(_only_batch(design))
    sandwich, census = Sandwich(plan.vcov, design.rows, clusters, shrinkage=shrinkage), Census.of(design)
    return Prepared(plan, design, swept, work, sandwich, census, Facts(), limits.thin_doses(design.schema, profile), {})
