"""Resampling. What torch exports maps back to one call; other conventions go axis by axis."""

from math import floor
from typing import Any

import torch
from torch import Tensor

from secateur.formats.onnx.builder import GraphBuilder, Op, Rule, require
from secateur.model.graph import Size

_LINEAR = {1: "upsample_linear1d", 2: "upsample_bilinear2d", 3: "upsample_trilinear3d"}
_ROUNDING = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
}


def resize(g: GraphBuilder, op: Op) -> Any:
    require(not op["antialias"], "antialiasing")
    require(op["keep_aspect_ratio_policy"] in (None, "stretch"), "a policy for the aspect ratio")
    old = g.shape(op.x)
    new, scales = list(old), [1.0] * len(old)
    axes, sizes, own = op["axes"] or range(len(old)), g.numbers(op["sizes"]), g.sizes(op.x)
    free = list(own)  # the new shape for any input, where `new` is that of the first probe
    for axis, given in zip(axes, sizes or g.fixed(op["scales"]), strict=True):
        if not sizes:
            new[axis], scales[axis] = floor(old[axis] * given), given
        elif given != own[axis]:
            free[axis] = given
            new[axis] = given.at(g.shapes.input_shapes) if isinstance(given, Size) else given
            scales[axis] = new[axis] / old[axis]

    spatial = scales[:2] == [1, 1] and len(old) - 2 in _LINEAR
    if spatial and (native := _native(op, new, scales)):
        name, *corners = native
        size, factors = (free[2:], None) if sizes else (None, scales[2:])
        return g.call(f"{name}.vec", op.x, size, *corners, factors)
    require(op["mode"] != "cubic", "a cubic filter other than torch's")
    x = op.x
    for axis, scale in enumerate(scales):
        if scale != 1:
            require(not isinstance(free[axis], Size), "a size that follows the input's")
            g.spend(32 * new[axis])
            x = _resample(g, op, x, axis, _sources(op, old[axis], new[axis], scale))
    return x


def _native(op: Op, new: list[int], scales: list[float]) -> list[Any] | None:
    """The ATen operator that does the same, followed by its `align_corners` if it has one."""
    rank, transform = len(new) - 2, op["coordinate_transformation_mode"]
    whole = all(scale == int(scale) for scale in scales)
    if op["mode"] == "nearest":
        centred = "half_pixel" in transform and op["nearest_mode"].startswith("round") and whole
        if centred or (transform, op["nearest_mode"]) == ("asymmetric", "floor"):
            return [f"upsample_nearest{rank}d"]
        return None
    corners = transform == "align_corners"
    centred = transform == "half_pixel" or (transform == "pytorch_half_pixel" and min(new[2:]) > 1)
    if not (corners or centred):
        return None
    if op["mode"] == "linear":
        return [_LINEAR[rank], corners]
    bicubic = rank == 2 and op["cubic_coeff_a"] == -0.75 and not op["exclude_outside"]
    return ["upsample_bicubic2d", corners] if bicubic else None


def _sources(op: Op, old: int, new: int, scale: float) -> Tensor:
    """Where along the input's axis each output position lies."""
    places = torch.arange(new, dtype=torch.float64)
    centred = (places + 0.5) / scale - 0.5
    transforms = {
        "asymmetric": places / scale,
        "align_corners": places * (old - 1) / max(new - 1, 1),
        "half_pixel": centred,
        "pytorch_half_pixel": centred if new > 1 else 0 * places,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "tf_half_pixel_for_nn": centred + 0.5,
    }
    transform = op["coordinate_transformation_mode"]
    require(transform in transforms, f"the coordinates {transform!r:.40}")
    return transforms[transform].clamp(0, old - 1)


def _resample(g: GraphBuilder, op: Op, x: Any, axis: int, sources: Tensor) -> Any:
    def pick(places: Tensor) -> Any:
        return g.call("index_select", x, axis, g.constant(places.long()))

    if op["mode"] == "nearest":
        return pick(_ROUNDING[op["nearest_mode"]](sources))
    shares = sources.frac().float().reshape(-1, *[1] * (g.rank(x) - 1 - axis))
    return g.call("lerp.Tensor", pick(sources.floor()), pick(sources.ceil()), g.constant(shares))


def grid_sample(g: GraphBuilder, op: Op) -> Any:
    mode = ["linear", "nearest", "cubic"].index(op["mode"].removeprefix("bi"))
    padding = ["zeros", "border", "reflection"].index(op["padding_mode"])
    return g.call("grid_sampler", *op.inputs, mode, padding, bool(op["align_corners"]))


RULES: dict[str, Rule] = {"Resize": resize, "GridSample": grid_sample}
