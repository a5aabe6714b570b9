"""One table, saved as people and spreadsheets save it, and read with each library's defaults."""

import io

import pandas as pd
import polars as pl
import pytest
from clean_data import clean, fit, put, refusal, warned
from helpers import assert_same
from polars import col

TABLE = clean(90).select(
    spend=(col("y") * 700 + 5000).round(2),
    treated=col("t").replace_strict({0: "no", 1: "yes"}),
    score=col("a").round(3),
    region="region",
    member=col("b") > 0,
)
TEXT = TABLE.cast(pl.String)
ROLES = {"y": "spend", "d": "treated", "x": ["score", "region", "member"]}
HEADER, BODY = TABLE.write_csv().split("\n", 1)


@pytest.fixture(params=[pl.read_csv, pd.read_csv], ids=["polars", "pandas"])
def read(request):
    return lambda text: request.param(io.BytesIO(text.encode()))


def saved(*changes, **settings):
    return TEXT.with_columns(changes).write_csv(**settings)


HARMLESS = {
    "as it is": saved(),
    "byte order mark": saved(include_bom=True),
    "Windows line ends": saved(line_terminator="\r\n"),
    "every field quoted": saved(quote_style="always"),
    "exponents": TABLE.write_csv(float_scientific=True),
    "capital booleans": saved(col("member").str.to_uppercase()),
    "capital labels": saved(col("treated", "region").str.to_uppercase()),
    "labels padded alike": saved(col("treated", "region").str.pad_end(8)),
    "columns reversed": TABLE.select(reversed(TABLE.columns)).write_csv(),
    "a separator after each row": saved().replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", HARMLESS)
def test_a_harmless_form_gives_the_clean_answer(read, form):
    assert_same(fit(read(HARMLESS[form]), **ROLES), fit(TABLE, **ROLES))


def test_rows_of_bare_separators_are_dropped_and_counted(read):
    result, (message,) = warned(fit, read(saved() + ",,,,\n,,,,\n"), **ROLES)
    assert message.startswith("Dropped 2 rows")
    assert_same(result, fit(TABLE, **ROLES))


def test_a_row_of_totals_is_dropped_for_its_empty_cells(read):
    result, (message,) = warned(fit, read(saved() + f"{TABLE['spend'].sum():.2f},,,Total,\n"), **ROLES)
    assert message.startswith("Dropped 1 rows")
    assert_same(result, fit(TABLE, **ROLES))


MISREAD = {
    "semicolons": (saved(separator=";"), "wrong separator"),
    "tabs": (saved(separator="\t"), "wrong separator"),
    "decimal commas": (saved(col("spend", "score").str.replace(".", ",", literal=True)), "'spend' is text that holds"),
    "thousands": (saved(col("spend").str.replace(r"(\d)(\d{3})\.", "$1,$2.")), "'spend' is text that holds numbers"),
    "currency": (saved(("$" + col("spend")).alias("spend")), "'spend' is text that holds numbers (such as '$"),
    "typographic minus": (saved(col("score").str.replace("-", "−")), "'score' is text that holds numbers (such as '−"),
    "brackets": (saved(col("score").str.replace("-(.*)", "($1)")), "'score' is text that holds numbers (such as '("),
    "an error cell": (saved(put("score", "#DIV/0!", [4])), "beside '#DIV/0!'"),
    "a row of units": (f"{HEADER}\nEUR,,points,,\n{BODY}", "beside 'EUR'"),
    "two files joined": (saved() + saved(), "beside 'spend'"),
    "a title": (f"Report,,,,\n{saved()}", "Unknown column in y=: 'spend'. Choose from 'Report'"),
    "a capital header": (f"{HEADER.upper()}\n{BODY}", "Did you mean 'SPEND'?"),
    "spaces after separators": (saved().replace(",", ", "), "Did you mean ' treated'?"),
    "a padded label": (saved(put("region", " west ", [0])), "differ only in case or spaces: ' west ', 'west'"),
    "mixed case": (saved(put("treated", "Yes", [0])), "differ only in case or spaces: 'Yes', 'yes'"),
    "dates": (saved(pl.format("{}/1/2024", pl.int_range(90) % 28 + 1).alias("score")), "text that holds dates"),
    "only a header": (f"{HEADER}\n", "The frame is empty"),
}


@pytest.mark.parametrize("form", MISREAD)
def test_a_misread_file_has_its_cause_named(read, form):
    text, words = MISREAD[form]
    assert words in refusal(read(text), **ROLES)


def test_na_cells_are_missing_to_pandas_and_text_to_polars():
    text = saved(put("score", "NA", [0])).encode()
    assert "beside 'NA'" in refusal(pl.read_csv(text), **ROLES)
    for frame in (pd.read_csv(io.BytesIO(text)), pl.read_csv(text, null_values="NA")):
        result, messages = warned(fit, frame, **ROLES)
        assert messages == ["Dropped 1 rows with missing values ('score': 1)."]
        assert_same(result, fit(TABLE[1:], **ROLES))
