"""`LanguageModel`: a decoder, as users hold one."""

from pathlib import Path

import torch
from torch import Tensor

from secateur.language.decoder import Decoder
from secateur.language.forward import OutputLayer, final_states
from secateur.language.gguf_check import check_gguf
from secateur.language.gguf_file import write_gguf
from secateur.language.pretrained import save_pretrained
from secateur.language.storage import write_decoder
from secateur.model.module import Outputs
from secateur.runtimes.export import atomic
from secateur.spec.errors import InvalidRequestError


class LanguageModel(Decoder):
    """A model that writes text. Get one from `load_model` or `run`.

    It generates in its own runtime: `save` it for llama.cpp, or `save_pretrained` for transformers.
    """

    def __call__(self, input_ids: Tensor) -> Outputs:
        """The `logits` for (batch, tokens) with no padding, by the deployed weights."""
        states = final_states(self, list(input_ids), input_ids.device)
        return Outputs(logits=OutputLayer(self, input_ids.device)(torch.stack(states)))

    def save(self, path: str | Path) -> Path:
        """Write `.gguf`, or Secateur's own `.safetensors`, checked."""
        path = Path(path)
        if path.suffix.lower() not in (".gguf", ".safetensors"):
            raise InvalidRequestError(
                f"path: {path.name!r} names no format of a language model; end it in .gguf or "
                ".safetensors (Secateur's own), or use save_pretrained(folder)"
            )
        with atomic(path) as draft:
            if draft.suffix == ".gguf":
                write_gguf(self, draft)
                check_gguf(self, draft)
            else:
                write_decoder(self, draft)
        return path

    def save_pretrained(self, folder: str | Path) -> Path:
        """Write a folder that `transformers` loads, checked."""
        save_pretrained(self, Path(folder))
        return Path(folder)

    def __repr__(self) -> str:
        shape = self.architecture
        return f"LanguageModel({shape.config.model_type}, {shape.layers} layers)"
