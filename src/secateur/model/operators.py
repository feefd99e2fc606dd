"""The operators that a graph may call, and the arguments that it may give them.

The list is a rule rather than a table: ATen operators that take tensors and plain values and
give tensors. Whatever reaches files, prints, exposes raw memory or skips its own argument checks
is left out.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from secateur.model.graph import Device, Node, Size, Stored, Value
from secateur.spec.errors import InvalidModelError

_REFUSED = re.compile(
    r"file|print|backward|sparse|quantized|fbgemm|nested|cudnn|miopen|mkldnn|thnn|slow_conv"
    r"|native_|unsafe|empty|resize|as_strided|^set|pin_memory|embedding_bag|segment_reduce"
    r"|shallow_copy|slice_inverse|overrideable|^batch_norm_|_forward$|fractional|ldl_solve"
    r"|combinations|_polynomial_"  # one argument can keep these busy for ever
)
# Private operators trust their callers. These are the ones that exported models really use.
_PRIVATE = re.compile(r"__\w+__|_(to_copy|upsample_\w+|weight_norm|adaptive_avg_pool\dd|conj)")
_WORD = re.compile(r"[\w ,.>-]{0,128}", re.ASCII)

_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Value, Stored, int, float, Size),  # ATen wraps numbers, as in add.Tensor(x, 1)
    "int": (int, Size),
    "float": (int, float),
    "number": (int, float, Size),
    "bool": (bool,),
    "str": (str,),
    "ScalarType": (torch.dtype,),
    "Layout": (torch.layout,),
    "MemoryFormat": (torch.memory_format,),
    "Device": (Device,),
}


@cache
def lookup(op: str) -> OpOverload:
    """Any ATen operator, allowed or not, to read its schema."""
    if op.removesuffix(".default") not in _registered() or "." not in op:
        raise InvalidModelError(
            f"{op!r} is not an ATen operator; write that part of the model with torch's own "
            "functions"
        )
    kind, _, overload = op.partition(".")
    return getattr(getattr(torch.ops.aten, kind), overload)


@cache
def resolve(op: str) -> OpOverload:
    """The operator to call, if it is allowed."""
    operator = lookup(op)
    schema, kind = operator._schema, op.partition(".")[0]
    if (
        _REFUSED.search(kind)
        or (kind.startswith("_") and not _PRIVATE.fullmatch(kind))
        or not schema.returns
        or any(str(result.real_type) not in ("Tensor", "List[Tensor]") for result in schema.returns)
        or any(argument.is_out for argument in schema.arguments)
        or any(argument.is_write for argument in schema.arguments[1:])
    ):
        raise InvalidModelError(
            f"the operator aten.{op} is not allowed, because it does more than compute on "
            "tensors; take it out of the model's forward"
        )
    return operator


def exists(op: str) -> bool:
    return op.removesuffix(".default") in _registered()


def mutates(node: Node) -> bool:
    """Whether the node writes into its first argument."""
    return lookup(node.op)._schema.is_mutable


def bind(
    op: str, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A call's arguments under their schema names, with defaults filled in."""
    schema = lookup(op)._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)}
    given |= kwargs or {}
    bound = {}
    for argument in schema:
        if argument.name in given:
            value = given.pop(argument.name)
        elif argument.has_default_value():
            value = _default(argument)
        else:
            raise InvalidModelError(f"a call of aten.{op} lacks its argument {argument.name!r}")
        if isinstance(value, int) and (length := getattr(argument, "N", None)):  # int[2] stride=1
            value = [value] * length
        bound[argument.name] = list(value) if isinstance(value, tuple) else value
    if given or len(args) > len(schema):
        raise InvalidModelError(f"a call of aten.{op} has arguments that it does not take")
    return bound


def check(node: Node) -> None:
    """Refuse a node whose operator is not allowed or whose arguments do not fit its schema."""
    schema = resolve(node.op)._schema.arguments
    if list(node.args) != [argument.name for argument in schema]:
        raise InvalidModelError(f"node {node.name!r} has the wrong arguments for aten.{node.op}")
    for argument in schema:
        if not _fits(node[argument.name], str(argument.real_type)):
            raise InvalidModelError(
                f"node {node.name!r}: {node[argument.name]!r:.80} is no valid "
                f"{argument.name!r} for aten.{node.op}"
            )


def _fits(value: Any, kind: str) -> bool:
    if kind.startswith("Optional["):
        return value is None or _fits(value, kind[9:-1])
    if kind.startswith("List["):
        return isinstance(value, list) and all(_fits(item, kind[5:-1]) for item in value)
    if isinstance(value, str) and not _WORD.fullmatch(value):
        return False  # exporting turns strings into source text
    if isinstance(value, torch.layout) and value != torch.strided:
        return False
    return isinstance(value, _TYPES.get(kind, ()))


def _default(argument: Any) -> Any:
    """Schemas give the defaults of enumerations as bare numbers."""
    value, kind = argument.default_value, str(argument.real_type)
    if value is not None and "MemoryFormat" in kind:
        return torch.contiguous_format
    if value is not None and "ScalarType" in kind:
        return torch.long
    return value


@cache
def _registered() -> frozenset[str]:
    """The dispatcher's operators, which leaves out TorchScript's built-ins."""
    names = torch._C._dispatch_get_all_op_names()
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))
