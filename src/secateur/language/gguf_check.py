"""Loading a GGUF file again, and comparing it with the model in memory."""

from pathlib import Path

import torch

from secateur.language.decoder import Decoder
from secateur.language.gguf_file import holds_tensors
from secateur.language.llama_server import is_installed, serving
from secateur.language.probe import PROBE, TOLERANCE, probe_ids, probe_states, relative_error
from secateur.spec.errors import ExportError

_INSTEAD = 'take the target {"runtime": "transformers"}'


def check_gguf(model: Decoder, path: Path) -> None:
    """In llama.cpp, or where that is not installed, by reading its tensors."""
    if not is_installed():
        if not holds_tensors(path, model):
            raise ExportError("the GGUF file does not hold the model's tensors; write it again")
        return
    ids = probe_ids(model).tolist()
    with serving(path, len(ids), torch.get_num_threads(), states=True) as server:
        if server.tokenize(PROBE) != model.tokenizer.encode(PROBE, add_special_tokens=False):
            raise ExportError(
                f"llama.cpp makes other tokens of a text than the model's own tokenizer; {_INSTEAD}"
            )
        error = relative_error(server.final_states(ids), probe_states(model))
    if error > TOLERANCE:
        raise ExportError(f"in llama.cpp the model's outputs are off by {error:.0%}; {_INSTEAD}")
