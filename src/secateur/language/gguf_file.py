"""Writing `model.gguf`, one tensor at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
from torch import Tensor

from secateur.language.decoder import Decoder
from secateur.language.families import FULL, SLIDING
from secateur.language.forward import frequencies
from secateur.language.grids import FLOAT, row_bytes
from secateur.language.vocabulary import add_vocabulary

_ROPE_FACTORS = "rope_freqs.weight"
_ROTATED = ("attn_q", "attn_k")


def write_gguf(model: Decoder, path: Path) -> None:
    with closing(_begun(model, path)) as writer:
        for name, kind, _ in _entries(model):
            writer.write_tensor_data(_content(model, name, kind).contiguous().numpy())


def gguf_size(model: Decoder) -> int:
    with TemporaryDirectory() as folder:
        _begun(model, path := Path(folder, "header")).close()
        header = path.stat().st_size
    return padded(header) + sum(padded(_bytes(kind, shape)) for _, kind, shape in _entries(model))


padded = partial(gguf.GGUFWriter.ggml_pad, n=gguf.GGUF_DEFAULT_ALIGNMENT)


def holds_tensors(path: Path, model: Decoder) -> bool:
    """Whether the `gguf` package reads the model's tensors from the file."""
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    return all(np.array_equal(found[n], _content(model, n, kind)) for n, kind, _ in _entries(model))


def _begun(model: Decoder, path: Path) -> gguf.GGUFWriter:
    """With all but the tensors' values written."""
    writer = gguf.GGUFWriter(path, model.architecture.family.architecture)
    _add_settings(writer, model)
    add_vocabulary(writer, model)
    for name, kind, shape in _entries(model):
        stored = gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), _bytes(kind, shape), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def _entries(model: Decoder) -> Iterator[tuple[str, str, torch.Size]]:
    """Each tensor's name, type and shape."""
    architecture, types = model.architecture, model.types
    if architecture.family.ropes and architecture.rope(FULL)["rope_type"] == "llama3":
        yield _ROPE_FACTORS, "F32", torch.Size([architecture.head_size // 2])
    for name, tensor in model.weights.items():
        kind = types.get(name, "F32")
        overflows = kind == FLOAT and max(map(abs, tensor.aminmax())) > torch.finfo(torch.half).max
        yield name, "F32" if overflows else kind, tensor.shape


def _bytes(kind: str, shape: torch.Size) -> int:
    return shape[:-1].numel() * row_bytes(kind, shape[-1])


def _content(model: Decoder, name: str, kind: str) -> Tensor:
    architecture, family = model.architecture, model.architecture.family
    if name == _ROPE_FACTORS:
        return frequencies(architecture, FULL, scaled=False) / frequencies(architecture, FULL)
    if name in model.rounded:
        tensor = model.rounded[name].blocks
    else:
        tensor = model.weights[name].to(torch.half if kind == FLOAT else torch.float)
    if family.gemma and name.endswith("norm.weight"):
        return tensor + 1
    if family.interleaved and name.split(".")[-2] in _ROTATED:
        halves = tensor.unflatten(0, (-1, 2, architecture.head_size // 2))
        return halves.transpose(1, 2).flatten(0, 2)
    return tensor


def _add_settings(writer: gguf.GGUFWriter, model: Decoder) -> None:
    shape = model.architecture
    writer.add_name((model.card.architecture or shape.family.architecture).removeprefix("hf:"))
    writer.add_file_type(_file_type(model))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    if not shape.family.ropes:
        writer.add_layer_norm_eps(shape.epsilon)
        return
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_head_count_kv(shape.groups)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base((rope := shape.rope(FULL))["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if shape.family.windowed:
        writer.add_sliding_window_pattern(shape.period)
        writer.add_sliding_window(shape.window or shape.context)
        writer.add_rope_freq_base_swa(shape.rope(SLIDING)["rope_theta"])
    if shape.attention_cap:
        writer.add_attn_logit_softcapping(shape.attention_cap)
    if shape.logit_cap:
        writer.add_final_logit_softcapping(shape.logit_cap)


def _file_type(model: Decoder) -> gguf.LlamaFileType:
    """A label for programs to show: the type that most weights have."""
    counts = Counter[str]()
    for name, kind in model.types.items():
        counts[kind] += model.weights[name].numel()
    name, labels = f"MOSTLY_{counts.most_common(1)[0][0]}", gguf.LlamaFileType.__members__
    return labels[name if name in labels else f"{name}_M"]
