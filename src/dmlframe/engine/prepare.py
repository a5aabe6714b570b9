"""One group's rows, checked, encoded and split: ready for any model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.folds import Folds, salt
from dmlframe.design import limits
from dmlframe.design.absorb import Within, already_within, within
from dmlframe.design.build import Design, build
from dmlframe.design.census import Census
from dmlframe.design.findings import dose_levels, missing_confounders
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.levels import Levels, find_levels, with_codes
from dmlframe.design.profile import Profile
from dmlframe.design.roles import Name
from dmlframe.design.row_ids import identify_rows
from dmlframe.design.splitting import check_folds, make_folds
from dmlframe.design.survey import Survey, in_one_batch
from dmlframe.design.units import cluster_on_an_effect, cluster_on_levels, cluster_on_units, with_units
from dmlframe.design.wild import check_wild
from dmlframe.engine.identification import check_identified
from dmlframe.equations.base import Context
from dmlframe.inference.sandwich import Sandwich
from dmlframe.learners.task import Task, Workspace
from dmlframe.planning.plan import Plan
from dmlframe.planning.requests import Request


@dataclass(frozen=True, eq=False)
class Prepared:
    """One group's design, with the workspace and the sandwich that all of its requests share."""

    plan: Plan
    design: Design
    within: Within | None
    work: Workspace
    sandwich: Sandwich
    census: Census
    withheld: Mapping[Name, str]  # treatments and instruments whose values allow no interval, and why
    facts: Mapping[str, Any] = field(default_factory=dict)  # what residuals brought along
    doses: Mapping[Name, tuple[float, ...]] = field(default_factory=dict)  # of numeric treatments with a few values
    notes: tuple[str, ...] = ()  # that call for a warning
    remarks: tuple[str, ...] = ()  # that do not

    def contexts(
        self, repeat: int, requests: list[Request], keep: bool = False
    ) -> tuple[list[Context], tuple[str, ...]]:
        """Make and check one repeat's folds. Gives a context for each request on them, and any notes on them."""
        plan, design = self.plan, self.design
        folds = make_folds(design, plan.folds, plan.seed, repeat, not plan.given)
        if folds.count == 1:
            plan.check_unsplit()
        learners = [learner for request in requests for learner in request.learners]
        checks: list[Callable[[], tuple[str, ...]]] = []
        learns = not plan.given and design.long is None  # a panel's comparisons each check their own rows
        if learns and any(request.crossed for request in requests):
            checks.append(partial(check_folds, design, folds, self.census, not all(each.linear for each in learners)))
        if learns and repeat == 0:
            # One pass sums the cross-products for the linear learners' inner folds, and the check reads those too.
            task = Task(self.work, folds.whole, self.fitted.controls, self.fitted.targets[0], 0)
            inner = max(learner.inner_folds for learner in learners)
            checks += [partial(check_identified, self.fitted, task, bundle, inner) for bundle in self.work.bundles]
        notes = tuple(dict.fromkeys(note for found in design.sample.sharing_passes(*checks) for note in found))
        context = partial(
            Context, self.fitted, self.work, folds, seed=salt(plan.seed, repeat), within=self.within, score=plan.score,
            propensity=plan.propensity, clip=plan.clip, census=self.census, doses=self.doses, repeat=repeat,
            refold=partial(self._refolded, folds) if plan.steadies else None, vcov=self.sandwich.kind, keeps=keep,
        )  # fmt: skip
        return [context(learners=request.learners, method=request.method) for request in requests], notes

    @property
    def fitted(self) -> Design:
        """The design that learners see: with any absorbed effects swept out."""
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
        reasons = (self.withheld.get(name) for name in (term, *self.design.schema.roles.z))
        return self.facts.get("withheld") or self.census.shortfall(term, arms) or next(filter(None, reasons), None)


def prepare(first: FirstPass, plan: Plan) -> list[Prepared]:
    """The group as its requests need it: where levels must be adapted, the textbook's requests get a second form."""
    schema, profile = first.schema, first.profile
    limits.check_values(schema, profile)
    limits.check_rows(schema, profile)
    design = build(first.raws, schema, profile)
    if not plan.given:
        design = identify_rows(design)
    if schema.roles.absorb and plan.infers and not design.clusters:
        design = cluster_on_an_effect(design)
    if plan.given:
        return [_with_notes(_as_carried(design, profile, plan), first, {})]
    survey = Survey.of(design)
    check_wild(survey, profile)
    if plan.infers and not schema.roles.absorb and (design := cluster_on_units(survey)).units:
        survey = Survey.of(design)
    if plan.propensity is None and not all(request.estimand.randomised for request in plan.requests):
        design = replace(design, notes=design.notes + missing_confounders(survey))
    adapting = tuple(request for request in plan.requests if plan.adapts(request) and plan.propensity is None)
    found = []
    if adapting and any(levels := find_levels(survey)):
        found.append(_adapted(design, profile, replace(plan, requests=adapting), levels))
        plan = replace(plan, requests=tuple(request for request in plan.requests if not plan.adapts(request)))
    if plan.requests:
        found.append(_ready(design, profile, plan, {}))
    return [_with_notes(each, first, dose_levels(survey)) for each in found]


