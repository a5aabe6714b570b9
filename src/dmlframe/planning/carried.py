"""The column in which residuals carry their design to `estimate`, through filters, joins and files.

Each row holds a short JSON text, the same for all the rows of a group. Users store it, so every later release must
read `VERSION` 1:

    {"version": 1, "by": [...], "cluster": [...] or null, "weights": [...], "absorb": [...], "folds": [...],
     "learner": "...", "fits": [{"y": {residual: outcome}, "d": {residual: [term, contrast]}, "z": [residual],
                                 "inflation": {residual: factor}, "units": [...], "swept": [...], "withheld": ...}]}

A name that ends in " (computed)" is of a column that `with_residuals` added, with the values of an expression.
A treatment with several arms has a fit for each arm, and anything else has one. A fit may also have
"leftovers": {outcome's residual: {treatment's residual: correlation}}, from `equations/leftovers.py`.
A call that named one has "serial": [...].
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError, listed
from dmlframe.design.columns import observed_levels
from dmlframe.design.computed import COMPUTED
from dmlframe.design.roles import Name, as_list
from dmlframe.sources.base import Source

VERSION = 1
_COLUMN = "dml_design"
_INHERITED = ("cluster", "serial", "weights", "absorb")


def column_name(taken: Iterable[object]) -> str:
    """A free name for the design column, since a frame may hold the residuals of several calls."""
    names, count = set(taken), 1
    while (name := _COLUMN + (f"_{count}" if count > 1 else "")) in names:
        count += 1
    return name


def written(call: dict[str, Any], fits: list[dict[str, Any]]) -> str:
    return json.dumps({"version": VERSION, **call, "fits": fits}, separators=(",", ":"), default=str)


@dataclass(frozen=True, eq=False)
class Carried:
    column: Name
    texts: Any  # the column's distinct values, as a series
    designs: Sequence[dict[str, Any]]  # one for each of those
    names: dict[str, Name]  # the frame's columns, by their names as text
    named: bool  # whether the caller named the residuals, whose names then label the result

    @staticmethod
    def find(source: Source, y: Any) -> Carried | None:
        """The frame's design, or of several, the latest that made the residual `y`."""
        names = {str(name): name for name in (*source.index_names, *source.names)}
        found = []
        for text, name in names.items():
            if re.fullmatch(rf"{_COLUMN}(_\d+)?", text) and len(texts := observed_levels(source.column(name))):
                found.append(Carried(name, texts, [_parsed(name, each) for each in texts], names, y is not None))
        if len(found) > 1 and y is None:  # a design whose residuals were dropped or made again no longer counts
            latest = {name: each for each in found for fit in each.fits for name in fit["y"] if name in names}
            found = list(dict.fromkeys(latest.values())) or found[-1:]
        if len(found) > 1:
            wanted = {str(name) for name in as_list(y)}
            found = [each for each in found if any(wanted & fit["y"].keys() for fit in each.fits)]
            if not found:
                raise DMLError("The frame holds the residuals of several calls. Name those of one in y= and d=.")
        return found[-1] if found else None

    @property
    def fits(self) -> list[dict[str, Any]]:
        """Each fit once, whichever groups have it."""
        fits = {tuple(fit["d"]): fit for design in self.designs for fit in design["fits"]}
        return [fits[key] for key in sorted(fits, key=lambda key: fits[key].get("arm", 0))]

    def columns(self, texts: Sequence[str], role: str) -> list[Any]:
        """The frame's columns that the design names for a role."""
        if lost := [text for text in texts if text not in self.names]:
            raise DMLError(
                f"These residuals were made with {listed(lost)} in {role}=, which the frame no longer has. "
                f"Keep that column, or drop {self.column!r} to estimate without the design."
            )
        # A computed key of the groups has its own title in the result, as in `fit`.
        titles = {text: text.removesuffix(COMPUTED) for text in texts if role == "by" and text.endswith(COMPUTED)}
        return [pl.col(text).alias(titles[text]) if text in titles else self.names[text] for text in texts]

    def completed(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options of `estimate`, with those left out taken from the design."""
        lost = [name for name in as_list(options["y"]) if isinstance(name, str) and name not in self.names]
        if lost and any("arm" in fit for fit in self.fits):
            raise DMLError(
                f"Unknown column in y=: {lost[0]!r}. Each arm has an outcome's residual of its own: call estimate() "
                "with no arguments."
            )
        inherited = [*_INHERITED, *(() if self.named else ("by",))]
        inherited += ["folds"] if "dml1" in as_list(options["method"]) else []
        found = {}
        for role in inherited:
            if options.get(role) is None:
                if any(design.get(role) != self.designs[0].get(role) for design in self.designs):
                    raise DMLError(f"These rows' residuals were made with different {role}=. Estimate them apart.")
                found[role] = self.designs[0].get(role) and self.columns(self.designs[0][role], role)
        for role in () if self.named else "ydz":
            if options[role] is None:
                found[role] = self.columns(list(dict.fromkeys(name for fit in self.fits for name in fit[role])), role)
        return options | found

    @property
    def marks(self) -> tuple[Name, ...]:
        fits = [fit for design in self.designs for fit in design["fits"]]
        return tuple(self.columns(sorted({name for fit in fits for name in (*fit["units"], *fit["swept"])}), "x"))

    def facts(self, counts: Ints, treatments: Sequence[Name]) -> dict[str, Any]:
        """What `with_residuals` found, for rows that hold each design so many times: the `units`, the `swept` levels,
        why an interval was `withheld`, and each outcome's `inflation` and `leftovers`, which pooled groups average.
        """
        wanted, present = {str(name) for name in treatments}, []
        for place in np.flatnonzero(counts[: len(self.designs)]).tolist():
            fits = self.designs[place]["fits"]
            fits = [fit for fit in fits if wanted & fit["d"].keys()] or fits
            present += [(int(counts[place]), fit) for fit in fits[:1]]
        if not present:
            return {}
        first, weights = max(present, key=lambda each: each[0])[1], [count for count, _ in present]
        inflation = {
            self.names[name]: float(np.average([fit["inflation"].get(name, 1) for _, fit in present], weights=weights))
            for name in first["inflation"]
            if name in self.names
        }
        leftovers: dict[Name, dict[str, float]] = {}
        for count, fit in present:
            for name, found in fit.get("leftovers", {}).items():
                mean = leftovers.setdefault(self.names.get(name, name), {})
                mean |= {term: mean.get(term, 0) + value * count / sum(weights) for term, value in found.items()}
        marks = {kind: tuple(self.columns(first[kind], "x")) for kind in ("units", "swept")}
        withheld = first["withheld"] if len(present) == 1 else None
        return {"inflation": inflation, "leftovers": leftovers, "withheld": withheld, **marks}


def _parsed(column: Name, text: Any) -> dict[str, Any]:
    try:
        design = json.loads(text)
        version = design["version"]
    except (ValueError, TypeError, KeyError):
        raise DMLError(f"Column {column!r} does not hold what with_residuals wrote there. Drop or rename it.") from None
    if version != VERSION:
        raise DMLError(f"Column {column!r} was written by a later release of dmlframe. Upgrade to read it.")
    return design
