"""`lasso.solve` for many narrow problems, eight at a time."""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints
from dmlframe.kernels.abreast import FAILED, FLOOR, SIGN, STATES, VALUE, WORK_ROWS, follow, offsets, places_of
from dmlframe.kernels.gram import COLLINEAR
from dmlframe.kernels.jit import kernel, step
from dmlframe.kernels.lanes import WIDTH, add, item, load, minus, over, padded, plus, put, store, times, zero
from dmlframe.kernels.lasso import ROWS_TO_SCOUT, STRIDE, least, look_ahead


def tuned(
    controls: Floats, groups: Ints, targets: Floats, order: Ints, cell: Codes, shape: tuple[int, int], grid: Floats
) -> Floats:
    """For each of `targets` and each fold, the lasso on its group's `controls` of least loss over the inner folds.

    `controls` is (groups, the constant and the columns, rows), and all zero in rows that only pad a group. A target's
    row `order[i]` lies in `cell[i]`, of `shape` = (folds, inner folds); `cell` has one row, or one for each target. A
    problem that fails gets NaN.
    """
    (_, columns, _), count = controls.shape, len(targets)
    size = (columns + 1) * (columns + 2) // 2
    places = cell + 1 + (shape[0] * shape[1] + 1) * np.arange(len(cell))[:, None]
    starts = np.bincount(places.ravel(), minlength=len(cell) * (shape[0] * shape[1] + 1)).reshape(len(cell), -1)
    starts = np.broadcast_to(starts.cumsum(axis=1), (count, starts.shape[1])).copy()
    order = np.take_along_axis(order, cell.astype(np.uint16).argsort(axis=1, kind="stable"), axis=1)
    tile, cells = _aligned(int(np.diff(starts).max()), columns + 1), _aligned(shape[0] + 1, shape[1] + 1, size)
    out = np.zeros((count, shape[0], columns))
    record, losses = np.empty((WIDTH, len(grid) + 1, 4)), np.empty((2, len(grid)))
    side = -(-(columns - 1) // 4) * 4 + 1  # rows go in fours, and those of an odd length share no sets of the cache
    ends = np.empty((2, WIDTH), np.int64)
    _tune(
        controls, groups, targets, np.ascontiguousarray(order), starts, tile, cells, _aligned(2, size),
        _aligned(3, columns), _aligned(columns, side), offsets(columns - 1, side), _aligned(side, side),
        _aligned(WORK_ROWS, side), _aligned(STATES), record, losses, ends, grid, places_of(grid), padded(columns), out,
    )  # fmt: skip
    return out


def _aligned(*shape: int) -> Floats:
    """Zeros whose lanes each fill one line of the cache."""
    spare = np.zeros((int(np.prod(shape)) + 1) * WIDTH)
    first = -spare.ctypes.data // 8 % WIDTH
    return spare[first : first + len(spare) - WIDTH].reshape(*shape, WIDTH)


@kernel
def _tune(
    controls: Floats, groups: Ints, targets: Floats, order: Ints, starts: Ints, tile: Floats, cells: Floats,
    pair: Floats, by_column: Floats, swept: Floats, mirrored: Ints, held: Floats, work: Floats, state: Floats,
    record: Floats, losses: Floats, ends: Ints, grid: Floats, places: Ints, most: int, out: Floats,
) -> None:  # fmt: skip
    folds, inner, width = cells.shape[0] - 1, cells.shape[1] - 1, len(swept) - 1
    means, scales = by_column[0], by_column[1]
    for first in range(0, len(out), WIDTH):
        _sum_cells(controls, groups, targets, order, first, starts, tile, cells)
        for fold in range(folds):
            store(state, FAILED * WIDTH, zero())
            _split(cells, fold, inner, pair)
            _standardise(pair[0], scales)
            for lane in range(WIDTH):
                state[FLOOR, lane] = grid[len(grid) - 1]
            # First the whole training set's path, then those of the inner folds, and then the first again.
            for path in range(inner + 2):
                if path < 2:
                    for at in range(record.size):
                        put(record, at, 0.0)
                _split(cells, fold, path - 1 if 0 < path <= inner else inner, pair)
                _centre(pair, by_column, swept, held)
                follow(swept, mirrored, held, work, state, grid, places, record[: WIDTH if path <= inner else 0])
                for lane in range(WIDTH if path == 0 or path == inner else 0):
                    total = cells[folds, inner, 0, lane] - cells[fold, inner, 0, lane]
                    scouted = total > ROWS_TO_SCOUT * most
                    _evaluate(record[lane], grid, losses)
                    if path == 0:
                        ends[0, lane], ends[1, lane] = look_ahead(losses, total) if scouted else (0, len(grid))
                        state[FLOOR, lane] = grid[ends[1, lane] - 1]
                        continue
                    until, best, turned = ends[0, lane], 0, False
                    while not turned:
                        until = min(until + STRIDE, ends[1, lane])
                        best, turned = least(losses[0], until, scouted, total)
                        turned |= until == ends[1, lane]
                    state[FLOOR, lane] = grid[best]
            for lane in range(min(WIDTH, len(out) - first)):
                coefs = out[first + lane, fold]
                coefs[0] = np.nan if state[FAILED, lane] else means[width, lane]
                for c in range(width):
                    if work[SIGN, c, lane] != 0:
                        coefs[1 + c] = work[VALUE, c, lane] * scales[c, lane] / scales[width, lane]
                        coefs[0] -= coefs[1 + c] * means[c, lane]


@step
def _sum_cells(
    controls: Floats, groups: Ints, targets: Floats, order: Ints, first: int, starts: Ints, tile: Floats, cells: Floats
) -> None:
    """Each cell's packed lower triangle. The last place on either axis gets the sum along it."""
    folds, inner, size = cells.shape[0] - 1, cells.shape[1] - 1, cells.shape[2] * WIDTH
    columns, rows, stride = controls.shape[1], controls.shape[2], tile.shape[1] * WIDTH
    for at in range(0, cells.size, WIDTH):
        store(cells, at, zero())
    for cell in range(folds * inner):
        count, fold, part = 0, cell // inner, cell % inner
        for job in range(first, min(first + WIDTH, len(targets))):
            count = max(count, starts[job, cell + 1] - starts[job, cell])
        for at in range(0, count * stride, WIDTH):
            store(tile, at, zero())
        for lane in range(WIDTH):
            job = min(first + lane, len(targets) - 1)
            for i in range(starts[job, cell + 1] - starts[job, cell]):
                row = order[job, starts[job, cell] + i]
                for c in range(columns):
                    put(tile, i * stride + c * WIDTH + lane, item(controls, (groups[job] * columns + c) * rows + row))
                put(tile, i * stride + columns * WIDTH + lane, targets[job, row])
        at = (fold * (inner + 1) + part) * size
        across, down = (inner - part) * size, (folds - fold) * (inner + 1) * size
        for a in range(0, stride, WIDTH):
            for b in range(0, a + WIDTH, WIDTH):
                total = zero()
                for i in range(0, count * stride, stride):
                    total = plus(total, load(tile, i + a), load(tile, i + b))
                store(cells, at, total)
                store(cells, at + across, add(load(cells, at + across), total))
                store(cells, at + down, add(load(cells, at + down), total))
                store(cells, at + down + across, add(load(cells, at + down + across), total))
                at += WIDTH


@step
def _split(cells: Floats, fold: int, part: int, pair: Floats) -> None:
    """The products of the rows that train, and of those that are held out. The last `part` has the same for both."""
    folds, inner, size = cells.shape[0] - 1, cells.shape[1] - 1, cells.shape[2] * WIDTH
    own, every = fold * (inner + 1) * size, folds * (inner + 1) * size
    for at in range(0, size, WIDTH):
        whole = minus(load(cells, every + inner * size + at), load(cells, own + inner * size + at))
        out = minus(load(cells, every + part * size + at), load(cells, own + part * size + at))
        store(pair, at, plus(whole, -1.0 * (part < inner), out))
        store(pair, size + at, out)


@step
def _standardise(products: Floats, scales: Floats) -> None:
    """Scales for the columns that give each a spread of 1, and for the target that puts the first kink at 1."""
    width = len(scales) - 1
    last = (width + 1) * (width + 2) // 2
    for lane in range(WIDTH):
        mass, entry = products[0, lane], 0.0
        for c in range(width):
            row = (c + 1) * (c + 2) // 2
            total, square = products[row, lane], products[row + c + 1, lane]
            centred = square - total * total / mass
            scales[c, lane] = np.sqrt(mass / centred) if centred > COLLINEAR * square else 0.0
            entry = max(
                entry, abs(products[last + c + 1, lane] - total * products[last, lane] / mass) * scales[c, lane]
            )
        scales[width, lane] = mass / entry


@step
def _centre(pair: Floats, by_column: Floats, swept: Floats, held: Floats) -> None:
    """Scale both sets of products, and centre them on the means of the rows that train."""
    size, stride, span = pair.shape[1] * WIDTH, held.shape[1] * WIDTH, len(swept) * WIDTH
    share, at = over(1.0, load(pair, 0)), WIDTH
    for i in range(len(swept)):
        mean, scale = times(share, load(pair, at)), load(by_column, span + i * WIDTH)
        shift = plus(load(pair, size + at), times(-0.5, mean), load(pair, size))
        store(by_column, i * WIDTH, mean)
        store(by_column, 2 * span + i * WIDTH, shift)
        at += WIDTH
        for j in range(i + 1):
            other, both = load(by_column, j * WIDTH), times(scale, load(by_column, span + j * WIDTH))
            store(swept, i * stride + j * WIDTH, times(both, minus(times(share, load(pair, at)), times(mean, other))))
            moved = plus(times(shift, other), mean, load(by_column, 2 * span + j * WIDTH))
            product = times(both, minus(load(pair, size + at), moved))
            store(held, i * stride + j * WIDTH, product)
            store(held, j * stride + i * WIDTH, product)
            at += WIDTH


@step
def _evaluate(changes: Floats, grid: Floats, losses: Floats) -> None:
    """The loss and the number of active columns at each penalty, from what `follow` recorded."""
    a = b = c = size = 0.0
    for i in range(len(grid)):
        a, b, c, size = a + changes[i, 0], b + changes[i, 1], c + changes[i, 2], size + changes[i, 3]
        losses[0, i], losses[1, i] = a + grid[i] * (b + grid[i] * c), size
