"""Cuts that leave fewer pixels or tokens. They need no statistics."""

from collections.abc import Sequence
from functools import partial
from math import prod

from secateur.compress.cuts.base import Cut, Effort, Setting
from secateur.model.module import Model
from secateur.prune.encoder import find_encoder
from secateur.prune.resizing import InapplicableError
from secateur.prune.resolution import Sides, image_size, lower_resolution, may_crop, smaller_sizes
from secateur.prune.tokens import merge_tokens, merged_share, schedules

_TIGHTEST_CROP = 0.7  # of each side


class ResolutionCut(Cut):
    recipe = "resolution"

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        self._full = image_size(model)
        self._sizes = {prod(size) / prod(self._full): size for size in smaller_sizes(model)}
        self._tightness = None if may_crop(model) else 0.0

    @property
    def levels(self) -> Sequence[float]:
        return list(self._sizes)

    def sketch(self, level: float) -> Model:
        return lower_resolution(self.model, self._sizes[level], self._crop(level, self._tightness))

    def build(self, level: float) -> Model:
        if self._tightness is None:
            self._tightness = min((0.0, 0.6, 1.0), key=partial(self._harm, level))
        return super().build(level)

    def describe(self, level: float) -> str:
        size, crop = self._sizes[level], self._crop(level, self._tightness)
        steps = ["cropped to {}x{}".format(*crop)] * (crop != self._full)
        steps += ["resized to {}x{}".format(*size)] * (crop != size)
        return "images of {}x{} are ".format(*self._full) + " and ".join(steps)

    def _crop(self, level: float, tightness: float | None) -> Sides:
        """From the whole image at a tightness of 0, to no resize at all at 1."""
        height, width = (
            max(size, round(full * max(_TIGHTEST_CROP, (size / full) ** (tightness or 0))))
            for size, full in zip(self._sizes[level], self._full, strict=True)
        )
        return height, width

    def _harm(self, level: float, tightness: float) -> float:
        """A crop must be clearly better, since it blinds the model to the edges."""
        model = lower_resolution(self.model, self._sizes[level], self._crop(level, tightness))
        probe = self.setting.probe
        harm = probe.divergence(probe.with_best_gain(model, self.model), self.model)
        return harm * (1 + tightness / 10)


class TokenCut(Cut):
    recipe = "tokens"

    def __init__(self, model: Model, setting: Setting, effort: Effort) -> None:
        super().__init__(model, setting, effort)
        self._encoder = encoder = find_encoder(model)
        self._schedules = {merged_share(encoder, each): each for each in schedules(encoder)}
        self._schedules.pop(1, None)
        if not self._schedules:
            raise InapplicableError("there are too few tokens")
        self.sketch(self.levels[-1])  # or find that the graph cannot follow

    @property
    def levels(self) -> Sequence[float]:
        return sorted(self._schedules, reverse=True)

    def sketch(self, level: float) -> Model:
        return merge_tokens(self.model, self._encoder, self._schedules[level])

    def describe(self, level: float) -> str:
        patches = self._encoder.patches
        if (left := min(filter(None, self._schedules[level]), default=patches)) == patches:
            return "the last layer computes only the tokens that are read"
        return f"{patches} tokens are merged down to {left}, some after each attention"
