"""A tuned lasso, or the default learner where lines will do, for many small groups at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask
from dmlframe.core.batches import Block, Layout
from dmlframe.core.folds import Places, deal, of_hashes, salt
from dmlframe.kernels import many_lassos
from dmlframe.kernels.hashing import scramble
from dmlframe.learners.auto import FEWEST_FOR_CURVES
from dmlframe.learners.base import Learner
from dmlframe.learners.bends import Candidates
from dmlframe.learners.dictionary import Bases
from dmlframe.learners.penalised import Lasso
from dmlframe.learners.plugin import PluginLasso
from dmlframe.learners.plugin_problems import SmallProblems
from dmlframe.learners.solver import tuned_grid
from dmlframe.learners.stack import mixture_of_two
from dmlframe.learners.steadiness import share_from, splits_for

_NO_CATEGORIES = Layout((), (), (), np.empty(0))


class Fits(NamedTuple):
    """One target's fit in each of some groups."""

    held_out: Floats
    kept: Mask  # the columns that every fold's lasso kept
    noise: Floats  # see `steadiness.noise_share`


@dataclass(eq=False)
class Bulk:
    """Groups side by side, the shorter ones filled up with rows of zeros. No target may be 0/1.

    A group that needs more than is done here is struck off `ordinary`, and its later fits are zero.
    """

    controls: Floats  # (groups, the constant and the centred controls, rows)
    ids: Hashes
    keyed: bool  # whether the ids are those of a key, which alone decides a row's fold
    rows: Ints
    learner: Learner
    folds: int
    seed: int
    ordinary: Mask
    _candidates: dict[int, Candidates] = field(default_factory=dict)

    @property
    def training(self) -> Mask:
        return ~np.eye(self.folds, dtype=bool)

    def fit(self, groups: Ints, targets: Floats) -> Fits:
        """Cross-fit on the first split."""
        coefs, kept, block = self._cross_fit(groups, np.zeros(len(groups), np.int64), targets)
        held_out, first, second = _predictions(coefs, self.controls[groups], block, 3)
        return Fits(held_out, kept, share_from(squares(first - second), squares(targets - held_out), self.training))

    def steadied(self, targets: Floats, first: Fits) -> tuple[Floats, Floats]:
        """Every group's held-out predictions as `steadiness.steadied` averages them, and over how many splits."""
        counts = np.where(self.ordinary, splits_for(first.noise, self.rows), 1)
        further = np.arange(1, int(counts.max()))
        splits, groups = np.nonzero(counts > further[:, None])
        coefs, _, block = self._cross_fit(groups, further[splits], targets[groups])
        (more,), total = _predictions(coefs, self.controls[groups], block, 1), first.held_out.copy()
        for split in range(len(further)):
            total[groups[splits == split]] += more[splits == split]
        return total / counts[:, None], counts

    def inner(self, count: int) -> Codes:
        """Each row's inner fold on the first split."""
        every = np.arange(len(self.rows))
        order, (_, rank) = self._shuffled(every, np.zeros_like(every))
        return _placed(order, rank % np.int32(count))

    def _shuffled(self, groups: Ints, splits: Ints) -> tuple[Ints, Places]:
        """Each group's rows in shuffled order, and their places. Dealt places are one row, which all sizes share."""
        hashes = self.ids[groups]
        for split in np.unique(splits).tolist():
            own = splits == split
            hashes[own] = scramble(hashes[own].ravel(), salt(self.seed, split, 0)).reshape(-1, hashes.shape[1])
        shuffled = np.where(np.arange(hashes.shape[1]) < self.rows[groups, None], hashes, np.iinfo(np.uint64).max)
        order = shuffled.argsort(axis=1)
        if self.keyed:
            return order, of_hashes(np.take_along_axis(hashes, order, axis=1), self.folds)
        block, rank = deal(np.arange(hashes.shape[1]), self.folds)
        return order, (block[None], rank[None])

    def _cross_fit(self, groups: Ints, splits: Ints, targets: Floats) -> tuple[Floats, Mask, Codes]:
        """Each fold's coefficients, the columns that every fold's lasso kept, and each row's fold."""
        lasso = self.learner if isinstance(self.learner, Lasso) else Lasso()
        (order, (block, rank)), width = self._shuffled(groups, splits), self.controls.shape[1] - 1
        cell, grid = block * lasso.cv + rank % lasso.cv, tuned_grid(int(self.rows.min()), width, lasso.penalties)
        coefs, block = np.zeros((len(groups), self.folds, 1 + width)), _placed(order, block)

        def where_ordinary(make: Callable[[Mask], Floats]) -> None:
            if (due := self.ordinary[groups]).any():
                coefs[due] = make(due)
            self.ordinary[groups[~np.isfinite(coefs).all(axis=(1, 2))]] = False
            coefs[~self.ordinary[groups]] = 0

        def tuned(due: Mask) -> Floats:
            cells, shape = cell[due] if self.keyed else cell, (self.folds, lasso.cv)
            return many_lassos.tuned(self.controls, groups[due], targets[due], order[due], cells, shape, grid)

        where_ordinary(tuned)
        kept = (coefs != 0).all(axis=1)
        if lasso is not self.learner:
            (held_out,) = _predictions(coefs, self.controls[groups], block, 1)
            for group, target, predicted in zip(groups.tolist(), targets, held_out, strict=True):
                self.ordinary[group] = self.ordinary[group] and not self._bends(group, target, predicted)
            where_ordinary(lambda due: self._stacked(groups[due], targets[due], block[due], coefs[due], held_out[due]))
        return coefs, kept, block

    def _bends(self, group: int, target: Floats, predicted: Floats) -> bool:
        if (rows := int(self.rows[group])) < FEWEST_FOR_CURVES:
            return False
        if group not in self._candidates:
            block = Block.of(self.controls[group, 1:, :rows])
            bases = Bases.of(block, _NO_CATEGORIES)
            self._candidates[group] = Candidates(bases.values(block), bases.origin, np.ones(rows))
        return bool(self._candidates[group].bend(target[:rows], predicted[:rows]))

    def _stacked(self, groups: Ints, targets: Floats, block: Codes, lassos: Floats, held_out: Floats) -> Floats:
        """The coefficients of the stack of these lassos and the plug-in lasso."""
        controls, width = self.controls[groups], self.controls.shape[1] - 1
        values = np.empty((width + 1, *targets.shape))
        values[:-1], values[-1] = controls[:, 1:].swapaxes(0, 1), targets
        problems = SmallProblems(values, controls[:, 0], block, self.training, np.zeros(width, bool))
        PluginLasso().settle(problems)
        plugins = problems.coefs.reshape(lassos.shape)
        errors = np.stack([held_out, *_predictions(plugins, controls, block, 1)], axis=1) - targets[:, None]
        first, second = mixture_of_two(errors @ errors.swapaxes(1, 2)).T[..., None, None]
        return np.where(problems.converged.reshape(len(groups), -1, 1), first * lassos + second * plugins, np.nan)


def squares(values: Floats) -> Floats:
    return np.einsum("...i,...i->...", values, values)


def _placed(order: Ints, values: Codes) -> Codes:
    out = np.empty(order.shape, np.int32)
    np.put_along_axis(out, order, values, axis=1)
    return out


def _predictions(coefs: Floats, controls: Floats, block: Codes, models: int) -> list[Floats]:
    """Each row's predictions by its own fold's model and by those that follow it."""
    (count, folds, _), rows = coefs.shape, block.shape[1]
    every = (coefs[:, np.arange(folds + models - 1) % folds] @ controls).ravel()
    own = (block + (folds + models - 1) * np.arange(count)[:, None]) * rows + np.arange(rows)
    return [every[step * rows :].take(own) for step in range(models)]
