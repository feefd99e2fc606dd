"""The card of an ONNX model: its inputs, and what its metadata says."""

import re
from keyword import iskeyword
from math import prod
from typing import Any

import onnx
import torch
from onnx import TensorProto
from torch import Tensor

from secateur.formats.onnx.builder import DTYPES
from secateur.formats.onnx.conversion import real_inputs
from secateur.formats.onnx.metadata import class_names, image_size
from secateur.model.limits import check_limit
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import CARD_FILE, INPUT, MAX_INPUT_VALUES, MAX_INPUTS, Card
from secateur.spec.onnx_source import OnnxSource
from secateur.tracing.free_size import cannot_free, image_axes
from secateur.tracing.signature import describe_inputs, sequence_axes

_SEQUENCE_LENGTH = 64
"""The reference size of a free length, unless `input_size` gives another."""
_INPUT_TYPES = (TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_MAX_METADATA_BYTES = 2**22


def describe(
    model: onnx.ModelProto, input_size: tuple[int, ...] | None, *, free_size: bool
) -> Card:
    """`input_size` chooses a size for the axes that the file leaves free."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    length = sum(len(key) + len(value) for key, value in metadata.items())
    check_limit("bytes of metadata", length, _MAX_METADATA_BYTES)
    given = real_inputs(model.graph)
    _check_inputs(given)
    if CARD_FILE in metadata:  # one of ours
        fields = dict(Card.model_validate_json(metadata.pop(CARD_FILE)))
        input_size = input_size or fields["input_size"]
    else:
        fields = {"classes": class_names(metadata)}
    if not fields.get("inputs"):
        fields |= _inputs(given, input_size or image_size(metadata), free_size)
    fields["onnx"] = OnnxSource(
        input_names=tuple(value.name for value in given),
        output_names=tuple(value.name for value in model.graph.output),
        metadata=metadata,
    )
    return Card(**fields)


def declared_batch(model: onnx.ModelProto) -> int | None:
    """None where the file leaves it free."""
    batch = _shape(real_inputs(model.graph)[0])[0]
    check_limit("samples in its fixed batch", batch or 0, 1024)
    return batch


def _check_inputs(given: list[onnx.ValueInfoProto]) -> None:
    check_limit("inputs", len(given), MAX_INPUTS)
    shapes = [_shape(value) for value in given]
    if not all(shapes) or not any(shape[1:] for shape in shapes):
        raise InvalidModelError(
            "its inputs must be tensors of a stated shape, whose first axis is the batch; export "
            "a model that takes such"
        )
    for value in given:
        if (kind := value.type.tensor_type.elem_type) not in _INPUT_TYPES:
            raise InvalidModelError(
                f"its input {value.name!r:.80} is of type {TensorProto.DataType.Name(kind)}; "
                "export it with images as floats, and other inputs as int64, int32 or bool"
            )


def _shape(value: onnx.ValueInfoProto) -> list[int | None]:
    return [
        dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim
    ]


def _inputs(
    given: list[onnx.ValueInfoProto], wanted: tuple[int, ...] | None, free_size: bool
) -> dict[str, Any]:
    names = [_identifier(value.name) for value in given] if given[1:] else [INPUT]
    declared = dict(zip(names, given, strict=True))
    if len(declared) < len(given):
        raise InvalidModelError("its inputs' names differ only in punctuation; rename them")
    examples = {name: _example(value, wanted) for name, value in declared.items()}
    tried = sequence_axes(examples) | (image_axes(examples) if free_size else {})
    free = {
        name: {axis: dim for axis, dim in axes.items() if _shape(declared[name])[axis] is None}
        for name, axes in tried.items()
    }
    fields = describe_inputs(examples, free, keywords=False)
    images = [_shape(value) for value in given if len(_shape(value)) == 4]
    if free_size and images[0][1] is None and images[0][3] is not None:
        raise cannot_free("its images have their channels last; export it with them first")
    if not free_size and any(None in shape[1:] for shape in images):
        size = list(fields["input_size"])
        fields["notes"] = [f"Fixed the input's size at {size}; `free_size` keeps it free."]
    return fields


def _example(value: onnx.ValueInfoProto, wanted: tuple[int, ...] | None) -> Tensor:
    """One sample, which takes no memory."""
    sizes, dtype = _shape(value)[1:], DTYPES[value.type.tensor_type.elem_type]
    if wanted and len(wanted) == len(sizes):
        sizes = [size or side for size, side in zip(sizes, wanted, strict=True)]
    if sizes == [None] and (dtype != torch.float32 or "mask" in value.name.lower()):
        sizes = [_SEQUENCE_LENGTH]
    known = [size for size in sizes if size]
    if known != sizes:
        example = [
            size or (3 if axis == 0 and sizes[2:] else 224) for axis, size in enumerate(sizes)
        ]
        raise InvalidRequestError(
            f"input_size: the file leaves sizes of its input {value.name!r:.80} free; give the "
            f"size that you run it at, such as {example}"
        )
    check_limit("values in one input", prod(known), MAX_INPUT_VALUES)
    return torch.full((), "mask" in value.name.lower(), dtype=dtype).expand(1, *known)


def _identifier(name: str) -> str:
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)[:100]
    usable = plain[:1].isalpha() and not iskeyword(plain) and plain != "self"
    return plain if usable else f"input_{plain}"
