"""Cuts that leave fewer pixels or tokens. They need no statistics."""

from collections.abc import Sequence
from math import prod
from typing import Any

from secateur.compress.cuts.base import CutContext, Ladder
from secateur.model.module import Model
from secateur.prune.encoder import find_encoder
from secateur.prune.resizing import InapplicableError
from secateur.prune.resolution import Sides, image_size, lower_resolution, smaller_sizes
from secateur.prune.tokens import merge_tokens, merged_share, schedules
from secateur.spec.structure import MergeTokens, Resize
from secateur.spec.trials import Design

_TIGHTEST_CROP = 0.7  # of each side


class ResolutionLadder(Ladder):
    def __init__(self, model: Model, shared: CutContext, design: Design) -> None:
        super().__init__(model, shared, design)
        self._full = image_size(model)
        sizes = shared.context.cache.get(("sizes", model), lambda: smaller_sizes(model))
        self._sizes = {prod(size) / prod(self._full): size for size in sizes}

    @property
    def levels(self) -> Sequence[float]:
        return list(self._sizes)

    def step(self, level: float) -> dict[str, Any]:
        crop = self._crop(level)
        return Resize(size=self._sizes[level], crop=None if crop == self._full else crop).plain()

    def sketch(self, level: float) -> Model:
        return lower_resolution(self.model, self._sizes[level], self._crop(level))

    def _crop(self, level: float) -> Sides:
        """From the whole image at a design's `crop` of 0, to no resize at all at 1."""
        height, width = (
            max(size, round(full * max(_TIGHTEST_CROP, (size / full) ** self.design.crop)))
            for size, full in zip(self._sizes[level], self._full, strict=True)
        )
        return height, width


class TokenLadder(Ladder):
    def __init__(self, model: Model, shared: CutContext, design: Design) -> None:
        super().__init__(model, shared, design)
        self._encoder = encoder = find_encoder(model)
        self._schedules = {merged_share(encoder, each): each for each in schedules(encoder)}
        self._schedules.pop(1, None)
        if not self._schedules:
            raise InapplicableError("there are too few tokens")
        self.smallest()  # or find that the graph cannot follow

    @property
    def levels(self) -> Sequence[float]:
        return sorted(self._schedules, reverse=True)

    def step(self, level: float) -> dict[str, Any]:
        return MergeTokens(keep=self._schedules[level]).plain()

    def sketch(self, level: float) -> Model:
        return merge_tokens(self.model, self._encoder, self._schedules[level])
