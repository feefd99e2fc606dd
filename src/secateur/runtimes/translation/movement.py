"""Rules for the operators that make, move and pick elements."""

from functools import partial, reduce
from typing import Any

import torch

from secateur.model.graph import Node, Size, Value
from secateur.runtimes.translation.writer import FREE, Rule, Writer, require

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _same(out: Writer, node: Node) -> str:
    require(not node.args.get("train"))
    return out.name(node.operand)


def _reshape(out: Writer, node: Node) -> str:
    """To a constant shape where one can be written, since runtimes fuse around those."""
    shape = out.shape(result := Value(node.name))
    if shape.count(FREE) > 1:  # a zero copies the operand's length
        pairs = zip(out.axes(node.operand), out.axes(result), strict=False)
        kept = {axis for axis, (old, new) in enumerate(pairs) if old == new}
        shape = [0 if n == FREE and axis in kept else n for axis, n in enumerate(shape)]
    if shape.count(FREE) <= 1:
        return out.emit("Reshape", node.operand, shape)
    if node.kind in ("squeeze", "unsqueeze"):
        dims = node["dim"] if node.kind == "squeeze" else [node["dim"]]
        return out.emit(node.kind.title(), node.operand, dims) if dims else _same(out, node)
    if node.kind == "reshape":
        return out.emit("Reshape", node.operand, node["shape"])
    rank = len(out.shape(node.operand))
    if node.kind == "flatten":
        first, last, sizes = node["start_dim"], node["end_dim"], [-1]
    else:
        first, last, sizes = node["dim"], node["dim"], node["sizes"]
    before = out.emit("Shape", node.operand, end=first % rank)
    after = out.emit("Shape", node.operand, start=last % rank + 1)
    return out.emit("Reshape", node.operand, out.emit("Concat", before, sizes, after, axis=0))


def _transpose(out: Writer, node: Node) -> str:
    order = list(range(len(out.shape(node.operand))))
    if node.kind == "permute":
        order = [order[dim] for dim in node["dims"]]
    elif node.kind == "mT":
        order[-2:] = order[:-3:-1]
    else:
        order[node["dim0"]], order[node["dim1"]] = order[node["dim1"]], order[node["dim0"]]
    return out.emit("Transpose", node.operand, perm=order)


def _slice(out: Writer, node: Node) -> str:
    end = 2**63 - 1 if node["end"] is None else node["end"]
    return out.emit(
        "Slice", node.operand, [node["start"] or 0], [end], [node["dim"]], [node["step"]]
    )


def _split(out: Writer, node: Node) -> list[str]:
    dim, pieces, start = node["dim"], [], 0
    require(out.shape(node.operand)[dim] != FREE)
    for item in range(len(out.model.shapes.values[node.name])):
        size = 1 if node.kind == "unbind" else out.shape(Value(node.name, item))[dim]
        piece = out.emit("Slice", node.operand, [start], [start + size], [dim])
        pieces.append(out.emit("Squeeze", piece, [dim]) if node.kind == "unbind" else piece)
        start += size
    return pieces


def _join(out: Writer, node: Node) -> str:
    parts = [out.typed(part, out.dtype(node)) for part in node["tensors"]]
    if node.kind == "stack":
        parts = [out.emit("Unsqueeze", part, [node["dim"]]) for part in parts]
    return out.emit("Concat", *parts, axis=node["dim"])


def _pad(out: Writer, node: Node) -> str:
    require(mode := _PADDINGS.get(node.args.get("mode", "constant")))
    # torch lists the last axis first.
    pads = node["pad"] + [0] * (2 * len(out.shape(node.operand)) - len(node["pad"]))
    value = out.typed(node["value"] or 0, out.dtype(node))
    return out.emit("Pad", node.operand, pads[-2::-2] + pads[::-2], value, mode=mode)


def _expand(out: Writer, node: Node) -> str:
    if out.axes(node.operand) == out.axes(Value(node.name)):
        return _same(out, node)
    if node.kind == "expand_as":
        return out.emit("Expand", node.operand, out.emit("Shape", node["other"]))
    sizes = [size if isinstance(size, Size) else abs(size) for size in node["size"]]
    return out.emit("Expand", node.operand, sizes)


def _repeat(out: Writer, node: Node) -> str:
    added = [*range(len(node["repeats"]) - len(out.shape(node.operand)))]
    operand = out.emit("Unsqueeze", node.operand, added) if added else node.operand
    return out.emit("Tile", operand, node["repeats"])


def _select(out: Writer, node: Node) -> str:
    return out.emit("Gather", node.operand, out.typed(node["index"], torch.int64), axis=node["dim"])


def _index(out: Writer, node: Node) -> str:
    """By whole numbers: along one axis, or along the leading ones together."""
    given = {axis: index for axis, index in enumerate(node["indices"]) if index is not None}
    require(all(out.dtype(index) != torch.bool for index in given.values()))
    indices = [out.typed(index, torch.int64) for index in given.values()]
    if len(given) == 1:
        return out.emit("Gather", node.operand, *indices, axis=min(given))
    require(len(given) == len(node["indices"]))
    shape = out.emit("Shape", reduce(partial(out.emit, "Add"), indices))  # as they broadcast
    columns = (out.emit("Unsqueeze", out.emit("Expand", index, shape), [-1]) for index in indices)
    return out.emit("GatherND", node.operand, out.emit("Concat", *columns, axis=-1))


def _gather(out: Writer, node: Node) -> str:
    return out.emit("GatherElements", node.operand, node["index"], axis=node["dim"])


def _range(out: Writer, node: Node) -> str:
    bounds = (node.args.get("start", 0), node["end"], node.args.get("step", 1))
    return out.emit("Range", *(out.typed(bound, out.dtype(node)) for bound in bounds))


def _filled(value: Any, out: Writer, node: Node) -> str:
    shape = node["size"] if "size" in node.args else out.emit("Shape", node.operand)
    value = out.typed(node.args.get("fill_value", value), out.dtype(node))
    return value if shape == [] else out.emit("Expand", value, shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["dropout", "feature_dropout", "contiguous", "clone", "alias", "detach"], _same
    ),
    **dict.fromkeys(["reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["permute", "transpose", "mT"], _transpose),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "unbind"], _split),
    **dict.fromkeys(["cat", "stack"], _join),
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    **dict.fromkeys(["expand", "expand_as"], _expand),
    "repeat": _repeat,
    "pixel_shuffle": lambda out, n: out.emit(
        "DepthToSpace", n.operand, blocksize=n["upscale_factor"], mode="CRD"
    ),
    "slice": _slice,
    **dict.fromkeys(["select", "index_select"], _select),
    "index": _index,
    "gather": _gather,
    "embedding": lambda out, n: out.emit("Gather", n["weight"], n["indices"]),
    "arange": _range,
    **{
        form.format(kind): partial(_filled, value)
        for kind, value in (("zeros", 0), ("ones", 1), ("full", None))
        for form in ("{}", "new_{}", "{}_like")
    },
}
