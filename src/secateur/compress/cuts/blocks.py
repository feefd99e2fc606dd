"""Dropping residual branches."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property, partial

import numpy as np

from secateur.compress.cuts.base import Cut, Effort, Setting
from secateur.cost.macs import count_macs
from secateur.cost.work import itemise
from secateur.model.module import Model
from secateur.prune.blocks import Block, block_losses, drop_blocks, find_blocks
from secateur.prune.resizing import InapplicableError
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.reconstruction import reconstruct, reconstruction_macs
from secateur.span import Span
from secateur.spec.patterns import matches


class BlockCut(Cut):
    recipe, repairs = "blocks", True

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        if not (found := find_blocks(model)):
            raise InapplicableError("the model has no residual branch")
        self._blocks = [block for block in found if all(map(self._in_scope, block.layers))]
        if not self._blocks:
            raise InapplicableError("every residual branch has a layer that is protected")

    @property
    def levels(self) -> Sequence[float]:
        return list(self._ladder)

    def sketch(self, level: float) -> Model:
        return drop_blocks(self.model, self._ladder[level])

    def build(self, level: float) -> Model:
        bare, context, probe = super().build(level), self.setting.context, self.setting.probe
        if not self.effort.repair:
            return bare
        model = deepcopy(bare)
        calibration = Calibration.of(self.model, context, self.effort.images)
        passes = self.effort.passes
        reconstruct(model, self.model, Correspondence(), calibration, passes, context.reporter)
        # With few samples for its width, a fit can lose more than it repairs.
        return min(model, bare, key=lambda each: probe.divergence(each, self.model))

    def smallest(self) -> Model:
        return drop_blocks(self.model, self._blocks)

    def describe(self, level: float) -> str:
        dropped = [block.name for block in self._blocks if block in self._ladder[level]]
        return f"dropped {', '.join(dropped)}"

    @staticmethod
    def work(model: Model, effort: Effort) -> float:
        ranking = (1 + len(find_blocks(model)) / 2) * _ranking_images(effort) * count_macs(model)
        return ranking + effort.repair * reconstruction_macs(model, effort.images, effort.passes)

    @cached_property
    def _ladder(self) -> dict[float, list[Block]]:
        """Each level drops one more block: the one that loses least for what it costs."""
        context, meter = self.setting.context, self.setting.meter
        calibration = Calibration.of(self.model, context, _ranking_images(self.effort))
        progress = Span(context.reporter, "ranking blocks").report
        losses = block_losses(self.model, self._blocks, calibration, progress)
        prices, by_node = meter.prices(meter.units[0]), dict[str, float]()
        for work in itemise(self.model):
            by_node[work.node] = by_node.get(work.node, 0) + prices.price(work)
        shares = np.array([sum(by_node.get(n.name, 0) for n in b.nodes) for b in self._blocks])
        shares = (shares / sum(by_node.values())).clip(min=1e-6)
        order = np.argsort(losses / shares)
        left = (1 - shares[order].cumsum()).clip(min=1e-3).tolist()
        return {share: [self._blocks[i] for i in order[:n]] for n, share in enumerate(left, 1)}

    def _in_scope(self, layer: str) -> bool:
        step, named = self.setting.step, partial(matches, layer)
        included = step.include is None or any(map(named, step.include))
        return included and not any(map(named, step.exclude))


def _ranking_images(effort: Effort) -> int:
    return min(effort.images, max(16, min(64, effort.images // 4)))
