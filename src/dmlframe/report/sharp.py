"""Altair charts that save as sharp PNG files. It needs Altair as it loads, so `charts` imports it late."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dmlframe.report.extras import optional

_altair = optional("altair")
_PPI = 300  # what journals ask for; Altair's own 72 blurs on a page or a slide


class _Sharp:
    def save(self, fp: Any, format: str | None = None, *args: Any, **options: Any) -> None:
        """Altair's `save`. A PNG has 300 pixels to the inch, unless you give `ppi` or `scale_factor`."""
        kind = format or (Path(fp).suffix[1:] if isinstance(fp, (str, Path)) else None)
        if kind == "png" and len(args) < 2 and "scale_factor" not in options:
            options.setdefault("ppi", _PPI)
        super().save(fp, format, *args, **options)  # type: ignore[misc]


class LayerChart(_Sharp, _altair.LayerChart):  # type: ignore[name-defined]
    """A chart of one panel."""


class FacetChart(_Sharp, _altair.FacetChart):  # type: ignore[name-defined]
    """A chart of several panels."""
