"""The cross-products of two panels. A panel is eight columns, stored row after row, so that it is read in order."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dmlframe.kernels.lanes import WIDTH, address, operation, spread

_NUMBER = ir.DoubleType()
_VECTOR = ir.VectorType(_NUMBER, WIDTH)


@operation
def add_square(
    typing: Any, lefts: Any, left: Any, rights: Any, right: Any, rows: Any, out: Any, at: Any, stride: Any
) -> Any:
    """Add the products of `rows` rows of the panels at `left` and `right` to the 8 by 8 square of `out` at `at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left_values, left, right_values, right, rows, sums, at, stride = args
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), "llvm.fmuladd.v8f64"
        )
        # The sums must stay in registers, and only AVX-512 has enough of them for a whole square.
        together = WIDTH if "+avx512f" in context.codegen().magic_tuple()[2] else WIDTH // 2

        def place(kind: Any, array: Any, start: Any, count: Any, size: Any, element: Any = _VECTOR) -> Any:
            return address(context, builder, kind, array, builder.add(start, builder.mul(count, size)), element)

        with cgutils.for_range_slice(builder, at.type(0), at.type(WIDTH), at.type(together)) as (first, _):
            lanes = [builder.add(first, at.type(lane)) for lane in range(together)]
            places = [place(out, sums, at, lane, stride) for lane in lanes]
            totals = [cgutils.alloca_once_value(builder, builder.load(each, align=8)) for each in places]
            with cgutils.for_range(builder, rows) as row:
                x = builder.load(place(rights, right_values, right, row.index, at.type(WIDTH)), align=8)
                for lane, total in zip(lanes, totals, strict=True):
                    scale = builder.load(
                        place(lefts, left_values, builder.add(left, lane), row.index, at.type(WIDTH), _NUMBER)
                    )
                    builder.store(builder.call(fused, [spread(builder, scale, WIDTH), x, builder.load(total)]), total)
            for each, total in zip(places, totals, strict=True):
                builder.store(builder.load(total), each, align=8)

    whole = types.int64
    return types.void(lefts, whole, rights, whole, whole, out, whole, whole), emit
