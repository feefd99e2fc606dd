"""Channel rules for pooling, resampling, and the operators that trade channels for pixels."""

from math import prod

import numpy as np

from secateur.channels.rules.elementwise import family, results
from secateur.channels.tracer import Axes, Rule, Tracer
from secateur.model.graph import Node


def positions(t: Tracer, node: Node, rank: int, result_rank: int | None = None) -> Axes:
    """Pin the operand's last `rank` (spatial) axes, and return pinned ones for the result."""
    reason = t.blame(node, "treats them as positions")
    t.pin(t.axes(node.operand)[-rank:], reason)
    return t.pinned(t.result_shape(node)[-(result_rank or rank) :], reason)


def window(rank: int) -> Rule:
    def rule(t: Tracer, node: Node) -> Axes | list[Axes]:
        return results(t, node, t.axes(node.operand)[:-rank] + positions(t, node, rank))

    return rule


def unpool(rank: int) -> Rule:
    """Each channel goes back to the places that the same channel was pooled from."""

    def rule(t: Tracer, node: Node) -> Axes:
        axes = t.broadcast(t.axes(node.operand), t.axes(node["indices"]))
        return axes[:-rank] + positions(t, node, rank)

    return rule


def grid_sample(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    t.pin([axes[0], *t.axes(node["grid"])], t.blame(node, "treats them as positions"))
    return axes[:2] + positions(t, node, len(axes) - 2)


def pixel_shuffle(t: Tracer, node: Node) -> Axes:
    *batch, channels = t.axes(node.operand)[:-2]
    run = node["upscale_factor"] ** 2
    t.labels.tie(channels, np.repeat(channels[::run], run))
    return (*batch, channels[::run], *positions(t, node, 2))


def pixel_unshuffle(t: Tracer, node: Node) -> Axes:
    *batch, channels = t.axes(node.operand)[:-2]
    return (*batch, np.repeat(channels, node["downscale_factor"] ** 2), *positions(t, node, 2))


def image_to_columns(t: Tracer, node: Node) -> Axes:
    *batch, channels = t.axes(node.operand)[:-2]
    return (*batch, np.repeat(channels, prod(node["kernel_size"])), *positions(t, node, 2, 1))


def channel_shuffle(t: Tracer, node: Node) -> Axes:
    batch, channels, *rest = t.axes(node.operand)
    t.labels.tie_blocks(channels, node["groups"])
    return (batch, channels.reshape(node["groups"], -1).T.ravel(), *rest)


_WINDOWS = """avg_pool{n}d max_pool{n}d max_pool{n}d_with_indices adaptive_avg_pool{n}d
    _adaptive_avg_pool{n}d adaptive_max_pool{n}d upsample_nearest{n}d _upsample_nearest_exact{n}d
    reflection_pad{n}d replication_pad{n}d"""

RULES: dict[str, Rule] = {
    **family(window(1), _WINDOWS.format(n=1) + " upsample_linear1d"),
    **family(window(2), _WINDOWS.format(n=2) + " upsample_bilinear2d upsample_bicubic2d"),
    **family(window(2), "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"),
    **family(window(3), _WINDOWS.format(n=3) + " upsample_trilinear3d"),
    **family(grid_sample, "grid_sampler grid_sampler_2d grid_sampler_3d"),
    "max_unpool2d": unpool(2),
    "max_unpool3d": unpool(3),
    "pixel_shuffle": pixel_shuffle,
    "pixel_unshuffle": pixel_unshuffle,
    "im2col": image_to_columns,
    "channel_shuffle": channel_shuffle,
}
