"""The exact paths of eight narrow lassos at once, one in each lane.

On a dozen columns `homotopy` spends its time on branches and calls. Here a column enters or leaves by one sweep of
the cross-products (Goodnight 1979), which is the same arithmetic for every column and either way, so different
problems keep in step. Sweeps lose more digits than an orthonormal basis, so a nearly singular problem fails instead.

Every array's last axis is the lanes. Columns are scaled so that each loading is 1, and the target comes after them.
"""

from __future__ import annotations

import math

import numpy as np
from numpy import uint64

from dmlframe.core.arrays import Floats, Ints
from dmlframe.kernels.homotopy import TIE
from dmlframe.kernels.jit import inlined, step
from dmlframe.kernels.lanes import WIDTH, add, if_above, item, load, minus, over, plus, put, same, store, times, zero

_LEAST_PIVOT = 1e-6
_ONE, _FINE = 0x3FF << 52, 44  # the bits of 1.0; and those dropped from a level to find its place among the penalties

# Rows of `work`. `VALUE` is a coefficient where `SIGN` is not 0, and otherwise the product with the residual.
VALUE, SIGN, _FREE, _RATE, _DIRECTION, _GRADIENT, _CURVE, _COLUMN = range(8)
# Rows of `state`
FLOOR, FAILED, _LEVEL, _PIVOT, _INVERSE, _STEP, _NEW_RATE, _SIZE, _TERMS = range(9)
WORK_ROWS, STATES = 8, 12


def places_of(penalties: Floats) -> Ints:
    """For each short range of levels from 1 down, how many of the falling `penalties` surely lie above it."""
    tops = np.arange(_ONE, penalties[-1:].view(np.int64)[0], -(1 << _FINE)).view(np.float64)
    return np.searchsorted(-penalties, -tops)


def offsets(width: int, side: int) -> Ints:
    """For each pair of columns, where their product lies in a lower triangle whose rows are `side` long."""
    rows, columns = np.indices((width, width))
    return (np.maximum(rows, columns) * side + np.minimum(rows, columns)).ravel() * WIDTH


@step
def follow(
    swept: Floats, mirrored: Ints, held: Floats, work: Floats, state: Floats, grid: Floats, places: Ints, record: Floats
) -> None:
    """Go down to each lane's `FLOOR`, given the lower triangle of the mean products, which is overwritten.

    Between kinks the loss on the `held` products is a + b·level + c·level². Unless `record` is empty, the changes in
    a, b, c and the number of active columns are added to it, at the first of `grid` that they hold for.
    """
    width, stride = len(swept) - 1, work.shape[1] * WIDTH
    span, level, loss = width * WIDTH, same(2.0), load(held, width * stride + width * WIDTH)
    for c in range(0, span, WIDTH):
        value = load(swept, width * stride + c)
        level = add(level, if_above(value, 0.0, value, minus(0.0, value)))
        store(work, VALUE * stride + c, value)
        store(work, SIGN * stride + c, zero())
        store(work, _FREE * stride + c, same(1.0))
        store(work, _RATE * stride + c, zero())
        store(work, _GRADIENT * stride + c, minus(0.0, load(held, width * stride + c)))
    store(state, _SIZE * WIDTH, same(1.0))
    a = b = square = size = zero()

    for _ in range(4 * width + 20):
        tie, pivot, k = times(TIE, level), same(-1.0), zero()
        short = minus(minus(level, load(state, FLOOR * WIDTH)), tie)
        for c in range(0, span, WIDTH):
            value, sign, rate = load(work, c), load(work, SIGN * stride + c), load(work, _RATE * stride + c)
            free = load(work, _FREE * stride + c)
            # An active column heads for zero, and any other for the bound that it would pass on the way to level 0.
            towards = minus(if_above(plus(value, level, rate), 0.0, free, minus(0.0, free)), sign)
            speed = plus(free, towards, rate)
            reach = if_above(speed, 1e-9, over(minus(times(free, level), times(towards, value)), speed), np.inf)
            pivot, short = if_above(short, reach, k, pivot), if_above(short, reach, minus(reach, tie), short)
            store(work, _DIRECTION * stride + c, minus(rate, times(free, rate)))
            k = add(k, 1.0)
        move = add(short, tie)
        move = if_above(move, 0.0, move, 0.0)
        store(state, _PIVOT * WIDTH, pivot)

        if len(record):
            linear, quadratic = _held_out(held, work, width, move)
            slope = plus(linear, level, quadratic)
            terms = plus(loss, level, slope), minus(0.0, plus(slope, level, quadratic)), load(state, _SIZE * WIDTH)
            store(state, _TERMS * WIDTH, minus(terms[0], a))
            store(state, (_TERMS + 1) * WIDTH, minus(terms[1], b))
            store(state, (_TERMS + 2) * WIDTH, minus(quadratic, square))
            store(state, (_TERMS + 3) * WIDTH, minus(terms[2], size))
            store(state, _LEVEL * WIDTH, minus(level, tie))
            a, b, square, size = terms[0], terms[1], quadratic, terms[2]
            loss = plus(loss, move, plus(linear, move, quadratic))
            for lane in range(WIDTH):
                below = item(state, _LEVEL * WIDTH + lane)
                fall = int(_ONE - np.float64(below).view(np.int64)) >> _FINE
                place = places[min(max(fall, 0), len(places) - 1)]
                while place < len(grid) and item(grid, place) >= below:
                    place += 1
                at = (lane * (len(grid) + 1) + place) * 4
                for term in range(4):
                    put(record, at + term, item(record, at + term) + item(state, (_TERMS + term) * WIDTH + lane))

        for c in range(0, span, WIDTH):
            store(work, c, plus(load(work, c), move, load(work, _RATE * stride + c)))
        level = minus(level, move)
        store(state, _LEVEL * WIDTH, level)
        if not _sweep(swept, mirrored, work, state):
            return
    store(state, FAILED * WIDTH, if_above(load(state, _PIVOT * WIDTH), -1.0, 1.0, load(state, FAILED * WIDTH)))


