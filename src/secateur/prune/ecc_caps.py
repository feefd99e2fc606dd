"""ECC's ADMM updates (Yang, Zhu and Liu, CVPR 2019), as a training hook.

In the paper's notation, `s` caps each group's live units `φ`, `y` is that cap's dual variable, and
`z` is the dual of the budget `E(s) ≤ B`. It departs in three ways. Scores are divided by their
median and costs by the dense cost, so that one `ρ` suits every model and learning rate. `B` falls
on a schedule, and `z` is solved for by bisection, so that training ends on time. And caps belong to
groups rather than layers, so that what is zeroed can be cut.
"""  # noqa: RUF002

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from secateur.channels.analysis import Channels, Units
from secateur.channels.columns import input_mask, input_norms, mixing_readers
from secateur.channels.scope import Bounds
from secateur.model.graph import Stored
from secateur.model.module import Model
from secateur.prune.allocation import Limit
from secateur.train.plan import Hook

Floats = NDArray[np.float64]

_START, _END = 0.03, 0.5  # the shares of training between which the budget falls
_RHO = 0.1
_BETA = 20.0


class WidthCaps(Hook):
    def __init__(self, channels: Channels, bounds: Bounds, limits: Sequence[Limit]) -> None:
        stored = [r for r in mixing_readers(channels) if isinstance(r.weight, Stored)]
        self._readers = [(reader, channels.unit[reader.inputs]) for reader in stored]
        self._groups, self._limits = channels.groups, limits
        self._lanes = np.array([len(group) for group in channels.groups], np.int64)
        # A weight that is computed on the fly cannot be zeroed, so its group stays whole.
        computed = np.zeros(channels.count, bool)
        for reader in mixing_readers(channels):
            computed[channels.unit[reader.inputs]] |= not isinstance(reader.weight, Stored)
        whole = np.array([computed[group].any() for group in channels.groups], bool)
        self._full, self._step = bounds.full, bounds.step
        self._floor = np.where(whole, bounds.full, bounds.floor)
        self._names = [_first_writer(channels, group) for group in channels.groups]

        self._s = bounds.full.astype(float)
        self._y = np.full(len(self._s), np.inf)  # until the first scores cap it
        self._z = 0.0
        self._zeroed: Units = np.zeros(channels.count, bool)
        self._settled = False

    def after_step(self, model: Model, optimizer: torch.optim.Optimizer, done: float) -> None:
        if done < _START:
            return  # Adam's second moments are not reliable yet
        if not self._settled:
            scores = self._score(model, optimizer)
            self._zero_weak(scores)
            progress = min(1.0, (done - _START) / (_END - _START))
            self._lower_caps(1 - (1 - progress) ** 2)
            self._y = (self._y + _RHO * (self._live - self._s // 1) / self._lanes).clip(min=0)
            if progress == 1:
                self._settle(scores)
        # Zero the weights without masking them: until the caps settle, columns may grow back.
        for reader, units in self._readers:
            if self._zeroed[units].any():
                weight = model.tensor(reader.weight.name)
                keep = torch.from_numpy(~self._zeroed[units]).to(weight.device)
                weight.mul_(input_mask(reader, weight, keep))

    def settled(self, done: float) -> bool:
        return self._settled

    def values(self) -> dict[str, float]:
        live, multipliers = self._live, np.nan_to_num(self._y, posinf=0)
        return {
            "cost": max(limit.cost.share(live) for limit in self._limits),
            "budget_multiplier": self._z,
            "cap_multiplier": float(multipliers.mean()) if len(live) else 0.0,
            **{f"width/{name}": float(n) for name, n in zip(self._names, live, strict=True)},
        }

    def state_dict(self) -> dict[str, Any]:
        arrays = {"s": self._s, "y": self._y, "zeroed": self._zeroed}
        plain = {"z": self._z, "settled": self._settled}
        return {name: torch.tensor(array) for name, array in arrays.items()} | plain

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._s, self._y, self._zeroed = (state[k].numpy().copy() for k in ("s", "y", "zeroed"))
        self._z, self._settled = state["z"], state["settled"]

    @property
    def _live(self) -> NDArray[np.int64]:
        return np.array([np.sum(~self._zeroed[group]) for group in self._groups], np.int64)

    def _score(self, model: Model, optimizer: torch.optim.Optimizer) -> Floats:
        """Σ D w² over each unit's columns, where D is the root of Adam's second moment."""
        scores = np.zeros(len(self._zeroed))
        for reader, units in self._readers:
            weight = model.tensor(reader.weight.name)
            moment = optimizer.state.get(weight, {}).get("exp_avg_sq")
            weighted = weight if moment is None else weight * moment**0.25
            scores += np.bincount(units, input_norms(reader, weighted).numpy(), len(scores))
        live = scores[1:][~self._zeroed[1:]]
        return scores / ((np.median(live) if len(live) else 0) or 1)

    def _zero_weak(self, scores: Floats) -> None:
        """The proximal step: zero each unit that is worth less than its part of the penalty."""
        for index, group in enumerate(self._groups):
            order = np.take_along_axis(group, np.argsort(-scores[group], axis=1), axis=1)
            cap, rank = self._s[index] / len(group), np.arange(1, group.shape[1] + 1)
            self._y[index] = min(self._y[index], scores[order[:, max(1, int(cap)) - 1]].min())
            penalty = _RHO / 2 * ((rank - cap).clip(min=0) ** 2 - (rank - 1 - cap).clip(min=0) ** 2)
            self._zeroed[order] = (scores[order] < penalty + self._y[index]) & (rank > int(cap))

    def _lower_caps(self, progress: float) -> None:
        """A gradient step on `s`, with the least `z` that keeps each cost on its schedule."""
        resistance = _RHO * (self._live - self._s).clip(min=0) / self._lanes + self._y
        for limit in self._limits:
            cost = limit.cost
            due = cost.dense + progress * (limit.most - cost.dense)
            slope, start = cost.savings(self._s) / cost.dense, self._s
            if cost(start) <= due:
                continue
            low, high = 1e-6, 1e15
            for _ in range(40):
                z = (low * high) ** 0.5
                s = np.maximum(self._floor, start - _BETA * (z * slope - resistance).clip(min=0))
                if cost(s) > due:
                    low = z
                else:
                    high, self._s, self._z = z, s, z

    def _settle(self, scores: Floats) -> None:
        """Round the caps to allowed widths within the budget, and fix the units that stay."""
        ranked = [np.sort(scores[group], axis=1)[:, ::-1] for group in self._groups]
        counts = np.minimum(self._full, np.ceil(self._s / self._step).astype(np.int64) * self._step)
        while over := [limit for limit in self._limits if limit.excess(counts) > 0]:
            lower = np.maximum((counts - 1) // self._step * self._step, self._floor)
            saved = (counts - lower) * sum(o.cost.savings(counts) / o.cost.dense for o in over)
            if not (saved > 0).any():
                break  # the groups that can be zeroed are not enough; cutting will see to the rest
            spans = zip(ranked, lower // self._lanes, counts // self._lanes, strict=True)
            lost = np.array([group[:, start:stop].sum() for group, start, stop in spans])
            index = np.divide(lost, saved, out=np.full(len(lost), np.inf), where=saved > 0).argmin()
            counts[index] = lower[index]
        for group, count in zip(self._groups, counts, strict=True):
            rank = np.argsort(-scores[group], axis=1).argsort(axis=1)
            self._zeroed[group] = rank >= count // len(group)
        self._s, self._settled = counts.astype(float), True


def _first_writer(channels: Channels, group: NDArray[np.int64]) -> str:
    """A name for a group: the first layer that writes it, with its offset there if not 0."""
    unit = group.flat[0]
    for reader in channels.readers:
        if len(places := np.flatnonzero(channels.unit[reader.outputs] == unit)):
            return f"{reader.layer}[{places[0]}:]" if places[0] else reader.layer
    return f"group {unit}"
