"""Constants, shapes, and the operators that give the same elements another shape or repeat them."""

from typing import Any

import torch

from secateur.formats.onnx.builder import GraphBuilder, Op, Rule, require
from secateur.model.graph import Device, Size, Stored


def constant(g: GraphBuilder, op: Op) -> Any:
    forms = ("value", "value_float", "value_floats", "value_int", "value_ints")
    given = [op[form] for form in forms if op[form] is not None]
    require(given, "text or a sparse tensor")
    return g.constant(given[0])


def constant_of_shape(g: GraphBuilder, op: Op) -> Any:
    value = torch.zeros(1) if op["value"] is None else op["value"]
    return g.full(g.numbers(op.x), value.item(), value.dtype)


def shape(g: GraphBuilder, op: Op) -> Any:
    sizes = g.sizes(op.x)[op["start"] : op["end"]]
    if not any(isinstance(size, Size) for size in sizes):
        return g.constant(torch.tensor(sizes, dtype=torch.int64))
    return g.call("cat", [g.full([1], size, torch.int64) for size in sizes])


def arange(g: GraphBuilder, op: Op) -> Any:
    bounds = map(g.number, op.inputs)
    return g.call("arange.start_step", *bounds, dtype=g.dtype(op.x), device=Device.INPUT)


def reshape(g: GraphBuilder, op: Op) -> Any:
    sizes = g.numbers(op["shape"])
    if 0 in sizes and not op["allowzero"]:
        own = g.sizes(op.x)
        sizes = [own[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    # A side behind a stride is fitted to round down. Left for the reshape to find, it is exact.
    rounded = [isinstance(size, Size) and size.op == "floordiv" for size in sizes]
    if sum(rounded) == 1 and -1 not in sizes:
        sizes[rounded.index(True)] = -1
    return g.call("reshape", op.x, sizes)


def flatten(g: GraphBuilder, op: Op) -> Any:
    axis = op["axis"] + g.rank(op.x) * (op["axis"] < 0)
    x = g.call("unsqueeze", op.x, axis) if axis == g.rank(op.x) else op.x
    x = g.call("flatten.using_ints", x, axis)
    if axis == 1:
        return x
    return g.call("flatten.using_ints", x, 0, axis - 1) if axis else g.call("unsqueeze", x, 0)


def squeeze(g: GraphBuilder, op: Op) -> Any:
    axes = g.fixed(op["axes"]) or [axis for axis, n in enumerate(g.shape(op.x)) if n == 1]
    return g.call("squeeze.dims", op.x, axes)


def unsqueeze(g: GraphBuilder, op: Op) -> Any:
    x, axes = op.x, g.fixed(op["axes"])
    for axis in sorted(axis % (g.rank(op.x) + len(axes)) for axis in axes):
        x = g.call("unsqueeze", x, axis)
    return x


def transpose(g: GraphBuilder, op: Op) -> Any:
    return g.call("permute", op.x, op["perm"] or [*reversed(range(g.rank(op.x)))])


def expand(g: GraphBuilder, op: Op) -> Any:
    """ONNX broadcasts both ways, so a 1 in the shape keeps the input's length."""
    sizes, rank = g.numbers(op["shape"]), g.rank(op.x)
    sizes = [1] * (rank - len(sizes)) + sizes
    new = len(sizes) - rank
    kept = [-1 if size == 1 and axis >= new else size for axis, size in enumerate(sizes)]
    if g.batch_is_fixed and new == 0 and sizes[:1] == [1] and g.shape(op.x)[0] == 1:
        kept[0] = 1  # it may be the batch, which `free_batch` looks for
    return g.call("expand", op.x, kept)


def depth_to_space(g: GraphBuilder, op: Op) -> Any:
    x, size = op.x, op["blocksize"]
    if op["mode"] != "CRD":  # the channels are (size * size, depth), and ATen's are the reverse
        x = _regroup_channels(g, x, size * size)
    return g.call("pixel_shuffle", x, size)


def space_to_depth(g: GraphBuilder, op: Op) -> Any:
    x = g.call("pixel_unshuffle", op.x, op["blocksize"])
    return x if op["mode"] == "CRD" else _regroup_channels(g, x, g.shape(op.x)[1])


def triangle(g: GraphBuilder, op: Op) -> Any:
    return g.call("triu" if op["upper"] else "tril", op.x, g.number(op["k"]) or 0)


def for_each_sample(g: GraphBuilder, ref: Any) -> Any:
    """A constant whose rows are all equal, as one row expanded to as many.

    Exporting at a fixed batch folds that expansion of a class token, and `free_batch` needs it.
    """
    if not (g.batch_is_fixed and isinstance(ref, Stored)):
        return ref
    tensor = g.tensors[ref.name]
    if not len(tensor) or not (tensor == tensor[:1]).all():
        return ref
    row = g.call("slice.Tensor", ref, 0, 0, 1)
    return g.emit("expand", row, [len(tensor), *[-1] * (tensor.ndim - 1)])


def _regroup_channels(g: GraphBuilder, x: Any, outer: int) -> Any:
    split = g.call("unflatten.int", x, 1, [outer, g.shape(x)[1] // outer])
    return g.call("flatten.using_ints", g.call("transpose.int", split, 1, 2), 1, 2)


RULES: dict[str, Rule] = {
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "Shape": shape,
    "Size": lambda g, op: g.call("prod", shape(g, op)),
    "Range": arange,
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": squeeze,
    "Unsqueeze": unsqueeze,
    "Transpose": transpose,
    "Expand": expand,
    "Tile": lambda g, op: g.call("repeat", op.x, g.numbers(op["repeats"])),
    "DepthToSpace": depth_to_space,
    "SpaceToDepth": space_to_depth,
    "Trilu": triangle,
}
