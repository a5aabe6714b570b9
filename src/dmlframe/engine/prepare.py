"""One group's rows, checked, encoded and split: ready for any model."""

from __future__ import annotations

from dataclasses import dataclass

from dmlframe.design import limits
from dmlframe.design.absorb import Within, within
from dmlframe.design.build import Design, build
from dmlframe.design.profile import Profile
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.splitting import check_folds, identify_rows, make_folds
from dmlframe.engine.identification import check_identified
from dmlframe.engine.plan import Plan
from dmlframe.folds import salt
from dmlframe.inference.sandwich import Sandwich
from dmlframe.learners.task import Workspace
from dmlframe.models.base import Context, Learners
from dmlframe.samples import Sample


@dataclass(frozen=True, eq=False)
class Prepared:
    plan: Plan
    design: Design
    within: Within | None
    work: Workspace
    sandwich: Sandwich

    def contexts(self, repeat: int, learners: list[Learners]) -> tuple[list[Context], tuple[str, ...]]:
        """A context for each choice of learners on one repeat's folds, and any notes on those folds."""
        plan, design = self.plan, self.design
        folds = make_folds(design, plan.folds, plan.seed, repeat, not plan.given)
        if folds.count == 1:
            plan.check_unsplit()
        learns = not plan.given and any(request.crossed for request in plan.requests)
        checks = [lambda: check_folds(design, folds)] if learns else []
        fitted = design if self.within is None else self.within.design
        if repeat == 0 and not plan.given:
            inner = max(each.inner_folds for chosen in learners for each in chosen)
            checks.append(lambda: check_identified(fitted, self.work, folds, inner))
        notes = tuple(note for found in design.sample.sharing_passes(*checks) for note in found)
        options = salt(plan.seed, repeat), self.within, plan.score, plan.propensity, plan.clip
        return [Context(fitted, self.work, folds, chosen, *options) for chosen in learners], notes


def prepare(raws: Sample[Raw], schema: Schema, profile: Profile, plan: Plan) -> Prepared:
    limits.check_values(schema, profile)
    limits.check_rows(schema, profile)
    design = build(raws, schema, profile)
    limits.check_members(design)
    if not plan.given:
        design = identify_rows(design)
    swept = within(design, plan.bytes_allowed) if schema.roles.absorb else None
    clusters = tuple(len(keyed.ids) for keyed in design.clusters)
    targets = (design if swept is None else swept.design).targets
    work = Workspace(design.sample, design.rows, targets, bool(clusters), plan.max_train_rows, plan.bytes_allowed)
    return Prepared(plan, design, swept, work, Sandwich(plan.vcov, design.rows, clusters))
