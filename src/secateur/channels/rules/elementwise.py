"""Channel rules for activations, arithmetic, reductions, constants and unknown operators."""

from secateur.channels.tracer import Axes, Rule, Tracer
from secateur.model.graph import Node, Value


def opaque(t: Tracer, node: Node, why: str = "has no channel rule") -> Axes | list[Axes]:
    """The fallback for an operator with no rule: pin all of its inputs and outputs."""
    reason = t.blame(node, why)
    for operand in node.operands:
        t.pin(t.axes(operand), reason)
    result = t.model.shapes[Value(node.name)]
    if isinstance(result, list | tuple):
        return [t.pinned(item.shape, reason) for item in result]
    return t.pinned(result.shape, reason)


def pointwise(t: Tracer, node: Node) -> Axes | list[Axes]:
    """Tie axes as broadcasting aligns them, which covers residual sums, gates and scales."""
    if not node.operands:
        return opaque(t, node)
    return results(t, node, t.broadcast(*map(t.axes, node.operands)))


def same_as_first(t: Tracer, node: Node) -> Axes:
    """The result has the first operand's axes. Other tensors only lend their dtype."""
    return t.axes(node.operand)


def along_one_axis(t: Tracer, node: Node) -> Axes:
    axes = t.axes(node.operand)
    t.pin([axes[node["dim"]]] if axes else [], t.blame(node, "runs along them"))
    return axes


def reduction(t: Tracer, node: Node) -> Axes | list[Axes]:
    axes = t.axes(node.operand)
    dims = node.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(axes))
    reduced = {dim % len(axes) for dim in dims} if axes else set()
    t.pooled += [axes[dim] for dim in reduced]
    if node.op in ("max.dim", "min.dim") and _is_used(t, Value(node.name, 1)):
        t.pin([axes[dim] for dim in reduced], t.blame(node, "gives their indices"))
    if node.args.get("keepdim"):
        left = (t.labels.new(1) if dim in reduced else axis for dim, axis in enumerate(axes))
    else:
        left = (axis for dim, axis in enumerate(axes) if dim not in reduced)
    return results(t, node, tuple(left))


def _is_used(t: Tracer, value: Value) -> bool:
    return value in t.model.graph.uses or value in t.model.graph.outputs


def filled(t: Tracer, node: Node) -> Axes:
    """A constant of any size, which shrinks with whatever it is tied to."""
    axes = t.fresh(t.result_shape(node))
    t.resize(node, "size", axes)
    return axes


def glu(t: Tracer, node: Node) -> Axes:
    axes = list(t.axes(node.operand))
    both = axes[node["dim"]]
    t.labels.tie_blocks(both, 2)
    axes[node["dim"]] = both[: len(both) // 2]
    return tuple(axes)


def results(t: Tracer, node: Node, axes: Axes) -> Axes | list[Axes]:
    """`axes` for the node's result, or for each of them, such as values and their indices."""
    result = t.model.shapes[Value(node.name)]
    return [axes] * len(result) if isinstance(result, list | tuple) else axes


def family(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    # Beside those that torch itself tags as pointwise.
    **family(
        pointwise,
        """celu copy copy_ divide elu fill fill_ floor_divide hardshrink hardsigmoid hardswish
        hardtanh leaky_relu log_sigmoid masked_fill masked_fill_ max.other min.other mish multiply
        relu6 rrelu rsub selu softplus softshrink subtract threshold where.ScalarSelf
        where.ScalarOther where.Scalar __and__ __or__ __xor__""",
    ),
    **family(
        same_as_first,
        """alias clone contiguous detach to _to_copy type_as zero_ dropout feature_dropout
        alpha_dropout feature_alpha_dropout zeros_like ones_like full_like""",
    ),
    **family(along_one_axis, "softmax log_softmax cumsum cumprod"),
    **family(
        reduction,
        """amax amin max.default max.dim min.default min.dim mean sum logsumexp std var std_mean
        var_mean norm linalg_norm linalg_vector_norm""",
    ),
    **family(filled, "zeros ones full new_zeros new_ones new_full"),
    "glu": glu,
}