def _with_notes(prepared: Prepared, first: FirstPass, doses: Mapping[Name, tuple[float, ...]]) -> Prepared:
    design, schema = prepared.design, first.schema
    about_outcomes = tuple(note for name in schema.roles.y if (note := schema.values[name].note))
    return replace(prepared, doses=doses, notes=design.notes + first.audit(design) + about_outcomes)


def _adapted(design: Design, profile: Profile, plan: Plan, levels: Levels) -> Prepared:
    """Prepare with thin levels absorbed and codes read as categories. Levels whose rows share shocks are clusters."""
    remarks = levels.notes
    if levels.swept:
        names = listed(each.source for each in levels.swept)
        reason = f"The levels of {names} are too thin to learn, and must be absorbed."
        design = in_one_batch(design, plan.bytes_allowed, reason)
    serial = design.schema.roles.serial  # allows for all that absorbed levels leave, but not for lasting effects
    alike = levels.units if serial else levels.swept + levels.units
    if plan.infers and len(design.clusters) == len(serial) and (design := cluster_on_levels(design, alike)).units:
        remarks += (f"Folds and errors are clustered on {design.cluster_names[-1]}, whose rows are alike.",)
    columns = {each.source: each.read(design.batch) for each in levels.swept}
    design = replace(design, controls=design.controls.without({each.source for each in levels.swept if each.category}))
    return replace(_ready(with_codes(design, levels.codes), profile, plan, columns), remarks=remarks)


def _as_carried(design: Design, profile: Profile, plan: Plan) -> Prepared:
    """Prepare residuals, with the units and levels that were found when they were made."""
    schema, facts = design.schema, {}
    if plan.carried is not None:
        counts = [profile.level_counts[schema.codes[name]] for name in schema.roles.design] or [np.ones(1, np.int64)]
        facts = plan.carried.facts(counts[0], schema.roles.d)

    def mark(name: Name, batch: Batch) -> np.ndarray:
        return batch.absorbed[len(schema.roles.absorb) + schema.roles.marks.index(name)]

    if (units := facts.get("units")) and plan.infers:
        design = with_units(design, units, [partial(mark, name) for name in units])
    if swept := facts.get("swept", ()):
        design = in_one_batch(design, plan.bytes_allowed, f"These residuals were made with {listed(swept)} absorbed.")
    columns = {name: mark(name, design.batch) for name in swept}
    return replace(_ready(design, profile, plan, columns), facts=facts)


def _ready(design: Design, profile: Profile, plan: Plan, levels: dict[Name, np.ndarray]) -> Prepared:
    """Sweep out `levels` and the effects that the caller absorbs, and set up the workspace and the sandwich."""
    if absorb := design.schema.roles.absorb:
        levels = dict(zip(absorb, design.batch.absorbed, strict=False)) | levels
    if plan.omitted:
        design = replace(design, controls=design.controls.without(plan.omitted))
        levels = {name: values for name, values in levels.items() if name in absorb or name not in plan.omitted}
    swept = None
    if levels:
        swept = already_within(design, levels) if plan.given else within(design, levels, plan.bytes_allowed)
    clusters = tuple(len(keyed.ids) for keyed in design.clusters)
    targets = (design if swept is None else swept.design).targets
    work = Workspace(
        design.sample,
        design.rows,
        targets,
        clustered=bool(clusters),
        max_train_rows=plan.max_train_rows,
        memory_limit=plan.bytes_allowed,
        clusters=design.cluster_count,
        outcomes=len(design.outcomes),
        width=design.controls.layout.width,
        pieces=(design.counted or 0) > design.rows,
    )
    shrinkage = 0.0 if swept is None else swept.effects.shrinkage(design.batch)
    sandwich, census = _sandwich(design, plan, clusters, shrinkage), Census.of(design)
    return Prepared(plan, design, swept, work, sandwich, census, limits.thin_doses(design.schema, profile))


def _sandwich(design: Design, plan: Plan, clusters: tuple[int, ...], shrinkage: float) -> Sandwich:
    if plan.vcov == "wild" and not clusters:
        raise DMLError("vcov='wild' resamples clusters, and these rows have none. Pass cluster=, or use vcov='auto'.")
    if plan.vcov == "wild" and len(clusters) > 1:
        raise DMLError(
            f"vcov='wild' resamples one set of clusters, not both {' and '.join(design.cluster_names)}. "
            "Pass one cluster= column that holds the dependence, or use vcov='auto'."
        )
    sandwich = replace(Sandwich.named(plan.vcov, design.rows, plan.seed), clusters=clusters, shrinkage=shrinkage)
    return sandwich.along(design.clusters[0].ids) if design.schema.roles.serial else sandwich
