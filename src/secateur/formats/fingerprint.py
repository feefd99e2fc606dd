"""Hashes that tell models apart."""

import hashlib

from secateur.formats.encoding import encode_graph
from secateur.model.module import Model
from secateur.model.quantization import checksum


def shape_key(model: Model) -> str:
    """The same for any two float models that cost the same to run."""
    shapes = [tuple(tensor.shape) for tensor in model.tensors().values()]
    text = f"{encode_graph(model.graph).model_dump_json()} {shapes} {model.shapes.input_shapes}"
    return hashlib.sha256(text.encode()).hexdigest()


def fingerprint(model: Model) -> str:
    """The same for two models with the same graph, weights and quantised form."""
    tensors = model.tensors()
    parts = [shape_key(model), checksum(tensors[name] for name in sorted(tensors))]
    if form := model.quantization:
        parts += [form.precision, checksum(form.weights[n].codes for n in sorted(form.weights))]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
