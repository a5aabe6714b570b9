"""Difference in differences, with two periods or staggered adoption."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dmlframe.core.errors import DMLError, check_number, one_of
from dmlframe.design.panel import NEVER
from dmlframe.design.roles import Columns, Roles, as_list
from dmlframe.equations.aggregates import average
from dmlframe.equations.base import Context, Equation
from dmlframe.equations.cells import Cell, cells_of
from dmlframe.equations.comparisons import Comparisons
from dmlframe.equations.cross_sections import CrossSections
from dmlframe.equations.panel_comparisons import PanelComparisons
from dmlframe.equations.panel_notes import account
from dmlframe.estimands.base import Estimand, Question

Per = Literal["event_time", "cohort", "period"] | Sequence[Literal["cohort", "period"]] | None
_CELLS = ("cohort", "period")
_EVERY_PER = ((), ("event_time",), ("cohort",), ("period",), _CELLS)
_MOST_CELLS = 50_000


@dataclass(frozen=True)
class DiD(Estimand):
    """The effect on the treated, from each cohort's change in the outcome less that of untreated units like it.

    The frame is long, and `d` is true in the periods in which the unit is treated. With several rows for each unit and
    period, they are repeated cross-sections. Errors cluster on the unit.

    Args:
        unit: The column of what is treated as a whole, such as a state or a store.
        time: The column of periods: numbers, dates or ordered labels. Event time counts its values.
        per: `None` is the mean effect over the treated units' treated periods. `event_time`, `cohort`, `period` or
            `["cohort", "period"]` gives a row for each.
        comparison: Whether the units that are `not_yet` treated are compared with, or only those `never` treated.
        anticipation: How many periods before its treatment a unit may react to it.
    """

    unit: Columns
    time: Columns
    per: Per = field(default=None, repr=False)  # the result's columns show it
    comparison: Literal["not_yet", "never"] = "not_yet"
    anticipation: int = 0

    name, title, treatment = "did", "DiD", "arms"
    roles, streams = ("unit", "time"), False

    def __post_init__(self) -> None:
        names = {one_of("per=", name, ("event_time", *_CELLS)) for name in as_list(self.per)}
        if "event_time" in names and len(names) > 1:
            raise DMLError("For each cohort's event study, pass per=['cohort', 'period'], which has event_time too.")
        object.__setattr__(self, "per", tuple(sorted(names)))
        one_of("comparison=", self.comparison, ("not_yet", "never"))
        check_number("anticipation", self.anticipation, 0, whole=True)

    @property
    def added(self) -> tuple[str, ...]:
        return (*_CELLS, "event_time") if self.per == _CELLS else tuple(as_list(self.per))

    def shows(self, labels: Mapping[str, Any]) -> bool:
        return bool(labels.get("per", self.per) == self.per)

    def objection(self, method: str, roles: Roles) -> str | None:
        if roles.absorb:
            return "DiD needs no fixed effects, since it compares changes over time. Leave out absorb=."
        if roles.propensity:
            return "DiD has a propensity for each cohort and period, so propensity= can only be 'constant'."
        if method not in ("dml2", "unadjusted"):
            return f"method={method!r} cannot estimate a DiD. Use 'dml2', or 'unadjusted' to ignore the controls."
        return None

    def refusal(self, question: Question) -> str | None:
        if question == "sensitivity":
            return "estimand='did' has no bound on the bias from a confounder. Its check is the event study."
        return "estimand='did' gives no effect for each row. To see how it varies, use per=, or fit groups with by=."

    def equations(self, context: Context) -> list[Equation]:
        design, long = context.design, context.design.long
        assert long is not None
        kind = CrossSections if long.panel.table is None else PanelComparisons
        comparisons = kind(design, long, self.comparison == "never", self.anticipation, context.score == "auto")
        self._check(context, comparisons)

        def of_cohort(cohort: int) -> list[Cell]:
            return [cell for each in comparisons.of(cohort) for cell in cells_of(context, long, each)]

        cells = [cell for own in context.work.sample.each(of_cohort, comparisons.cohorts) for cell in own]
        cells.sort(key=lambda cell: (cell.cohort, cell.period))
        (part,), periods, found = design.treatments, long.panel.periods, []
        for outcome in design.outcomes:
            own = [cell for cell in cells if cell.outcome == outcome.name]
            about, alerts = account(comparisons, outcome.name, own)
            for per in _EVERY_PER if context.keeps else [self.per]:
                for key, some in _grouped(per, own, comparisons):
                    labels = {name: value if name == "event_time" else periods[value] for name, value in key.items()}
                    labels |= {"term": part.name, "contrast": part.contrasts[0], "per": per}
                    found.append(average(context, outcome, labels, some, about, alerts))
        return found

    def _check(self, context: Context, comparisons: Comparisons) -> None:
        panel = comparisons.long.panel
        if comparisons.never and not (panel.first_on == NEVER).any():
            raise DMLError("Every unit is treated in the end, so none is never treated. Use comparison='not_yet'.")
        count = len(comparisons.cohorts) * len(panel.periods) * len(context.design.outcomes)
        if count > _MOST_CELLS or 40.0 * count * context.design.rows > context.work.memory_limit:
            limit = f"the limit of {_MOST_CELLS:,}" if count > _MOST_CELLS else "what memory_limit= holds"
            raise DMLError(
                f"{len(comparisons.cohorts):,} cohorts in {len(panel.periods):,} periods make {count:,} effects, past "
                f"{limit}. Round {self.time!r} to longer periods, such as months."
            )


def _grouped(per: Any, cells: Sequence[Cell], comparisons: Comparisons) -> list[tuple[dict[str, int], list[Cell]]]:
    """The cells of each row. Where the periods before treatment are shown, the reference period is a row with none."""
    names = (*per, "event_time") if per == _CELLS else per
    groups: dict[tuple[int, ...], list[Cell]] = defaultdict(list)

    def key(cohort: int, period: int) -> tuple[int, ...]:
        return tuple({"cohort": cohort, "period": period, "event_time": period - cohort}[name] for name in names)

    for cell in cells:
        if "event_time" in names:
            groups.setdefault(key(cell.cohort, comparisons.base(cell.cohort)), [])
        if "event_time" in names or cell.period >= cell.cohort:
            groups[key(cell.cohort, cell.period)].append(cell)
    return [(dict(zip(names, each, strict=True)), groups[each]) for each in sorted(groups)]
