"""Channel rules for normalisation layers, and for PReLU, which also has per-channel weights."""

from secateur.channels.rules.elementwise import family
from secateur.channels.tracer import Axes, Rule, Tracer
from secateur.model.graph import Node


def per_channel(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    t.tie_tensors(node, axes[1:2], "weight", "bias", "running_mean", "running_var")
    if node.args.get("training") or node.args.get("use_input_stats"):
        t.pooled += [axes[0], *axes[2:]]  # weight standardisation puts channels there
    return axes


def layer_norm(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    normalised = axes[-len(node["normalized_shape"]) :]
    t.tie_tensors(node, normalised, "weight", "bias")
    t.resize(node, "normalized_shape", normalised)
    t.pooled += normalised
    return axes


def group_norm(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    channels = axes[1]
    t.tie_tensors(node, [channels], "weight", "bias")
    t.pooled += axes[2:]
    if node["num_groups"] == len(channels):
        t.rewrites[node.name] = lambda kept: node.with_args(num_groups=kept(channels))
    else:
        t.balances.append((channels, node["num_groups"]))
        t.pooled.append(channels)
    return axes


def weight_norm(t: Tracer, node: Node) -> Axes:
    axes = t.broadcast(t.axes(node["v"]), t.axes(node["g"]))
    t.pooled += [axis for dim, axis in enumerate(axes) if dim != node["dim"]]
    return axes


RULES: dict[str, Rule] = {
    **family(per_channel, "batch_norm instance_norm prelu"),
    **family(layer_norm, "layer_norm rms_norm"),
    "group_norm": group_norm,
    "_weight_norm": weight_norm,
}
