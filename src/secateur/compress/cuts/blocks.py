"""Dropping residual branches."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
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
    """Each level drops one more block, or whole layer: the one that loses least for its cost."""

    in_config = True

    def __init__(self, model: Model, shared: CutContext, design: Design) -> None:
        super().__init__(model, shared, design)
        self._found = find_blocks(model)
        if not self._found:
            raise InapplicableError("the model has no residual branch")
        drops: list[tuple[Block, ...]] = [(block,) for block in self._found]
        if from_config := shared.context.bench.target.from_config:
            layers = shared.context.bench.runtime.whole_layers(model)
            drops = [*map(self._emptying, layers)]
            if not any(drops):
                raise InapplicableError("the model's config cannot state fewer layers")
        self._drops = [d for d in drops if d and all(map(self._in_scope, d))]
        if not self._drops:
            raise InapplicableError("every residual branch has a layer that is protected")
        # A config states one layer at the least.
        self._most = len(self._drops) - (from_config and len(self._drops) > 1)

    @property
    def levels(self) -> Sequence[float]:
        return list(self._dropped)

    def step(self, level: float) -> dict[str, Any]:
        dropped = (block for block in self._found if block in self._dropped[level])
        patterns = tuple(block_pattern(block, self._found) for block in dropped)
        return DropBlocks(blocks=patterns, **self.repair).plain()

    def sketch(self, level: float) -> Model:
        return drop_blocks(self.model, self._dropped[level])

    def smallest(self) -> Model:
        return drop_blocks(self.model, [*chain(*self._drops[: self._most])])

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
            lambda: block_losses(self.model, self._drops, calibration, progress),
        )
        prices, by_node = meter.prices(meter.units[0]), dict[str, float]()
        for work in itemise(self.model):
            by_node[work.node] = by_node.get(work.node, 0) + prices.price(work)
        nodes = ([node for block in drop for node in block.nodes] for drop in self._drops)
        shares = np.array([sum(by_node.get(node.name, 0) for node in each) for each in nodes])
        shares = (shares / sum(by_node.values())).clip(min=1e-6)
        order = np.argsort(losses / shares)[: self._most]
        left = (1 - shares[order].cumsum()).clip(min=1e-3).tolist()
        drops = [self._drops[index] for index in order]
        return {share: [*chain(*drops[:count])] for count, share in enumerate(left, 1)}

    def _emptying(self, layer: str) -> tuple[Block, ...]:
        """The blocks that leave nothing of this module when they go. None if something stays."""
        blocks = tuple(block for block in self._found if matches(block.layers[0], layer))
        left = drop_blocks(self.model, blocks).layers()
        return () if any(matches(name, layer) for name in left) else blocks

    def _in_scope(self, block: Block) -> bool:
        include, exclude = self.shared.step.include, self.shared.step.exclude
        return all(
            (include is None or any(map(named, include))) and not any(map(named, exclude))
            for named in (partial(matches, layer) for layer in block.layers)
        )


def _ranking_images(images: int) -> int:
    """Each block takes a pass of its own, so they are ranked on a quarter of the samples."""
    return min(images, max(16, min(64, images // 4)))
