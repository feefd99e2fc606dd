"""A model as tensors of bytes, for a job's saved state."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from secateur.formats.storage import write_model
from secateur.loading.models import load_model
from secateur.model.module import Model


def pack(model: Model) -> Tensor:
    """The bytes of the model's own file, whose format later releases keep reading."""
    with TemporaryDirectory() as folder:
        write_model(model, path := Path(folder, "model.safetensors"))
        return torch.from_numpy(np.fromfile(path, np.uint8))


def unpack(packed: Tensor) -> Model:
    with TemporaryDirectory() as folder:
        packed.numpy().tofile(path := Path(folder, "model.safetensors"))
        return load_model(path)
