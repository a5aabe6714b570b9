"""Named tuples that kernels take by reference.

numba spells a tuple out in every call, and an array takes seven values or more. Steps that hand on a tuple of many
arrays then cost more to compile than their own loops. Kernels can only read the fields of such a tuple, by name.
"""

from __future__ import annotations

import functools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox


class _Reference(types.Type):
    def __init__(self, whole: Any) -> None:
        self.whole = whole
        super().__init__(name=f"dmlframe.Reference({whole})")

    @property
    def mangling_args(self) -> Any:
        return "Reference", (self.whole,)


@register_model(_Reference)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, manager.lookup(kind.whole).get_value_type().as_pointer())


@functools.cache
def by_reference(kind: type) -> None:
    """Have kernels take this class of named tuple by reference, when it comes from Python."""
    plain = typeof_impl.dispatch(tuple)
    typeof_impl.register(kind, lambda value, context: _Reference(plain(value, context)))


@unbox(_Reference)
def _unbox(kind: Any, value: Any, c: Any) -> Any:
    native = c.unbox(kind.whole, value)
    place = cgutils.alloca_once_value(c.builder, native.value)

    def release() -> None:
        if native.cleanup:
            native.cleanup()
        c.context.nrt.decref(c.builder, kind.whole, c.builder.load(place))

    return NativeValue(place, native.is_error, release)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, kind: Any, name: str) -> Any:  # type: ignore[override]
        if name not in kind.whole.fields:
            return None
        field = kind.whole[kind.whole.fields.index(name)]
        return _Reference(field) if isinstance(field, types.BaseNamedTuple) else field


@lower_getattr_generic(_Reference)
def _field(context: Any, builder: Any, kind: Any, value: Any, name: str) -> Any:
    index = kind.whole.fields.index(name)
    place = cgutils.gep_inbounds(builder, value, 0, index)
    if isinstance(kind.whole[index], types.BaseNamedTuple):
        return place
    field = builder.load(place)
    # Without this, each store to an array would have the fields loaded again.
    field.set_metadata("invariant.load", builder.module.add_metadata([]))
    return impl_ret_borrowed(context, builder, kind.whole[index], field)
