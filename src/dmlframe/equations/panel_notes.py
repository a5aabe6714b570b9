"""What a difference in differences left out: units, periods, rows and controls."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmlframe.core.errors import DMLError, listed
from dmlframe.design.panel import NEVER, Panel
from dmlframe.design.roles import Name
from dmlframe.equations.base import Own
from dmlframe.equations.cells import Cell
from dmlframe.equations.comparisons import Comparisons

_MANY = 0.5  # of the units whose treatment begins in the data; losing more of them calls for a warning
_SURVEYS = "Units have several rows in a period, which are read as repeated cross-sections."


def account(comparisons: Comparisons, outcome: Name, cells: Sequence[Cell]) -> tuple[Own, list[str]]:
    """The row count and the remarks that all of one outcome's estimates share, and their warnings."""
    panel, missing = comparisons.long.panel, np.isnan(comparisons.outcome(outcome))
    units, alerts = _left_out(panel, comparisons.anticipation), []
    if not (estimated := sum(cell.period >= cell.cohort for cell in cells)):
        empty = np.flatnonzero(np.bincount(panel.period, ~missing) == 0).tolist()
        causes = [*units, *([f"It is missing throughout {listed(map(panel.title, empty))}."] if empty else [])]
        cause = " ".join(causes) or "If all are treated at once, the effect cannot be told from a trend."
        raise DMLError(
            f"No treated unit can be compared with an untreated one on {outcome!r}, in a treated period and in the "
            f"last one before. {cause}"
        )
    for name in dict.fromkeys(name for cell in cells for name in cell.unmeasured):
        if all(name in cell.unmeasured for cell in cells):
            raise DMLError(
                f"Control {name!r} is all but missing on one side of every comparison, in the periods that it needs. "
                "If it never changes, fill it in from each unit's other rows. Otherwise leave it out."
            )
        cohorts = dict.fromkeys(panel.title(cell.cohort) for cell in cells if name in cell.unmeasured)
        alerts.append(
            f"Control {name!r} is all but missing for the cohort of {listed(cohorts)}, and is left out there."
        )
    if dropped := max(cell.dropped for cell in cells):
        alerts.append(
            f"Up to {dropped:,} {'rows' if panel.table is None else 'units'} lack a control and are left out of a "
            "comparison. missing='indicator' keeps them."
        )
    if missing.any():
        alerts.append(f"Dropped {np.count_nonzero(missing):,} rows in which {outcome!r} is missing.")
    remarks = [_SURVEYS] if panel.table is None else []
    begun, (_, dated) = (panel.last_off >= 0) & (panel.first_on != NEVER), panel.cohorts(comparisons.anticipation)
    (alerts if np.count_nonzero(begun & ~dated) > _MANY * np.count_nonzero(begun) else remarks).extend(units)
    if lost := (wanted := sum(len(panel.periods) - cohort for cohort in comparisons.cohorts)) - estimated:
        remarks.append(
            f"{lost:,} of {wanted:,} pairs of a cohort and a treated period have nobody to compare, and are left out."
        )
    return Own(int(np.count_nonzero(~missing)), remarks=tuple(remarks)), alerts


def _left_out(panel: Panel, anticipation: int) -> tuple[str, ...]:
    """Notes that count the treated units which have no period to be compared with, and those that come late."""
    (start, dated), late, always = panel.cohorts(anticipation), panel.entry > 0, panel.last_off < 0
    others = (start != NEVER) & ~always & ~dated
    gap = others & (start != panel.first_on)
    counts = {
        "are treated from the start, and are left out": always & ~late,
        "enter late and already treated, and are left out": always & late,
        "are not seen just before their first treated period, and serve only for comparison (anticipation= allows "
        "such a gap)": gap,
        "have no period before those of anticipation, and are left out": others & ~gap,
        "enter late, and count in the periods that they have": late & ~always,
    }
    total = len(late)
    return tuple(
        f"{np.count_nonzero(units):,} of {total:,} units {what}." for what, units in counts.items() if units.any()
    )
