"""`model.safetensors`: a model's tensors, with all the rest as JSON in the file's metadata."""

from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors.torch import save_file
from torch import Tensor

from secateur.formats.archives import StoredTensor
from secateur.formats.encoding import EncodedGraph, Strict, decode_graph, encode_graph
from secateur.model.graph import Graph
from secateur.model.inputs import placeholders
from secateur.model.limits import MAX_DIMENSIONS, MAX_TENSOR_BYTES, check_limit
from secateur.model.module import SHAPE_BATCH, Model
from secateur.model.origin import Origin
from secateur.model.quantization import Quantization, RoundedWeight, checksum
from secateur.model.validation import check_activations, check_graph, check_keys, malformed
from secateur.spec.base import describe
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import Card
from secateur.spec.pretrained import Pretrained
from secateur.spec.runtimes import Precision
from secateur.tracing.canonical import canonicalise

METADATA_KEY = "secateur"
VERSION = 2

Count = Annotated[int, Field(ge=0, lt=2**31)]


class Versioned(BaseModel):
    version: int = Field(ge=1)


class EncodedOrigin(Strict):
    graph: EncodedGraph | None = None
    """Left out while it is the model's own."""
    dropped: dict[str, Annotated[tuple[Count, ...], Field(max_length=MAX_DIMENSIONS)]]
    kept: dict[str, list[Count]]
    """The axes on which each tensor was cut."""


class EncodedQuantization(Strict):
    precision: Precision
    graph: EncodedGraph
    limits: dict[str, Literal[8, 64, 127]]
    """The rounded weights, each with the bound on its codes."""
    tensors: list[str]
    """The other tensors that are not the float model's."""
    saturates: bool
    half_arithmetic: bool


class Header(Versioned, Strict):
    card: Card
    graph: EncodedGraph
    masks: list[str]
    origin: EncodedOrigin | None = None
    tokenizer: str | None = None
    pretrained: Pretrained | None = None
    quantization: EncodedQuantization | None = None


# No key of a `state_dict` starts with a dot.
def _mask_key(name: str) -> str:
    return f".mask.{name}"


def _kept_key(name: str, axis: int) -> str:
    return f".kept.{axis}.{name}"


def write_model(model: Model, path: Path) -> None:
    tensors = model.tensors() | {_mask_key(name): mask for name, mask in model.masks.items()}
    encoded = None
    if origin := model.origin:
        for name, selection in origin.kept.items():
            tensors |= {_kept_key(name, axis): keep for axis, keep in selection.items()}
        encoded = EncodedOrigin(
            graph=None if origin.graph == model.graph else encode_graph(origin.graph),
            dropped=dict(origin.dropped),
            kept={name: list(selection) for name, selection in origin.kept.items()},
        )
    quantization = None
    if form := model.quantization:
        tensors |= {f".quantized.{name}": tensor for name, tensor in form.tensors.items()}
        for name, weight in form.weights.items():
            tensors |= {f".codes.{name}": weight.codes, f".scales.{name}": weight.scales}
        quantization = EncodedQuantization(
            precision=form.precision,
            graph=encode_graph(form.graph),
            limits={name: weight.limit for name, weight in form.weights.items()},
            tensors=sorted(form.tensors),
            saturates=form.saturates,
            half_arithmetic=form.half_arithmetic,
        )
    header = Header(
        quantization=quantization,
        version=VERSION,
        card=model.card,
        graph=encode_graph(model.graph),
        masks=list(model.masks),
        origin=encoded,
        tokenizer=model.card.tokenizer,
        pretrained=model.card.pretrained,
    )
    # Copies, because safetensors refuses tensors that are channels-last or that share memory.
    packed = {k: t.cpu().clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}
    save_file(packed, path, {METADATA_KEY: header.model_dump_json()})


