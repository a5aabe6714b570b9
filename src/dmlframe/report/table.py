"""The publication table of a tidy result."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from dmlframe.core.errors import DMLError, check_number, one_of
from dmlframe.design.roles import Columns
from dmlframe.report.bounds import arrange_bounds
from dmlframe.report.charts import effect_title, titled
from dmlframe.report.estimates import Labels, printable, read
from dmlframe.report.extras import optional
from dmlframe.report.formats import as_html, as_latex
from dmlframe.report.grid import Grid, arrange
from dmlframe.report.latex import RULE, for_a_paper, label_of

if TYPE_CHECKING:
    from great_tables import GT

_PAGE = 44  # lines; LaTeX would let a longer float run off the page, and lose its last rows
_RAISE = "\x1f"  # parts a cell's text from its superscript; `printable` keeps it out of users' text


def table(
    frame: Any,
    *,
    columns: Columns = None,
    beneath: Literal["std_error", "interval"] = "std_error",
    digits: int | None = None,
    stars: bool = True,
    labels: Labels | None = None,
    title: str | None = None,
    label: str | None = None,
) -> GT:
    """A tidy result as a Great Tables table, with `as_raw_html()` and `as_latex()`. It needs `dmlframe[table]`.

    Args:
        frame: A result of `fit`, `estimate`, `group_effects` or `sensitivity`, after any filter or sort.
        columns: The columns whose values go across. By default outcomes, methods and learners, up to six columns.
        beneath: What stands beneath each estimate.
        digits: Decimal places. By default each outcome and term gets three figures of its standard errors.
            A lift is shown as a percentage, with this many places.
        stars: Whether to mark p-values below 0.1, 0.05 and 0.01. They follow `p_adjusted` where there is one.
        labels: Text to show in place of a column's name or a value, such as `{"nettfa": "Net assets"}`.
        title: Above the table. In LaTeX it is the numbered caption, which by default names the treatment and the
            outcome. `""` is none.
        label: The key by which LaTeX refers to the table. By default it is made from the caption, as in
            `tab:effect-of-d-on-y`.
    """
    optional("great_tables")
    one_of("beneath=", beneath, ("std_error", "interval"))
    check_number("digits", digits, 0, 15, whole=True, optional=True)
    estimates = read(frame, labels, bounds=True)
    caption = effect_title(estimates)
    if "bound_low" not in estimates.columns:
        under = beneath if "std_error" in estimates.columns else "interval"
        grid = arrange(estimates, estimates.chosen("columns", columns), under, digits, stars)
    elif columns is None:
        grid, caption = arrange_bounds(estimates, digits), titled("Sensitivity to confounding", estimates)
    else:
        raise DMLError("A table of sensitivity bounds has fixed columns. Leave columns= out, and filter the frame.")
    caption = caption if title is None else printable(title)
    made = _render(grid, caption, label_of(label, caption))
    return made.tab_header(_verbatim()(caption)) if title else made


def _render(grid: Grid, caption: str, label: str) -> GT:
    from great_tables._gt_data import FormatFns  # what `fmt` takes, to format for each kind of output

    text, columns = _verbatim(), {f"c{place}": column for place, column in enumerate(grid.columns)}
    cells = {name: [_RAISE.join(filter(None, cell)) for cell in column.cells] for name, column in columns.items()}
    cells["c0"] = [RULE * (row in grid.rules) + cell for row, cell in enumerate(cells["c0"])]
    made = _numbered()(pl.DataFrame(cells))
    made._paper = caption, label, len(cells["c0"]) + len(grid.notes) > _PAGE
    made = (
        made.fmt(FormatFns(html=_html_cell, latex=_latex_cell, default=_html_cell))
        .cols_label({name: text(column.heading) for name, column in columns.items()})
        .cols_align("center")
        .cols_align("left", [name for name, column in columns.items() if column.is_label])
        # Options, and no cell styles: those make `as_latex` warn.
        .tab_options(
            table_font_size="14px",
            table_body_hlines_style="none",
            data_row_padding="2px",
            data_row_padding_horizontal="10px",
            column_labels_padding_horizontal="10px",
        )
    )
    for place, (spanner, names) in enumerate(groupby(columns, lambda name: columns[name].spanner)):
        if spanner:
            made = made.tab_spanner(text(spanner), list(names), id=f"s{place}")
    for note in grid.notes:
        made = made.tab_source_note(text(note))
    return made


def _html_cell(cell: str) -> str:
    text, _, raised = cell.removeprefix(RULE).partition(_RAISE)
    return as_html(text) + (raised and f"<sup>{raised}</sup>")


def _latex_cell(cell: str) -> str:
    text, _, raised = cell.removeprefix(RULE).partition(_RAISE)
    return as_latex(text) + (raised and rf"\textsuperscript{{{raised}}}") + RULE * cell.startswith(RULE)


@cache
def _numbered() -> Any:
    base = optional("great_tables").GT

    class Table(base):  # type: ignore[misc, valid-type]
        """A Great Tables table whose LaTeX has a numbered caption and a label."""

        _paper: tuple[str, str, bool]  # the caption to use if it has no title, the label, and whether it is long

        def as_latex(self, use_longtable: bool | None = None, tbl_pos: str | None = None) -> str:
            """The table as LaTeX. By default one that is longer than a page is a `longtable`."""
            caption, label, long = self._paper
            long = long if use_longtable is None else use_longtable
            titled = self.tab_header(_verbatim()(caption)) if caption and self._heading.title is None else self
            return for_a_paper(base.as_latex(titled, long, tbl_pos), label, long)

    return Table


@cache
def _verbatim() -> Callable[[str], Any]:
    """Text that stays text. Great Tables would read `{{ }}` in a plain string as units."""
    html: Any = type(optional("great_tables").html(""))

    class Verbatim(html):
        def to_html(self) -> str:
            return as_html(self.text)

        def to_latex(self) -> str:
            return as_latex(self.text)

    return Verbatim
