"""Numbers as text, and text as HTML or LaTeX."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Callable

import numpy as np

from dmlframe.report.estimates import Estimates, distinct

STARS = (0.1, 0.05, 0.01)
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}"},
    **{"−": "$-$", "∞": r"$\infty$", "—": r"\textemdash{}", "√": r"$\surd$", "\N{MULTIPLICATION SIGN}": r"$\times$"},
}


def as_latex(text: str) -> str:
    escaped = re.sub("-(?=-)", "-{}", "".join(_LATEX.get(each, each) for each in text))
    # After the \\ that ends the line before, these two would be read as its arguments.
    return re.sub(r"^(\s*[\[*])", r"{}\1", escaped, flags=re.MULTILINE)


def as_html(text: str) -> str:
    """Escape text, also double braces, which Great Tables reads as units, and dollars, which start maths."""
    return html.escape(text).replace("{", "&#123;").replace("}", "&#125;").replace("$", "<span>$</span>")


def stars(p_value: float) -> str:
    return "*" * sum(bool(p_value < cutoff) for cutoff in STARS)


def p_text(p_value: float) -> str:
    return "" if math.isnan(p_value) else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def count_text(count: float) -> str:
    return "" if math.isnan(count) else f"{count:,.0f}"


def number_formats(estimates: Estimates, digits: int | None = None) -> list[Callable[[float], str]]:
    """Each row's format. Rows in the same units share their decimals: three figures of a typical standard error.

    Where none of them has a standard error, the estimates stand in. A lift is a percentage.
    """
    units = np.char.add(estimates.joined(["outcome", "term", "coefficient"]), estimates.scales)
    errors, sizes = estimates.numbers("std_error"), np.abs(estimates.numbers("estimate"))
    formats, lifts = {}, np.array(estimates.lifts)
    for unit in distinct(units):
        own = (sizes if np.isnan(errors[units == unit]).all() else errors)[units == unit]
        percent = bool(lifts[units == unit].all())
        own = own[(own > 0) & np.isfinite(own)] * (100 if percent else 1)
        typical, least = (np.median(own), own.min()) if len(own) else (1.0, 1.0)
        decimals = max(2 - math.floor(math.log10(typical)), -math.floor(math.log10(least)), 0)
        extreme = digits is None and (decimals > 7 or typical > 1e11)
        formats[unit] = _format(".2e" if extreme else f",.{decimals if digits is None else digits}f", percent)
    return [formats[unit] for unit in units]


def _format(spec: str, percent: bool) -> Callable[[float], str]:
    def show(value: float) -> str:
        if math.isnan(value):
            return ""
        digits = "∞" if math.isinf(value) else format(abs(value) * (100 if percent else 1), spec)
        sign = "−" if value < 0 and digits.strip("0.") else ""
        return sign + digits + ("%" if percent and math.isfinite(value) else "")

    return show
