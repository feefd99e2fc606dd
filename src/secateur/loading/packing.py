"""A model as tensors of bytes, for a job's saved state."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from secateur.formats.storage import write_model
from secateur.loading.models import load_model
from secateur.model.module import Model

Packed = tuple[Tensor, Tensor | None]
"""The model's own file, whose format later releases keep reading, and its int8 file."""


def pack(model: Model) -> Packed:
    with TemporaryDirectory() as folder:
        write_model(model, path := Path(folder, "model.safetensors"))
        return _tensor(path.read_bytes()), _tensor(model.int8) if model.int8 else None


def unpack(packed: Packed) -> Model:
    file, int8 = packed
    with TemporaryDirectory() as folder:
        file.numpy().tofile(path := Path(folder, "model.safetensors"))
        model = load_model(path)
    model.int8 = None if int8 is None else int8.numpy().tobytes()
    return model


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
