"""Eight numbers as one value, which LLVM lowers to the processor's widest registers.

The matrices here are small, and on short loops numba's own vectorising spends more on set-up than on sums. Offsets
count from the start of a contiguous array of any shape, and nothing checks bounds: pad rows with `padded`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)

# Callers leave out an intrinsic's first parameter, which numba's own annotations do not say.
operation = cast(Callable[[Callable[..., Any]], Callable[..., Any]], intrinsic)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="dmlframe.Lanes")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def padded(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def spread(builder: Any, value: Any, width: int) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, width), None), value, index(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(index, width), None))


@operation
def load(typing: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address(context, builder, array, args[0], args[1], _VECTOR), align=8)

    return _Lanes()(array, types.int64), emit


@operation
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], address(context, builder, array, args[0], args[1], _VECTOR), align=8)

    return types.void(array, types.int64, value), emit


@operation
def plus(typing: Any, total: Any, scale: Any, value: Any) -> Any:
    """total + scale · value, where `scale` is one number or one for each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), "llvm.fmuladd.v8f64"
        )
        return builder.call(fused, [_widened(builder, args[1]), args[2], args[0]])

    return total(total, _kind(scale), value), emit


def _kind(given: Any) -> Any:
    return given if isinstance(given, _Lanes) else types.float64


def _widened(builder: Any, value: Any) -> Any:
    return value if value.type == _VECTOR else spread(builder, value, WIDTH)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    def lane_by_lane(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*(_widened(builder, each) for each in args))

        return _Lanes()(_kind(left), _kind(right)), emit

    return operation(lane_by_lane)


add, minus, times, over = map(_arithmetic, ("fadd", "fsub", "fmul", "fdiv"))


@operation
def if_above(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if left > right else otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, yes, no = (_widened(builder, each) for each in args)
        return builder.select(builder.fcmp_ordered(">", a, b), yes, no)

    return _Lanes()(_kind(left), _kind(right), _kind(then), _kind(otherwise)), emit


@operation
def zero(typing: Any) -> Any:
    return _Lanes()(), lambda context, builder, signature, args: ir.Constant(_VECTOR, None)


@operation
def same(typing: Any, value: Any) -> Any:
    return _Lanes()(types.float64), lambda context, builder, signature, args: spread(builder, args[0], WIDTH)


@operation
def item(typing: Any, array: Any, offset: Any) -> Any:
    """One number, by its offset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address(context, builder, array, args[0], args[1], ir.DoubleType()))

    return types.float64(array, types.int64), emit


@operation
def put(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], address(context, builder, array, args[0], args[1], ir.DoubleType()))

    return types.void(array, types.int64, types.float64), emit
