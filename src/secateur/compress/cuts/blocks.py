"""Dropping residual branches."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from secateur.compress.cuts.base import CutContext, Ladder
from secateur.cost.macs import count_macs
from secateur.cost.work import itemise
from secateur.model.module import Model
from secateur.prune.blocks import Block, block_losses, drop_blocks, find_blocks
from secateur.prune.resizing import InapplicableError
from secateur.prune.structure import block_pattern
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.reconstruction import reconstruction_macs
from secateur.span import Span
from secateur.spec.patterns import matches
from secateur.spec.structure import DropBlocks
from secateur.spec.trials import Design


class BlockLadder(Ladder):
    """Each level drops one more block: the one that loses least for what it costs."""

    def __init__(self, model: Model, shared: CutContext, design: Design) -> None:
        super().__init__(model, shared, design)
        self._found = find_blocks(model)
        if not self._found:
            raise InapplicableError("the model has no residual branch")
        self._blocks = [block for block in self._found if all(map(self._in_scope, block.layers))]
        if not self._blocks:
            raise InapplicableError("every residual branch has a layer that is protected")

    @property
    def levels(self) -> Sequence[float]:
        return list(self._dropped)

    def step(self, level: float) -> dict[str, Any]:
        dropped = (block for block in self._blocks if block in self._dropped[level])
        patterns = tuple(block_pattern(block, self._found) for block in dropped)
        return DropBlocks(blocks=patterns, **self.repair).plain()

    def sketch(self, level: float) -> Model:
        return drop_blocks(self.model, self._dropped[level])

    def smallest(self) -> Model:
        return drop_blocks(self.model, self._blocks)

    @staticmethod
    def work(model: Model, images: int) -> float:
        ranking = (1 + len(find_blocks(model)) / 2) * _ranking_images(images) * count_macs(model)
        return ranking + reconstruction_macs(model, images, 0)

    @cached_property
    def _dropped(self) -> dict[float, list[Block]]:
        context, meter = self.shared.context, self.shared.meter
        calibration = Calibration.of(self.model, context, _ranking_images(self.shared.images))
        progress = Span(context.reporter, "ranking blocks").report
        losses = context.cache.get(
            ("block losses", self.model),
            lambda: block_losses(self.model, self._blocks, calibration, progress),
        )
        prices, by_node = meter.prices(meter.units[0]), dict[str, float]()
        for work in itemise(self.model):
            by_node[work.node] = by_node.get(work.node, 0) + prices.price(work)
        shares = np.array([sum(by_node.get(n.name, 0) for n in b.nodes) for b in self._blocks])
        shares = (shares / sum(by_node.values())).clip(min=1e-6)
        order = np.argsort(losses / shares)
        left = (1 - shares[order].cumsum()).clip(min=1e-3).tolist()
        return {share: [self._blocks[i] for i in order[:n]] for n, share in enumerate(left, 1)}

    def _in_scope(self, layer: str) -> bool:
        step, named = self.shared.step, partial(matches, layer)
        included = step.include is None or any(map(named, step.include))
        return included and not any(map(named, step.exclude))


def _ranking_images(images: int) -> int:
    """Each block takes a pass of its own, so they are ranked on a quarter of the samples."""
    return min(images, max(16, min(64, images // 4)))
