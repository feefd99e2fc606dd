"""From a live `nn.Module` to a graph, by `torch.export`."""

import io
import logging
import operator
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from secateur.model import operators
from secateur.model.execution import spell_shapes
from secateur.model.graph import Device, Graph, Node, Role, Stored, Value, map_leaves
from secateur.model.inputs import Inputs, placeholders, with_batch
from secateur.model.origin import Origin
from secateur.model.validation import with_safe_scopes
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import Card
from secateur.tracing.canonical import canonicalise
from secateur.tracing.deformable import PlainDeformation
from secateur.tracing.free_batch import free_batch
from secateur.tracing.free_size import cannot_free, image_axes
from secateur.tracing.signature import Example, describe_inputs, sequence_axes, with_vocabularies

_ANY_SIDE = 2**14  # a bound above this comes from a kernel's indexing, and not from the model


@dataclass(frozen=True)
class Traced:
    graph: Graph
    tensors: dict[str, Tensor]
    origin: Origin
    card: Card


def trace(module: nn.Module, example: Example, card: Card, *, free_size: bool = False) -> Traced:
    """Capture `module` in eval mode, with its batch and sequence length free. It is unchanged."""
    module = evaluation_copy(module)  # some modules cache what they compute, here from fakes
    names, inputs = tuple(example.tensors), with_batch(tuple(example.tensors.values()), 2)
    images = image_axes(example.tensors) if free_size else {}
    tried = sequence_axes(example.tensors) | images
    program = _export(module, example, inputs, tried.values())
    fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    fakes = [fake for fake in fakes[-len(example.arguments) :] if isinstance(fake, Tensor)]
    free = {
        name: {axis: dim for axis, dim in tried[name].items() if _is_free(fake, axis)}
        for name, fake in zip(names, fakes, strict=True)
    }
    for name, fake in zip(names, fakes, strict=True):
        sides = images.get(name, {})
        for axis, side in (free[name] if sides and free[name] else sides).items():  # one will do
            _check_side(fake, axis, side)
        card = card.with_notes(
            f"Its layers fix the {side} at {fake.shape[axis]}."
            for axis, side in sides.items()
            if axis not in free[name]
        )
    card = card.model_copy(update=describe_inputs(example.tensors, free, keywords=example.keywords))

    tensors, roles, aliases = _collect_tensors(module, program)
    args, kwargs = example.call_with([*map(Value, names)])
    arguments = iter([*args, *kwargs.values()])
    operands = [
        next(arguments)
        if spec.kind == InputKind.USER_INPUT
        else Stored(aliases.get(str(spec.target), str(spec.target)))
        for spec in program.graph_signature.input_specs
    ]
    nodes: list[Node] = []
    results = _translate(program.graph_module, operands, nodes, prefix="")
    output = _unflatten(iter(results), program.call_spec.out_spec)
    raw = with_safe_scopes(Graph(tuple(nodes), output, roles, aliases, names))
    fixed_batch = not _is_free(fakes[0], 0)
    length = card.dims.get("sequence", 0)  # `trials` checks the result at one token fewer
    shorter = placeholders(card, 2, sequence=length - 2) if length > 3 else None
    graph = canonicalise(raw, tensors, inputs, fixed_batch=fixed_batch, shorter=shorter)
    if fixed_batch:
        graph = _freed(graph, tensors, card)
    card = card.model_copy(update={"inputs": with_vocabularies(card.inputs, graph, tensors)})

    keys = {*graph.roles, *graph.aliases}
    state = module.state_dict()
    dropped = {k: tuple(v.shape) for k, v in state.items() if k not in keys and torch.is_tensor(v)}
    tensors = {name: tensors[name].contiguous() for name in graph.roles}
    return Traced(graph, tensors, Origin(graph, dropped), card)


def unwrapped(module: nn.Module) -> nn.Module:
    """The network inside `DataParallel`, `DistributedDataParallel` and `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def evaluation_copy(module: nn.Module) -> nn.Module:
    """A copy in eval mode, in float32 on the CPU."""
    # Weight norm and torch's pruning hooks leave computed tensors, which refuse to be copied.
    computed = {
        id(value): value.detach().clone()
        for child in module.modules()
        for value in vars(child).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        copy = deepcopy(module, computed).cpu().float()
    except (TypeError, RuntimeError) as error:
        raise InvalidModelError(
            f"the module cannot be copied to the CPU ({error!s:.200}); load its weights, and take "
            "away attributes such as locks and open files"
        ) from error
    for child in copy.modules():
        if isinstance(child, nn.DataParallel):
            child.device_ids = []  # or it would scatter its inputs to this machine's GPUs
    copy.train()  # this is how a module is told to forget what it has cached
    copy.eval()
    return copy


@contextmanager
def _plain_attention() -> Iterator[None]:
    """The fused fast path of torch's transformer layers is one opaque operator."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextmanager
