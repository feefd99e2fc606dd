"""Reading a Hugging Face model's weights: safetensors or pickles, whole or in shards."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from secateur.formats.archives import StoredTensor
from secateur.formats.checkpoints import (
    Checkpoint,
    open_old_checkpoint,
    open_safetensors,
    open_zip_checkpoint,
)
from secateur.formats.sniffing import Kind, sniff
from secateur.formats.weights import listing
from secateur.loading.huggingface.repository import Repository
from secateur.model.limits import MAX_TENSOR_BYTES, check_limit
from secateur.spec.errors import InvalidModelError

State = dict[str, Tensor]

_FILES = ("model.safetensors", "pytorch_model.bin")


def has_weights(repository: Repository) -> bool:
    return any(repository.find(name + end) for name in _FILES for end in ("", ".index.json"))


def read_weights(
    repository: Repository, folder: str = "", files: tuple[str, ...] = _FILES
) -> State:
    """The weights of the model, or of the module whose folder, with its slash, is given."""
    for name in (folder + file for file in files):
        if repository.find(name):
            return _read_file(repository, name)
        if index := repository.json(f"{name}.index.json"):
            state: State = {}
            for shard in sorted(set(index["weight_map"].values())):
                state |= _read_file(repository, folder + shard)
                total = sum(tensor.nbytes for tensor in state.values())
                check_limit("bytes of tensors", total, MAX_TENSOR_BYTES)
            return state
    raise InvalidModelError(
        f"it has no {folder}{' or '.join(files)}; save the PyTorch model with save_pretrained"
    )


def read_checkpoint(checkpoint: Checkpoint, key: str | None = None) -> State:
    """The set of weights under `key`, or else the largest."""
    most = max(map(len, checkpoint.values()), default=0)
    largest = [place for place, tensors in checkpoint.items() if len(tensors) == most]
    if not largest:
        raise InvalidModelError("it holds no weights; save the model again")
    if key not in checkpoint and (key is not None or len(largest) > 1):
        places = listing(map(repr, largest))
        raise InvalidModelError(f"it holds weights under {places}; choose with `weights_key`")
    return _read(checkpoint[largest[0] if key is None else key])


def _read_file(repository: Repository, name: str) -> State:
    if (path := repository.find(name)) is None:
        raise InvalidModelError(f"it lacks its file {name}; copy the whole folder again")
    try:
        return _read_path(path)
    except InvalidModelError as error:
        raise InvalidModelError(f"{name}: {error}") from error.__cause__


def _read_path(path: Path) -> State:
    kind = sniff(path)
    if kind is Kind.SAFETENSORS:
        with open_safetensors(path) as (tensors, _):
            return _read(tensors)
    opener = open_old_checkpoint if kind is Kind.OLD_CHECKPOINT else open_zip_checkpoint
    with opener(path) as checkpoint:
        return read_checkpoint(checkpoint)


def _read(tensors: Mapping[str, StoredTensor]) -> State:
    check_limit("bytes of tensors", sum(t.nbytes for t in tensors.values()), MAX_TENSOR_BYTES)
    return {key: tensor.read() for key, tensor in tensors.items()}
