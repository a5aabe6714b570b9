"""Which fits of an analysis a diagnostic chart shows, and what it calls them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dmlframe.core.errors import listed
from dmlframe.report.charts import Rows, pick
from dmlframe.report.estimates import Estimates, read
from dmlframe.report.extras import optional
from dmlframe.results.tidy import frame
from dmlframe.results.values import Estimate, Evidence, Results


@dataclass(frozen=True, eq=False)
class Fits:
    rows: tuple[Estimate, ...]
    labels: Estimates
    left_out: str

    def __iter__(self) -> Iterator[tuple[str, Estimate, Evidence]]:
        """Each fit's panel name, row and evidence."""
        panels = self.labels.joined(self.labels.varying(self.labels.keys), named=True)
        for panel, row in zip(panels, self.rows, strict=True):
            assert row.evidence is not None
            yield panel, row, row.evidence

    def captions(self, *lines: str) -> list[str]:
        return [self.labels.shared([*self.labels.groups, "method", "learner", "estimand"]), *lines, self.left_out]


def choose(results: Results, rows: Rows, suits: Callable[[Estimate, Evidence], bool], refusal: str) -> Fits:
    optional("altair")
    labels = listed(dict.fromkeys(row.request.estimand.label for row in results.rows))
    refusal = f"{refusal} This analysis has estimand={labels}."
    if all(row.evidence is None for row in results.rows):
        refusal = f"No row has an estimate. The first: {' '.join(results.rows[0].notes)}"
    usable = [row.evidence is not None and suits(row, row.evidence) for row in results.rows]
    places, left_out = pick(rows, usable, refusal)
    chosen = tuple(results.rows[place] for place in places)
    return Fits(chosen, read(frame(results, chosen, []), needs="term"), left_out)
