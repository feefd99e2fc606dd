"""Reads a `.pt2` from its JSON and raw tensors.

`torch.export.load` is not for uploads: it unpickles freely, and evaluates strings from the file.
"""

from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from pydantic_core import from_json
from torch import Tensor

from secateur.formats.archives import DAMAGED, StoredTensor, TorchZip, open_archive
from secateur.formats.serialised import DTYPES, read_nodes, read_output
from secateur.model.graph import Graph, Node, Role, Stored, Value
from secateur.model.inputs import placeholders
from secateur.model.limits import MAX_TENSOR_BYTES, MAX_TENSORS, check_limit
from secateur.model.module import Model
from secateur.model.origin import Origin
from secateur.model.validation import (
    check_activations,
    check_graph,
    check_keys,
    malformed,
    with_safe_scopes,
)
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import CARD_FILE, INPUT, MAX_INPUT_VALUES, MAX_INPUTS, Card
from secateur.tracing.canonical import canonicalise
from secateur.tracing.free_batch import free_batch
from secateur.tracing.free_size import free_sides, image_axes, with_size_step
from secateur.tracing.recomposition import recompose
from secateur.tracing.signature import describe_inputs, sequence_axes, with_vocabularies

SCHEMA = 8
"""The major version of torch's export schema that is understood."""

_OTHER_FORMAT = (
    "it is in the export format of another torch; export it again with torch 2.11 or later, or "
    "save the module with secateur.capture(module, example).save('model.safetensors')"
)


def read_program(
    path: Path, input_size: tuple[int, ...] | None, *, free_size: bool = False
) -> Model:
    """`input_size` chooses a size for the axes that the program leaves free."""
    with open_archive(path) as archive, malformed("program"):
        name = _program_name(archive)
        program = _json(archive, f"models/{name}.json")
        if program["schema_version"]["major"] != SCHEMA:
            raise InvalidModelError(_OTHER_FORMAT)
        module = program["graph_module"]
        fixed_batch, card = _card(archive, module, input_size, free_size)
        stored = _payloads(archive, "weights", name) | _payloads(archive, "constants", name)
        raw = with_safe_scopes(_graph(module, stored, card))
        check_graph(raw)
        check_limit("bytes of tensors", sum(stored[k].nbytes for k in raw.roles), MAX_TENSOR_BYTES)
        tensors = {key: _as_float32(stored[key].read()) for key in raw.roles}

        inputs = placeholders(card, fixed_batch or 2)
        graph = canonicalise(
            recompose(raw, tensors), tensors, inputs, fixed_batch=bool(fixed_batch)
        )
        if fixed_batch:
            graph = _freed(graph, tensors, card, fixed_batch)
            card = card.with_notes([f"Freed the fixed batch size of {fixed_batch}."])
        dropped = {
            key: stored[key].shape
            for key, role in raw.roles.items()
            if key not in graph.roles and role != "constant"
        }
        tensors = {key: tensors[key] for key in graph.roles}
        card = card.model_copy(update={"inputs": with_vocabularies(card.inputs, graph, tensors)})
        model = Model(graph, tensors, card, origin=Origin(graph, dropped))
        check_activations(model.graph, model.shapes)
        if free_size and free_sides(card):
            model.card = with_size_step(model, None)
    return model


def _freed(graph: Graph, tensors: dict[str, Tensor], card: Card, batch: int) -> Graph:
    if freed := free_batch(graph, tensors, card, batch):
        return freed
    raise InvalidModelError(
        f"its batch size is fixed at {batch}, and cannot be freed safely; export it from an "
        "example batch of two or more with torch.export.export(model.eval(), (example,), "
        "dynamic_shapes=({0: torch.export.Dim.AUTO},))"
    )


def _card(
    archive: TorchZip, module: Any, wanted: tuple[int, ...] | None, free_size: bool
) -> tuple[int | None, Card]:
    """The batch size if it is fixed, and the card. A program that Secateur exported carries one."""
    member = f"extra/{CARD_FILE}"
    fields = _json(archive, member) if member in archive.names else {}
    metas = _inputs(module)
    batch = next(iter(metas.values()))["sizes"][0].get("as_int")
    if fields.get("inputs"):
        return batch, Card(**fields)
    examples = {
        name: _example(meta, wanted if len(metas) == 1 else None) for name, meta in metas.items()
    }
    tried = sequence_axes(examples) | (image_axes(examples) if free_size else {})
    free = {
        name: {axis: dim for axis, dim in axes.items() if "as_expr" in metas[name]["sizes"][axis]}
        for name, axes in tried.items()
    }
    return batch, Card(**fields | describe_inputs(examples, free, keywords=False))


def _json(archive: TorchZip, member: str) -> Any:
    try:
        return from_json(archive.description(member))  # unlike `json`, it limits nesting
    except ValueError as error:
        raise InvalidModelError(DAMAGED) from error


