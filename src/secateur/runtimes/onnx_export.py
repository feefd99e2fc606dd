"""A model as an ONNX graph: by our own translator, or by torch's exporter."""

from itertools import chain
from typing import Any

import onnx
import torch
from torch.export import ExportedProgram

from secateur.formats.onnx.metadata import fixed_batch, rewritten
from secateur.model.graph import leaves
from secateur.model.module import Model
from secateur.runtimes.pytorch import quiet
from secateur.runtimes.translation import OPSET, translate
from secateur.spec.models import BATCH, CARD_FILE, Card


def translate_onnx(model: Model) -> onnx.ModelProto:
    """The quick way, which raises NotImplementedError for all but the common operators."""
    return translate(model, _output_names(model))


def export_onnx(program: ExportedProgram, model: Model) -> onnx.ModelProto:
    """The general way, by torch's exporter."""
    with quiet():
        exported: Any = torch.onnx.export(
            program,
            input_names=list(model.graph.inputs),
            output_names=_output_names(model),
            opset_version=OPSET,
            verbose=False,
        )
        names = {
            size.value: name
            for value, spec in zip(exported.model.graph.inputs, model.card.signature, strict=True)
            for size, name in zip(value.shape, spec.shape, strict=True)
            if isinstance(name, str)
        }
        exported.rename_axes(names)
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()
    return exported.model_proto


def serialise(proto: onnx.ModelProto, model: Model) -> bytes:
    """The file's bytes, with the card, and with an ONNX source's own names and metadata."""
    metadata = {CARD_FILE: model.card.model_dump_json()}
    if source := model.card.onnx:
        metadata = rewritten(model.card) | metadata
        _rename_ends(proto.graph, [*source.input_names, *source.output_names])
    onnx.helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


def with_fixed_batch(file: bytes, card: Card) -> bytes:
    """Jobs run a file at any batch size. It leaves with a fixed one where its source needs that."""
    if (batch := fixed_batch(card)) is None:
        return file
    proto = onnx.ModelProto.FromString(file)
    del proto.graph.value_info[:]
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param == BATCH:
                dim.dim_value = batch
    return proto.SerializeToString()


def _rename_ends(graph: onnx.GraphProto, names: list[str]) -> None:
    """Give the inputs and then the outputs these names. A value that had one steps aside."""
    ends = [value.name for value in (*graph.input, *graph.output)]
    if len(ends) == len(set(names)):
        _rename(
            graph, {name: f"{name}/inner" for name in names} | dict(zip(ends, names, strict=True))
        )


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for value in chain(graph.input, graph.output, graph.initializer, graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _output_names(model: Model) -> list[str]:
    """`output` for a single tensor, a flat dict's keys, and otherwise `output_0` and so on."""
    output = model.graph.output
    count = sum(leaf is not None for leaf in leaves(output))
    if (
        isinstance(output, dict)
        and len(output) == count
        and {*output}.isdisjoint(model.graph.inputs)
    ):
        return list(output)
    return [f"output_{index}" for index in range(count)] if count > 1 else ["output"]
