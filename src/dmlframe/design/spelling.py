"""Text that is written as Stata, fixest or a formula would have it, and how to write it here."""

from __future__ import annotations

import re
from collections.abc import Collection

from dmlframe.design.roles import Name

TAKE_FORMULAS = ("x", "z", "always", "on")
_FACTOR = re.compile(r"(?:C|i|factor|as\.factor)\((.+)\)|i\.(.+)")
_METHODS = {"log": "log()", "ln": "log()", "log1p": "log1p()", "log10": "log10()", "sqrt": "sqrt()", "exp": "exp()"}
_METHODS |= {"abs": "abs()", "asinh": "arcsinh()", "arcsinh": "arcsinh()"}


def respelled(text: str, role: str, columns: Collection[Name]) -> str | None:
    """The code that means what `text` does in this role, if the columns that it mentions exist."""
    parts = [part.strip() for part in text.split("+")]
    if role in TAKE_FORMULAS:
        terms = [_as_term(part, columns) for part in parts]
        return f'dmlframe.formula("{" + ".join(filter(None, terms))}")' if all(terms) else None
    items = [_as_item(part, role, columns) for part in parts]
    if not all(items):
        return None
    return items[0] if len(items) == 1 else f"[{', '.join(filter(None, items))}]"


def _variable(text: str, columns: Collection[Name]) -> tuple[str, bool] | None:
    """The column that some text names, and whether it is marked as a factor."""
    text, factor = text.strip(), _FACTOR.fullmatch(text.strip())
    name = text if text in columns else (factor[1] or factor[2]) if factor else text.removeprefix("c.")
    return (name, bool(factor) and text not in columns) if name in columns else None


def _crossed(text: str, columns: Collection[Name]) -> tuple[str, list[tuple[str, bool]]] | None:
    """The operator and the variables of an interaction, or of one variable."""
    pieces = re.split(r"(##|[#^:*])", text)
    variables = [found for piece in pieces[::2] if (found := _variable(piece, columns))]
    if len(variables) < len(pieces[::2]) or len(set(pieces[1::2])) > 1:
        return None
    operator = pieces[1] if len(pieces) > 1 else ":"
    if operator in ("^", "#", "##"):  # fixest and Stata cross categories, unless told otherwise
        pairs = zip(variables, pieces[::2], strict=True)
        variables = [(name, not piece.strip().startswith("c.")) for (name, _), piece in pairs]
    return operator, variables


def _power(text: str, columns: Collection[Name]) -> tuple[str, str] | None:
    found = re.fullmatch(r"(.+?)\s*(?:\^|\*\*)\s*(\d+)", re.sub(r"^I\((.+)\)$", r"\1", text))
    return (found[1], found[2]) if found and found[1] in columns else None


def _call(text: str, columns: Collection[Name]) -> tuple[str, str] | None:
    found = re.fullmatch(r"(?:np\.)?(\w+)\((.+)\)", text)
    return (_METHODS[found[1]], found[2]) if found and found[1] in _METHODS and found[2] in columns else None


def _as_term(text: str, columns: Collection[Name]) -> str | None:
    def quoted(name: str) -> str:
        return name if name.isidentifier() else f"`{name}`"

    if crossed := _crossed(text, columns):
        operator, variables = crossed
        factors = [f"C({quoted(name)})" if factor else quoted(name) for name, factor in variables]
        if len(set(factors)) < len(factors):  # a formula crosses nothing with itself
            square = f"I({' * '.join(factors)})"
            return f"{factors[0]} + {square}" if operator == "##" else square
        return ("*" if operator in ("*", "##") else ":").join(factors)
    if power := _power(text, columns):
        return f"I({quoted(power[0])}**{power[1]})"
    if call := _call(text, columns):
        function = call[0].removesuffix("()")
        return f"{function if function in ('log', 'log10', 'exp') else 'np.' + function}({quoted(call[1])})"
    return text if re.fullmatch(r"(bs|cr|poly|center|scale|I)\(.+\)|\(.+\)\s*(\^|\*\*)\s*\d", text) else None


def _as_item(text: str, role: str, columns: Collection[Name]) -> str | None:
    if crossed := _crossed(text, columns):
        names, factors = [name for name, _ in crossed[1]], [factor for _, factor in crossed[1]]
        if len(names) == 1:
            return f'"{names[0]}"' + (", reference=<the untreated level>" if role == "d" and factors[0] else "")
        if role in ("y", "d", "weights", "propensity", "cost", "rule"):
            product = " * ".join(f'pl.col("{name}")' for name in names)
            return f'({product}).alias("{text}")'
        quoted = ", ".join(f'"{name}"' for name in names)
        return f"[{quoted}]" if role in ("by", "stratify", "column") else f"pl.struct({quoted})"
    if power := _power(text, columns):
        return f'(pl.col("{power[0]}") ** {power[1]}).alias("{text}")'
    call = _call(text, columns)
    return f'pl.col("{call[1]}").{call[0]}' if call else None
