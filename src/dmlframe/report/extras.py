"""The optional libraries, and what to install when one is missing."""

from __future__ import annotations

from importlib import import_module
from typing import Any

_EXTRAS = {"altair": "plot", "great_tables": "table", "maketables": "table"}


def optional(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        extra = _EXTRAS[name]
        raise ModuleNotFoundError(
            f"{extra.capitalize()}s need {error.name or name}. Install it with: pip install 'dmlframe[{extra}]'",
            name=error.name,
        ) from error