def _program_name(archive: TorchZip) -> str:
    members = (Path(member) for member in archive.names)
    names = [m.stem for m in members if m.parent.name == "models" and m.suffix == ".json"]
    if "archive_format" not in archive.names:
        raise InvalidModelError(_OTHER_FORMAT)
    if len(names) != 1:
        raise InvalidModelError(
            f"it holds {len(names)} exported programs; save just one with torch.export.save "
            "(a package compiled by AOTInductor holds none)"
        )
    if f"data/weights/{names[0]}_weights_config.json" not in archive.names:
        raise InvalidModelError(_OTHER_FORMAT)
    return names[0]


def _inputs(module: Any) -> dict[str, Any]:
    """The type and the sizes of each tensor that the program takes."""
    specs = module["signature"]["input_specs"]
    arguments = (spec["user_input"]["arg"] for spec in specs if "user_input" in spec)
    names = [argument["as_tensor"]["name"] for argument in arguments if "as_tensor" in argument]
    metas = [module["graph"]["tensor_values"][name] for name in names]
    check_limit("inputs", len(metas), MAX_INPUTS)
    if not any(meta["sizes"][1:] for meta in metas) or not all(meta["sizes"] for meta in metas):
        raise InvalidModelError(
            "its program must take tensors whose first axis is the batch; wrap the model in a "
            "module that does, and export that"
        )
    return dict(zip(names if names[1:] else [INPUT], metas, strict=True))


def _example(meta: Any, wanted: tuple[int, ...] | None) -> Tensor:
    """Zeros in the shape of one sample, which take no memory."""
    sizes = meta["sizes"][1:]
    # A free size is an expression, which is never parsed, with the example's size as its hint.
    own = [size.get("as_int") or size["as_expr"]["hint"]["as_int"] for size in sizes]
    if wanted and len(wanted) == len(own):
        own = [size.get("as_int") or side for size, side in zip(sizes, wanted, strict=True)]
    check_limit("values in one input", prod(own), MAX_INPUT_VALUES)
    return _as_float32(torch.zeros((), dtype=DTYPES[meta["dtype"]])).expand(1, *own)


def _payloads(archive: TorchZip, folder: str, name: str) -> dict[str, StoredTensor]:
    config = _json(archive, f"data/{folder}/{name}_{folder}_config.json")["config"]
    check_limit("tensors", len(config), MAX_TENSORS)
    stored = {}
    for key, entry in config.items():
        if entry["use_pickle"]:
            raise InvalidModelError(
                f"its {key!r:.120} is a pickled object, which is never loaded; export the model "
                "with plain tensors, before any quantisation"
            )
        meta, member = entry["tensor_meta"], f"data/{folder}/{entry['path_name']}"
        stored[key] = StoredTensor(
            storage=member,
            dtype=DTYPES[meta["dtype"]],
            shape=tuple(size["as_int"] for size in meta["sizes"]),
            fetch=partial(archive.storage, member),
            stride=tuple(size["as_int"] for size in meta["strides"]),
            offset=meta["storage_offset"]["as_int"],
        )
    return stored


def _graph(module: Any, stored: dict[str, StoredTensor], card: Card) -> Graph:
    roles: dict[str, Role] = {}
    aliases: dict[str, str] = {}
    first: dict[StoredTensor, str] = {}
    inputs: list[Any] = []
    names = tuple(each.name for each in card.signature)
    given = map(Value, names)
    for spec in module["signature"]["input_specs"]:
        if "user_input" in spec or "constant_input" in spec:
            is_tensor = "as_tensor" in spec.get("user_input", {}).get("arg", ())
            inputs.append(next(given) if is_tensor else None)  # the others are never read
            continue
        key, role = _tensor_input(spec)
        if first.setdefault(stored[key], key) == key:
            roles[key] = role
        else:
            aliases[key] = first[stored[key]]
        inputs.append(Stored(first[stored[key]]))
    check_keys([*roles, *aliases])

    nodes, results = read_nodes(module["graph"], inputs)
    specs = module["signature"]["output_specs"]
    if not all("user_output" in spec for spec in specs) or any(map(_trains, nodes)):
        raise InvalidModelError(
            "it was exported in training mode, or changes its own tensors as it runs; call "
            "model.eval() before torch.export.export"
        )
    structure = from_json(module["module_call_graph"][0]["signature"]["out_spec"])[1]
    return Graph(tuple(nodes), read_output(structure, results), roles, aliases, names)


def _tensor_input(spec: Any) -> tuple[str, Role]:
    match spec:
        case {"parameter": {"parameter_name": str(key)}}:
            return key, "parameter"
        case {"buffer": {"buffer_name": str(key), "persistent": persistent}}:
            return key, "buffer" if persistent else "constant"
        case {"tensor_constant": {"tensor_constant_name": str(key)}}:
            return key, "constant"
    raise InvalidModelError(
        "its program takes a script object, or has side effects; export a model of plain tensors"
    )


def _trains(node: Node) -> bool:
    if "batch_norm" in node.kind:
        return bool(node.args.get("training") and node.args.get("running_mean"))
    return "dropout" in node.kind and bool(node.args.get("train") and node.args.get("p"))


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