def _hushed() -> Iterator[None]:
    """Where export fails it prints and logs all that it has traced, in thousands of lines."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _export(
    module: nn.Module, example: Example, inputs: Inputs, free: Iterable[Iterable[int]]
) -> ExportedProgram:
    """`free` has, for each input, the axes besides the batch that stay free if they can."""
    args, kwargs = example.call_with(inputs)
    dynamic = torch.export.ShapesCollection()
    for tensor, axes in zip(inputs, free, strict=True):
        dynamic[tensor] = dict.fromkeys([0, *axes], Dim.AUTO)
    try:
        with _plain_attention(), PlainDeformation(), _hushed():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    except Exception as error:  # the user's forward may raise anything
        raise InvalidModelError(_explain(error, inputs)) from error


def _is_free(fake: Tensor, axis: int) -> bool:
    size = fake.shape[axis]
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _check_side(fake: Tensor, axis: int, side: str) -> None:
    if not _is_free(fake, axis):
        raise cannot_free(
            f"the model's layers or its forward fix the {side} at {fake.shape[axis]}, as do a "
            "linear layer after a flatten, a table of positions, and a number in a reshape"
        )
    size: Any = fake.shape[axis]
    if (most := size.node.shape_env.bound_sympy(size.node.expr).upper) < _ANY_SIDE:
        raise cannot_free(
            f"the model takes another path, or fails, where the {side} is over {most}"
        )


def _freed(graph: Graph, tensors: dict[str, Tensor], card: Card) -> Graph:
    """`len(x)` and `int(x.size(0))` leave the example's batch size in the graph."""
    if freed := free_batch(graph, tensors, card, 2):
        return freed
    raise InvalidModelError(
        "the model's forward fixes the batch size; in its shapes write x.shape[0] or -1 "
        "for the batch, and neither loop over the batch nor call len() on it"
    )


def _explain(error: Exception, inputs: Inputs) -> str:
    internal = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(internal)]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno} ({own[-1].line})" if own else ""
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return (
            f"the model's path depends on the values in a tensor{place}; "
            "compute both sides and choose with torch.where"
        )
    return (
        f"the model cannot be captured on an input of shape {spell_shapes(inputs)}{place}: "
        f"{str(error).strip().partition(chr(10))[0]:.300}"
    )


def _collect_tensors(
    module: nn.Module, program: ExportedProgram
) -> tuple[dict[str, Tensor], dict[str, Role], dict[str, str]]:
    """Every tensor under the first of its names, its role, and its other names."""
    state = module.state_dict(keep_vars=True)
    named = [*state.items(), *module.named_buffers(), *program.constants.items()]
    tensors: dict[str, Tensor] = {}
    roles: dict[str, Role] = {}
    aliases: dict[str, str] = {}
    first: dict[int, str] = {}
    for name, tensor in named:
        if not isinstance(tensor, Tensor) or name in roles or name in aliases:
            continue
        if first.setdefault(id(tensor), name) != name:
            aliases[name] = first[id(tensor)]
            continue
        tensors[name] = tensor.detach()
        kept: Role = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
        roles[name] = kept if name in state else "constant"
    return tensors, roles, aliases


def _translate(
    module: fx.GraphModule, inputs: Sequence[Any], nodes: list[Node], prefix: str
) -> list[Any]:
    """Append an fx graph's calls to `nodes`, and return its results."""
    known: dict[fx.Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return Device.INPUT
        return known[leaf] if isinstance(leaf, fx.Node) else leaf

    for call in module.graph.nodes:
        args, kwargs = map_leaves(convert, [call.args, dict(call.kwargs)])
        name = prefix + call.name
        scope = next(reversed(call.meta.get("nn_module_stack", {}).values()), ("",))[0]
        if call.op == "get_attr":
            known[call] = getattr(module, call.target)
        elif call.target is operator.getitem:
            source, item = args
            known[call] = source[item] if isinstance(source, list) else Value(source.name, item)
        elif isinstance(call.target, HigherOrderOperator):
            known[call] = _inline(call.target, args, nodes, f"{name}_", scope)
        elif call.op == "call_function":
            nodes.append(Node(name, *_operator(call.target, args, kwargs, scope), scope))
            known[call] = Value(name)
        elif call.op == "output":
            return list(args[0])
    raise AssertionError("an fx graph ends with its output")


def _operator(
    target: Any, args: Sequence[Any], kwargs: dict[str, Any], scope: str
) -> tuple[str, dict[str, Any]]:
    if not isinstance(target, OpOverload):
        return f"size.{target.__name__}", dict(zip("abc", args, strict=False))
    if target.namespace != "aten":
        raise InvalidModelError(
            f"{scope or 'the model'} calls the custom operator {target}; "
            "write that part with torch's own functions"
        )
    return target.__name__, operators.bind(target.__name__, args, kwargs)


def _inline(
    wrapper: HigherOrderOperator, args: Sequence[Any], nodes: list[Node], prefix: str, scope: str
) -> list[Any]:
    """Flatten a `no_grad` or `autocast` block."""
    if wrapper.name() not in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
        raise InvalidModelError(
            f"{scope or 'the model'} uses the control flow operator {wrapper.name()}; "
            "compute both sides and choose with torch.where"
        )
    place = next(index for index, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
    return _translate(args[place], args[place + 1 :], nodes, prefix)


def _unflatten(results: Iterator[Any], spec: pytree.TreeSpec) -> Any:
    """The output's structure in plain containers."""
    if spec.is_leaf():
        result = next(results)
        if not (result is None or isinstance(result, Value)):
            raise InvalidModelError(f"the model returns {result!r:.60}; return computed tensors")
        return result
    branches = [_unflatten(results, child) for child in spec.children()]
    if isinstance(spec.type, type) and issubclass(spec.type, dict):
        return dict(zip(map(str, spec.context), branches, strict=True))
    return branches if spec.type is list else tuple(branches)
