"""Made-up results, and readers of what the charts and tables hold."""

from xml.etree import ElementTree

import polars as pl
from lxml import html

AWKWARD = "<b>a&b</b> 5%_x \\y $1$ *{{m^2}} [k.j] \"q'"
AWKWARD_LATEX = (
    r"\textless{}b\textgreater{}a\&b\textless{}/b\textgreater{} 5\%\_x \textbackslash{}y \$1\$ "
    r"*\{\{m\textasciicircum{}2\}\} [k.j] " + "\"q'"
)
X = ["x1", "x2", "x3"]


def result(estimate, by=None, **columns):
    """A tidy frame. Unless `columns` say otherwise, standard errors are 0.1."""
    labels = {"term": "d", "method": "dml2", "learner": "lasso", "outcome": "y", "estimand": "coef"}
    values = {**(by or {}), **labels, "n_obs": 1200, "note": None, "p_value": 0.02, "estimate": estimate}
    frame = pl.DataFrame({**values, "std_error": 0.1, **columns})
    bounds = {"conf_low": -2, "conf_high": 2}
    return frame.with_columns(
        (pl.col("estimate") + sign * pl.col("std_error")).alias(name)
        for name, sign in bounds.items()
        if name not in columns
    )


def records(chart, field=None):
    return [record for record in chart.data["values"] if field is None or record.get(field) is not None]


def drawn_text(chart, folder):
    """Every piece of text in the rendered SVG, in the order drawn."""
    chart.save(folder / "chart.svg")
    return [each.strip() for each in ElementTree.parse(folder / "chart.svg").getroot().itertext() if each.strip()]


def cells(markup):
    """The text of each row of an HTML table."""
    return [
        [cell.text_content().replace("\u200b", "").strip() for cell in row]
        for row in html.fromstring(markup).iter("tr")
    ]
