"""Models of chosen widths, made only to be measured."""

import hashlib
import re
from collections.abc import Callable

import numpy as np

from secateur.channels.analysis import Channels, Units, analyse
from secateur.channels.costs import Counts
from secateur.channels.cutting import cut
from secateur.channels.safety import find_faults
from secateur.channels.scope import Bounds, Frozen
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError

_WIDEST_PROBE = 64
_SLOWER = 1.04  # than the line, for a width to count as disliked


def leaving(channels: Channels, counts: Counts) -> Units:
    """Units whose removal leaves so many in each group."""
    removed = np.zeros(channels.count, bool)
    for group, count in zip(channels.groups, counts, strict=True):
        removed[group[:, count // len(group) :]] = True
    return removed


class Sampler:
    """Sample number i is the same on every machine, so that readings can come back later."""

    def __init__(self, model: Model) -> None:
        self.model, self.channels = model, analyse(model)
        frozen: Frozen = []
        while faults := find_faults(self.channels, self._halved()):
            frozen += faults
            self.channels = analyse(model, frozen)

    def sample(self, align: int, index: int) -> tuple[str, Model]:
        """Its name and its model. Number 0 has the full widths."""
        bounds = Bounds.of(self.channels, align)
        # NumPy promises that this generator's numbers will never change.
        random, groups = np.random.RandomState(index), len(bounds.full)
        shares = random.uniform(0.35, 0.95) * random.lognormal(0, 0.35, groups)
        shares[random.rand(groups) < (0.2 if index else 1)] = 1  # pruning leaves some groups whole
        steps = np.round(shares * bounds.full / bounds.step).clip(min=1).astype(np.int64)
        counts = np.where(shares < 1, np.minimum(steps * bounds.step, bounds.full), bounds.full)
        model = self._cut(counts)
        shapes = repr([tuple(tensor.shape) for tensor in model.tensors().values()])
        return f"{index:03}-x{align}-{hashlib.sha256(shapes.encode()).hexdigest()[:6]}", model

    def named(self, name: str) -> Model:
        index, align = parse_name(name)
        found, model = self.sample(align, index)
        if found != name:
            raise _stranger(name)
        return model

    def liked_alignment(self, ratio: Callable[[Model, Model], float]) -> int:
        """The finest alignment that costs no time, given the ratio of two models' latencies.

        Widths between 32 and 64 should cost no more than the line between those two. One that the
        runtime pads, or sends down a slower path, stands well above it.
        """
        bounds = Bounds.of(self.channels)
        top = min(_WIDEST_PROBE, 2 ** int(np.log2(bounds.full.max(initial=1))))
        if (align := top // 2) < 2:
            return 1

        def at(width: int) -> Counts:
            return np.minimum(bounds.full, -(-width // bounds.step) * bounds.step)

        narrow, wide = at(align), at(top)
        if (narrow == wide).all():
            return align
        base = self._cut(narrow)
        rise = (ratio(base, self._cut(wide)) - 1) / (wide - narrow).sum()
        while align > 1:
            counts = at(top // 2 + align // 2)
            if ratio(base, self._cut(counts)) > _SLOWER * (1 + rise * (counts - narrow).sum()):
                break
            align //= 2
        return align

    def _cut(self, counts: Counts) -> Model:
        return cut(self.channels, leaving(self.channels, counts))

    def _halved(self) -> Units:
        halves = [group.size - group.shape[1] // 2 * len(group) for group in self.channels.groups]
        return leaving(self.channels, np.array(halves, np.int64))


def parse_name(name: str) -> tuple[int, int]:
    """A sample's number and its alignment."""
    if not (match := re.fullmatch(r"([0-9]{3})-x([1-9][0-9]{0,3})-[0-9a-f]{6}", name)):
        raise _stranger(name)
    return int(match[1]), int(match[2])


def _stranger(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"readings: {name!r} is no sample of the job's input model; give the names from a "
        "`profile` step with `export`, for a model of these very shapes"
    )
