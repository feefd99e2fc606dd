"""A model from an ONNX file, accepted only once it gives what ONNX Runtime gives."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from zipfile import is_zipfile

import onnx
import onnxruntime
import torch
from torch import Tensor

from secateur.formats.onnx.conversion import convert, real_inputs
from secateur.formats.onnx.description import declared_batch, describe
from secateur.formats.onnx.files import read_proto
from secateur.formats.onnx.screening import OLDEST_OPSET, opset_of, screen
from secateur.loading.huggingface import export_card
from secateur.model.comparison import difference, outputs
from secateur.model.graph import Graph
from secateur.model.inputs import SIDES, examples, placeholders
from secateur.model.module import SHAPE_BATCH, Model
from secateur.model.validation import check_activations, check_graph, check_values, malformed
from secateur.runtimes.ort import feeds, open_session
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import Card, ModelOptions
from secateur.tracing.free_batch import free_batch
from secateur.tracing.free_size import free_sides, with_size_step
from secateur.tracing.signature import with_vocabularies

_IR_VERSION = 10
"""Later versions add only types that are refused, and every supported ONNX Runtime reads this."""
_PREPROCESSING = ("mean", "std", "resize", "crop", "interpolation", "channel_order", "processor")
_STATED_BESIDE = ("task", "classes", *_PREPROCESSING)


def read_onnx(path: Path, options: ModelOptions) -> Model:
    """From a file, or from a folder or zip that also holds its external data."""
    stated = export_card(path, options) if path.is_dir() or is_zipfile(path) else None
    size = options.input_size or (stated.input_size if stated else None)
    with malformed("ONNX graph"):
        proto, notes = screen(read_proto(path))
        card = describe(proto, size, free_size=options.free_size).with_notes(notes)
        if stated:
            known = {name: value for name, value in stated if name in _STATED_BESIDE and value}
            card = card.model_copy(update=known).with_notes(stated.notes)
        *hopeful, last = _attempts(card, declared_batch(proto), options.free_size)
        for attempt in hopeful:
            with suppress(InvalidModelError):
                return _checked(proto, *attempt)
        return _checked(proto, *last)


def _attempts(card: Card, batch: int | None, free_size: bool) -> list[tuple[Card, int | None]]:
    """A file may declare a size free and yet have it written in. So each is given up in turn."""
    cards = [card]
    if card.dims.keys() >= {*SIDES}:
        cards += [_fixed(card, [side]) for side in SIDES]
    if card.dims and not (free_size and free_sides(card)):
        cards.append(_fixed(card, [*card.dims]))
    batches = [batch] if batch else [None, 1]
    return [(each, size) for size in batches for each in cards]


def _fixed(card: Card, dims: list[str]) -> Card:
    """The card with these free dimensions at their reference sizes."""
    sizes: dict[int | str, int] = {dim: card.dims[dim] for dim in dims}
    inputs = tuple(
        each.model_copy(update={"shape": tuple(sizes.get(size, size) for size in each.shape)})
        for each in card.inputs
    )
    free = {dim: size for dim, size in card.dims.items() if dim not in dims}
    return card.model_copy(update={"inputs": inputs, "dims": free}).with_notes(
        f"Fixed the {dim if dim in SIDES else 'length'} at {size}, since no other could be checked."
        for dim, size in sizes.items()
    )


def _checked(proto: onnx.ModelProto, card: Card, batch: int | None) -> Model:
    """The model, read at a fixed `batch` or with a free one."""
    first = batch or SHAPE_BATCH
    probes = [placeholders(card, first), *[placeholders(card, first + 1)] * (batch is None)]
    probes += [  # a side must change by a multiple of every stride
        placeholders(card, first, **{dim: 2 * size if dim in SIDES else size - 1})
        for dim, size in card.dims.items()
    ]
    graph, tensors = convert(proto, [each.name for each in card.signature], probes)
    check_graph(graph)
    check_values(tensors, graph)
    card = _with_valid_ids(card, graph, tensors)
    if batch is not None:
        graph = _freed(graph, tensors, card, batch)
        card = card.with_notes([f"Freed the fixed batch size of {batch}."])
    model = Model(graph, tensors, card)
    check_activations(model.graph, model.shapes)

    reference = _reference(proto)
    # No probe had these lengths.
    shorter = {dim: max(size - 3, 2) for dim, size in card.dims.items() if dim not in SIDES}
    checks = [examples(card, batch or 1), examples(card, batch or 4, **shorter)]
    for inputs in checks[: 1 if batch and not shorter else 2]:
        if problem := difference(reference(*inputs), outputs(model, inputs)):
            raise InvalidModelError(
                f"as read, it differs from ONNX Runtime: {problem}; give its PyTorch module to "
                "secateur.capture instead"
            )
    if free_sides(card):
        model.card = with_size_step(model, reference, batch=batch or 1, fitted=True)
    return model


def _with_valid_ids(card: Card, graph: Graph, tensors: dict[str, Tensor]) -> Card:
    """A file has no example, so token ids are drawn from the whole table that they index."""
    inputs = tuple(
        each.model_copy(update={"values": (0, each.vocabulary - 1)})
        if each.vocabulary and each.values == (0, 0)
        else each
        for each in with_vocabularies(card.inputs, graph, tensors)
    )
    return card.model_copy(update={"inputs": inputs})


def _freed(graph: Graph, tensors: dict[str, Tensor], card: Card, batch: int) -> Graph:
    if freed := free_batch(graph, tensors, card, batch):
        return freed
    raise InvalidModelError(
        f"its batch size is fixed at {batch}, and cannot be freed safely; export it from an "
        "example batch of two with dynamic_shapes=({0: 'batch'},), or for YOLO with dynamic=True"
    )


def _reference(proto: onnx.ModelProto) -> Callable[..., list[Tensor]]:
    """The file in ONNX Runtime, which only sees a graph that has passed our own limits."""
    opset = min(opset_of(proto), _newest_opset())
    plain = onnx.helper.make_model(
        proto.graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=_IR_VERSION
    )
    inputs = real_inputs(proto.graph)
    del plain.graph.input[:]
    plain.graph.input.extend(inputs)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = open_session(plain.SerializeToString(), options=options)
    return lambda *inputs: [*map(torch.from_numpy, session.run(None, feeds(session, inputs)))]


@cache
def _newest_opset() -> int:
    """ONNX Runtime lags behind the standard, whose late opsets add only types and operators."""
    for opset in range(onnx.defs.onnx_opset_version(), OLDEST_OPSET, -1):
        header = f'<ir_version: {_IR_VERSION}, opset_import: ["" : {opset}]>'
        probe = onnx.parser.parse_model(header + "g (float x) => (float y) { y = Identity(x) }")
        with suppress(Exception):  # its errors have no common base
            open_session(probe.SerializeToString())
            return opset
    return OLDEST_OPSET
