"""Secateur: make a PyTorch model smaller and faster, with the evidence."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from secateur.spec.errors import SecateurError

if TYPE_CHECKING:
    from secateur.data.dataset import Dataset
    from secateur.data.loading import load_dataset
    from secateur.language.model import LanguageModel
    from secateur.library import run
    from secateur.loading.models import capture
    from secateur.model.module import Model
    from secateur.pipeline.models import load_model
    from secateur.pipeline.result import Result

__all__ = [
    "Dataset",
    "LanguageModel",
    "Model",
    "Result",
    "SecateurError",
    "capture",
    "load_dataset",
    "load_model",
    "run",
]

# ONNX Runtime reads this when it is imported, and otherwise reports its use to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that the API process and the client never pay for torch.
_HOMES = {
    "Dataset": "secateur.data.dataset",
    "LanguageModel": "secateur.pipeline.models",
    "Model": "secateur.loading.models",
    "Result": "secateur.pipeline.result",
    "capture": "secateur.loading.models",
    "load_dataset": "secateur.data.loading",
    "load_model": "secateur.pipeline.models",
    "run": "secateur.library",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'secateur' has no attribute {name!r}")
    if not _HOMES[name].startswith("secateur.data"):  # every other name leads to a `Model`
        import_module("secateur.native.methods")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