def read_model(stored: Mapping[str, StoredTensor], text: str) -> Model:
    """The model in an open file, given the text under `METADATA_KEY`. Trusts none of it."""
    header = _parse(text)
    check_limit("bytes of tensors", sum(t.nbytes for t in stored.values()), MAX_TENSOR_BYTES)
    unread = dict(stored)

    def take(key: str) -> Tensor:
        if key not in unread:
            raise InvalidModelError(f"it lacks the tensor {key!r:.120}; save the model again")
        return unread.pop(key).read()

    with malformed("graph"):
        graph = _checked(header.graph)
        if graph.inputs != tuple(each.name for each in header.card.signature):
            raise InvalidModelError("its card and its graph name other inputs; save it again")
        tensors = {name: take(name) for name in graph.roles}
        # Secateur writes canonical graphs, but a file may hold dead code or overwrite a weight.
        graph = canonicalise(graph, tensors, placeholders(header.card, SHAPE_BATCH))
        tensors = {name: tensors[name] for name in graph.roles}
        masks = {name: take(_mask_key(name)) for name in header.masks}
        _check_masks(masks, tensors)
        origin = None
        if saved := header.origin:
            kept = {
                name: {axis: take(_kept_key(name, axis)) for axis in axes}
                for name, axes in saved.kept.items()
            }
            origin = Origin(_checked(saved.graph) if saved.graph else graph, saved.dropped, kept)
            _check_origin(origin, tensors)
        beside = {"tokenizer": header.tokenizer, "pretrained": header.pretrained}
        card = header.card.model_copy(update=beside)
        model = Model(graph, tensors, card, masks, origin)
        check_activations(model.graph, model.shapes)
        if header.quantization:
            model.quantization = _read_quantization(header.quantization, take, model)
        if unread:
            raise InvalidModelError(f"its graph has no place for {next(iter(unread))!r:.120}")
    return model


def _read_quantization(
    saved: EncodedQuantization, take: Callable[[str], Tensor], model: Model
) -> Quantization:
    weights = {}
    for name, limit in saved.limits.items():
        codes, scales = take(f".codes.{name}"), take(f".scales.{name}")
        laid_out = codes.dtype == torch.int8 and scales.ndim == 2 and len(scales) == len(codes)
        if not laid_out or codes.int().abs().max() > limit or not (scales > 0).all():
            raise InvalidModelError(f"the rounded weight {name!r:.120} is malformed")
        weights[name] = RoundedWeight(codes, scales, limit)
    form = Quantization(
        saved.precision,
        checksum(model.tensors().values()),
        graph := _checked(saved.graph),
        weights,
        {name: take(f".quantized.{name}") for name in saved.tensors},
        saved.saturates,
        saved.half_arithmetic,
    )
    tensors = form.all_tensors(model.tensors())
    form.graph = canonicalise(graph, tensors, placeholders(model.card, SHAPE_BATCH))
    simulated = Model(form.graph, form.all_tensors(model.tensors()), model.card)
    check_activations(simulated.graph, simulated.shapes)
    return form


def _parse(text: str) -> Header:
    try:
        if (version := Versioned.model_validate_json(text).version) > VERSION:
            raise InvalidModelError(
                f"it is in version {version} of Secateur's format, and this release reads up to "
                f"version {VERSION}; upgrade Secateur"
            )
        return Header.model_validate_json(text)
    except ValidationError as error:
        reason = describe(error.errors(include_input=False)[:3])
        raise InvalidModelError(
            f"its header is malformed ({reason:.300}); save the model again"
        ) from None


def _checked(encoded: EncodedGraph) -> Graph:
    graph = decode_graph(encoded)
    check_graph(graph)
    return graph


def _check_masks(masks: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    for name, mask in masks.items():
        if name not in tensors or mask.dtype != torch.bool or mask.shape != tensors[name].shape:
            raise InvalidModelError(f"the mask of {name!r:.120} fits no tensor of that name")


def _check_origin(origin: Origin, tensors: Mapping[str, Tensor]) -> None:
    """Above all, that laying the tensors out in their original shapes stays within the limit."""
    check_keys(list(origin.dropped))
    total = sum(4 * prod(shape) for shape in origin.dropped.values())
    for name in origin.kept.keys() & tensors.keys():
        shape = list(tensors[name].shape)
        for axis, keep in origin.kept[name].items():
            if axis >= len(shape) or keep.dtype != torch.bool or keep.ndim not in (1, 2):
                raise InvalidModelError(f"the record of how {name!r} was cut is malformed")
            shape[axis] = keep.shape[-1]
        total += prod(shape) * tensors[name].element_size()
    check_limit("bytes of tensors before pruning", total, MAX_TENSOR_BYTES)
