"""Stored things as plain data: a description for JSON, and the bytes of their arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from functools import cache
from types import UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from dmlframe.core.arrays import Floats, Ints

Attached = Annotated[Any, "attached"]  # a column's name; or an object that only a pickle can carry
_WHOLE, _REAL = ("<i1", "<i2", "<i4", "<i8"), ("<f4", "<f8")
KINDS: dict[str, type[Stored]] = {}


class DamagedError(Exception):
    """A description that no release has written."""


class UnknownKindError(Exception):
    """A description that a later release may have written."""


def require(condition: Any, what: str) -> None:
    if not condition:
        raise DamagedError(what)


class Stored:
    """A frozen dataclass that a file can hold, under the name `kind`.

    A field is a `bool`, `int`, `float`, `str`, `Floats`, `Ints`, `Attached`, another `Stored`, a tuple of any one of
    those, or a union of the scalars, a `Stored` and None. Reading checks each field's type, and then calls `check`.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def check(self) -> None:
        """`require` whatever a prediction relies on: shapes that agree, and places that exist."""


@cache
def _types(name: str) -> dict[str, Any]:
    kind: Any = KINDS[name]
    hints = get_type_hints(kind, include_extras=True)
    return {each.name: hints[each.name] for each in fields(kind)}


def _is_name(value: Any) -> bool:
    return type(value) in (str, int) or (type(value) is tuple and all(map(_is_name, value)))


@dataclass
class Writer:
    """Turns stored things into plain data, and collects their arrays' bytes."""

    arrays: bytearray = field(default_factory=bytearray)
    attached: list[Any] = field(default_factory=list)

    def plain(self, value: Any) -> Any:
        if isinstance(value, Stored):
            own = ((name, hint, getattr(value, name)) for name, hint in _types(value.kind).items())
            return {"kind": value.kind} | {
                name: self._attach(each) if hint == Attached else self.plain(each) for name, hint, each in own
            }
        if isinstance(value, tuple):
            return [self.plain(each) for each in value]
        if isinstance(value, np.ndarray):
            return self._array(value)
        value = value.item() if isinstance(value, np.generic) else value
        return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value

    def _attach(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if _is_name(value):
            return value
        self.attached.append(value)
        return {"attached": len(self.attached) - 1}

    def _array(self, values: np.ndarray) -> dict[str, Any]:
        """In the smallest type that loses nothing."""
        with np.errstate(over="ignore"):
            forms = (values.astype(dtype) for dtype in (_REAL if values.dtype.kind == "f" else _WHOLE))
            small = next(each for each in forms if np.array_equal(each, values, equal_nan=True))
        start = len(self.arrays)
        self.arrays += small.tobytes()
        return {"type": "<" + small.dtype.str[1:], "shape": list(values.shape), "start": start}


@dataclass
class Reader:
    """Turns plain data back into stored things, checking each field's type."""

    arrays: bytes
    attached: list[Any]

    def value(self, plain: Any, hint: Any) -> Any:
        if hint == Attached:
            return self._attached(plain)
        if hint in (Floats, Ints):
            return self._array(plain, hint == Floats)
        if get_origin(hint) is tuple:
            require(type(plain) is list, "a list is missing")
            return tuple(self.value(each, get_args(hint)[0]) for each in plain)
        options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        if type(plain) is dict and "kind" in plain:
            return self._stored(plain, options)
        if type(plain) is dict and float in options:
            return float(plain["float"])
        if type(plain) is int and int not in options and float in options:
            return float(plain)
        require(type(plain) in options, "a field has the wrong type")
        return plain

    def _stored(self, plain: dict[str, Any], options: tuple[Any, ...]) -> Stored:
        if (kind := KINDS.get(plain["kind"])) is None:
            raise UnknownKindError(plain["kind"])
        require(issubclass(kind, options), f"{kind.kind!r} is out of place")
        require(plain.keys() == {"kind", *_types(kind.kind)}, f"{kind.kind!r} has the wrong fields")
        made = kind(**{name: self.value(plain[name], hint) for name, hint in _types(kind.kind).items()})
        made.check()
        return made

    def _attached(self, plain: Any) -> Any:
        if type(plain) is dict:
            return self.attached[plain["attached"]]
        name = tuple(map(self._attached, plain)) if type(plain) is list else plain
        require(_is_name(name), "a column has no name")
        return name

    def _array(self, plain: Any, real: bool) -> np.ndarray:
        dtype, shape, start = plain["type"], plain["shape"], plain["start"]
        require(dtype in (_REAL if real else _WHOLE), "an array has the wrong type")
        require(all(type(each) is int and each >= 0 for each in (*shape, start)), "an array has no shape")
        values = np.frombuffer(self.arrays, dtype, math.prod(shape), start)
        return values.reshape(shape).astype(np.float64 if real else np.int64)
