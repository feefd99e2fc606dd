"""What a graph must satisfy before it is run, whoever wrote it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from keyword import iskeyword

import torch
from torch import Tensor, nn

from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Stored, Value, leaves
from secateur.model.limits import (
    MAX_ACTIVATION_BYTES,
    MAX_NAME_LENGTH,
    MAX_NESTING,
    MAX_NODES,
    MAX_TENSORS,
    check_limit,
)
from secateur.spec.errors import InvalidModelError, SecateurError

# Exporting a .pt2 writes names into source text, so none may hold a quote, a backslash or a
# line break, or be one of Python's special attributes.
_PART = re.compile(r"(?!__)[\w /:+-]+")
_RESERVED = frozenset(dir(nn.Module()))


@contextmanager
def malformed(what: str) -> Iterator[None]:
    """Turn whatever goes wrong while a file's graph is interpreted into a refusal."""
    try:
        yield
    except SecateurError:
        raise
    except Exception as error:  # torch's layers and kernels raise every kind of error
        reason = " ".join(str(error).split())
        raise InvalidModelError(
            f"its {what} is malformed ({type(error).__name__}: {reason:.200}); save the model again"
        ) from error


def check_graph(graph: Graph) -> None:
    """Refuse unsafe names, and references to what does not exist or comes later."""
    check_limit("nodes in its graph", len(graph.nodes), MAX_NODES)
    check_keys([*graph.roles, *graph.aliases])
    for alias, name in graph.aliases.items():
        if name not in graph.roles or alias in graph.roles:
            raise InvalidModelError(f"{alias!r} is not a second name of one of its tensors")
    defined = set(graph.inputs)
    if len(defined) < len(graph.inputs) or not all(map(_is_parameter, defined)):
        raise InvalidModelError("its inputs need distinct names that Python allows for arguments")

    def check_references(references: Iterable[Value | Stored], user: str) -> None:
        for ref in references:
            if ref.name not in (defined if isinstance(ref, Value) else graph.roles):
                raise InvalidModelError(f"{user} reads {ref.name!r:.80}, which is not defined")

    for node in graph.nodes:
        if node.name in defined or not re.fullmatch(r"\w{1,256}", node.name):
            raise InvalidModelError(f"{node.name!r:.80} cannot name a node; save the model again")
        if node.scope:
            _check_name(node.scope)
        check_references(node.operands, f"node {node.name!r}")
        defined.add(node.name)
    check_references(graph.outputs, "the output")
    _check_output(graph.output)
    if not graph.outputs:
        raise InvalidModelError("the model returns no tensor; return its scores")


def check_keys(keys: list[str]) -> None:
    """Refuse keys that could not all be in one `state_dict`."""
    check_limit("tensors", len(keys), MAX_TENSORS)
    known = set(keys)
    for key in keys:
        _check_name(key)
        parts = key.split(".")
        if any(".".join(parts[:end]) in known for end in range(1, len(parts))):
            raise InvalidModelError(f"the tensor {key!r} lies inside another; save the model again")


def check_values(tensors: Mapping[str, Tensor], graph: Graph) -> None:
    for name, tensor in tensors.items():
        # Attention masks are buffers that hold -inf on purpose.
        learnt = graph.roles[name] == "parameter" or name.endswith(("running_mean", "running_var"))
        if tensor.is_floating_point() and (~tensor.isfinite() if learnt else tensor.isnan()).any():
            raise InvalidModelError(
                f"{name!r} holds NaN or infinite values, so the training that made it diverged "
                "or overflowed; use an earlier checkpoint"
            )


def check_activations(graph: Graph, shapes: Interpreter) -> None:
    """Refuse a graph that would exhaust memory, going by its shapes alone."""

    def size(name: str) -> int:
        return sum(t.nbytes for t in leaves(shapes.values[name]) if torch.is_tensor(t))

    alive = sum(map(size, graph.inputs))
    for node in graph.nodes:
        alive += size(node.name)
        what = f"bytes of activations, at {node.name!r}; use a smaller `input_size`"
        check_limit(what, alive, MAX_ACTIVATION_BYTES)
        alive -= sum(map(size, graph.expiring[node.name]))
    if not all(torch.is_tensor(shapes[value]) for value in graph.outputs):
        raise InvalidModelError("an output of its graph is not a tensor; save the model again")


def with_safe_scopes(graph: Graph) -> Graph:
    """Cut each scope back to what is a name: torch writes `blocks.slice(0, 2, None).0` too."""

    def safe(scope: str) -> str:
        return ".".join(takewhile(_is_name, scope[:MAX_NAME_LENGTH].split(".")[:MAX_NESTING]))

    return replace(graph, nodes=tuple(replace(n, scope=safe(n.scope)) for n in graph.nodes))


def _is_parameter(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not iskeyword(name) and name != "self"


def _is_name(name: str) -> bool:
    """Whether this is safe as the dotted path of a module or a tensor."""
    parts = name.split(".")
    return (
        len(name) <= MAX_NAME_LENGTH
        and len(parts) <= MAX_NESTING
        and all(_PART.fullmatch(part) and part not in _RESERVED for part in parts)
    )


def _check_name(name: str) -> None:
    if not _is_name(name):
        raise InvalidModelError(
            f"the name {name!r:.80} is not allowed; name layers with letters, digits and "
            f"underscores, at most {MAX_NESTING} levels deep"
        )


def _check_output(output: object) -> None:
    if isinstance(output, dict):
        for key in output:
            if not re.fullmatch(r"[\w ./:+-]{1,128}", key):
                raise InvalidModelError(
                    f"the output key {key!r:.80} is not allowed; use letters and digits"
                )
        output = list(output.values())
    if isinstance(output, list | tuple):
        for branch in output:
            _check_output(branch)
    elif not (output is None or isinstance(output, Value)):
        raise InvalidModelError(f"the model returns {output!r:.60}; return computed tensors")