@inlined
def _held_out(held: Floats, work: Floats, width: int, move: Floats) -> tuple[Floats, Floats]:
    """The linear and quadratic terms of the held-out loss along the direction. Its gradient then makes the `move`."""
    stride, linear, quadratic = work.shape[1] * WIDTH, zero(), zero()
    for i in range(0, width, 4):
        s0 = s1 = s2 = s3 = zero()
        for c in range(0, width * WIDTH, WIDTH):
            direction, at = load(work, _DIRECTION * stride + c), i * stride + c
            s0, s1 = plus(s0, direction, load(held, at)), plus(s1, direction, load(held, at + stride))
            s2, s3 = plus(s2, direction, load(held, at + 2 * stride)), plus(s3, direction, load(held, at + 3 * stride))
        at = _CURVE * stride + i * WIDTH
        store(work, at, s0)
        store(work, at + WIDTH, s1)
        store(work, at + 2 * WIDTH, s2)
        store(work, at + 3 * WIDTH, s3)
    for c in range(0, width * WIDTH, WIDTH):
        direction, curve = load(work, _DIRECTION * stride + c), load(work, _CURVE * stride + c)
        gradient = load(work, _GRADIENT * stride + c)
        linear, quadratic = plus(linear, direction, gradient), plus(quadratic, direction, curve)
        store(work, _GRADIENT * stride + c, plus(gradient, move, curve))
    return add(linear, linear), quadratic


@inlined
def _sweep(swept: Floats, mirrored: Ints, work: Floats, state: Floats) -> bool:
    """Let each lane's pivot enter or leave. Returns whether any lane has one."""
    width, stride, moving = len(swept) - 1, work.shape[1] * WIDTH, False
    for lane in range(WIDTH):
        k = int(state[_PIVOT, lane])
        state[_INVERSE, lane] = state[_STEP, lane] = 0.0
        if k < 0:
            continue
        moving, own, column = True, k * WIDTH + lane, _COLUMN * stride + lane
        for j in range(width):
            put(work, column + j * WIDTH, item(swept, mirrored[uint64(k * width + j)] + lane))
        pivot, enters = item(swept, k * stride + own), item(work, _FREE * stride + own)
        old, value = item(work, SIGN * stride + own), item(work, VALUE * stride + own)
        new = math.copysign(enters, value)
        state[FAILED, lane] += enters * (not pivot > _LEAST_PIVOT)
        change = (item(work, _RATE * stride + own) + new) / pivot
        state[_INVERSE, lane], state[_STEP, lane] = -1 / pivot, -change
        state[_NEW_RATE, lane] = (2 * enters - 1) * change - old
        state[_SIZE, lane] += 2 * enters - 1
        # With this in its own place, the pivot's row and column take the same update as all the others.
        put(work, _COLUMN * stride + own, pivot + 1 - 2 * enters)
        put(work, VALUE * stride + own, old * state[_LEVEL, lane])
        put(work, SIGN * stride + own, new)
        put(work, _FREE * stride + own, 1 - enters)
    if not moving:
        return False
    inverse, change = load(state, _INVERSE * WIDTH), load(state, _STEP * WIDTH)
    for c in range(0, width * WIDTH, WIDTH):
        store(work, _RATE * stride + c, plus(load(work, _RATE * stride + c), change, load(work, _COLUMN * stride + c)))
    for i in range(0, width, 2):  # an odd last row takes the target's along, which is no longer needed
        upper = times(inverse, load(work, _COLUMN * stride + i * WIDTH))
        lower = times(inverse, load(work, _COLUMN * stride + (i + 1) * WIDTH))
        for c in range(0, (i + 2) * WIDTH, WIDTH):
            entry, at = load(work, _COLUMN * stride + c), i * stride + c
            store(swept, at, plus(load(swept, at), upper, entry))
            store(swept, at + stride, plus(load(swept, at + stride), lower, entry))
    for lane in range(WIDTH):
        k = int(state[_PIVOT, lane])
        if k >= 0:
            put(swept, k * (stride + WIDTH) + lane, state[_INVERSE, lane])
            put(work, _RATE * stride + k * WIDTH + lane, state[_NEW_RATE, lane])
    return True
