"""What a paper needs of a table's LaTeX, and Great Tables does not write: a number, a label, and page breaks."""

from __future__ import annotations

import re
from typing import Any

from dmlframe.core.errors import DMLError

RULE = "\x1e"  # in a cell, asks for a line above its row; `printable` keeps it out of users' text
_LABEL = re.compile(r"[A-Za-z0-9:._/+-]+")
_UNNUMBERED = re.compile(r"\\caption\*\{\n\{\\large (.*?)\}(?: \\\\\n\{\\small (.*?)\})?\n\}", re.DOTALL)
_OWN_SIZE = r"\fontsize{10.5pt}{12.6pt}\selectfont"  # unless the caller has chosen another
_HEAD = re.compile(r"\\toprule\n.*?\\midrule\\addlinespace\[2\.5pt\]", re.DOTALL)


def label_of(given: Any, caption: str) -> str:
    """The key for `\\ref`. It cannot be escaped, so one that LaTeX might misread is refused."""
    if given is None:
        return "tab:" + ("-".join(re.findall("[a-z0-9]+", caption.lower())) or "effects")
    if not isinstance(given, str) or not _LABEL.fullmatch(given):
        raise DMLError(
            f"label= is the table's key in LaTeX, such as 'tab:effects', made of letters, digits and :._/+- only, "
            f"not {given!r}. To rename columns or values, use labels=."
        )
    return given


def for_a_paper(latex: str, label: str, long: bool) -> str:
    def numbered(found: re.Match[str]) -> str:
        return rf"\caption{{{': '.join(filter(None, found.groups()))}}}\label{{{label}}}"

    latex = _UNNUMBERED.sub(numbered, latex, count=1)
    latex = re.sub(f"^(.*){RULE}", r"\\midrule\n\1", latex, flags=re.MULTILINE)
    # The document's own small size and narrow gaps let six columns fit across an article's page.
    latex = latex.replace(_OWN_SIZE, r"\small" + ("" if long else r"\setlength{\tabcolsep}{2pt}"), 1)
    if long:
        # Each page repeats the headings, and no page ends between an estimate and what stands beneath it.
        latex = _HEAD.sub(lambda head: f"{head[0]}\n\\endfirsthead\n{head[0]}\n\\endhead", latex, count=1)
        latex = re.sub(r"\\\\\n(?= &)", r"\\\\*\n", latex)
    else:
        latex = latex.replace(r"\begin{tabular*}", "\\medskip\n\\begin{tabular*}", 1)
    latex = latex.replace(
        r"\begin{minipage}{\linewidth}", r"\par\smallskip\noindent\begin{minipage}{\linewidth}\footnotesize", 1
    )
    return f"% Needs \\usepackage{{booktabs{',longtable' if long else ''}}}\n{latex}"
