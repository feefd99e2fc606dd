"""Detecting a model file's format from its content, never from its name."""

import re
from enum import Enum, auto
from pathlib import Path

from secateur.formats.archives import DAMAGED, open_archive
from secateur.formats.onnx.files import onnx_members
from secateur.spec.errors import InvalidModelError

_SAVE_WEIGHTS = "save the weights with torch.save(model.state_dict(), path)"
_SAVE_MODEL = "save the original PyTorch module with secateur.capture(module, example).save(path)"
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ONNX_START = rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]"  # the IR version, and the next field

# Files that people send by mistake, by their magic bytes.
_MISTAKES = {
    rb"version https://git-lfs": (
        "a Git LFS pointer, not the weights; run `git lfs pull` and send the real file"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|meta|\?xml|!--)": (
        "an HTML page, not the weights; download them again from the direct (raw) link"
    ),
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": (
        "a compressed archive; unpack it and send the checkpoint inside"
    ),
    rb"(?s).{257}ustar": f"a tar archive; unpack it, or if torch wrote it, {_SAVE_WEIGHTS}",
    rb"\x89HDF": "an HDF5 (Keras) file, which is not read; convert it to ONNX, and send that",
    rb"\x80[\x02-\x05]": f"a pickle that torch.save did not write, or did not end; {_SAVE_WEIGHTS}",
    rb"\s*[{\[]": "JSON, such as a configuration; send the file of weights",
}


class Kind(Enum):
    SAFETENSORS = auto()
    PROGRAM = auto()
    """From `torch.export.save`."""
    ZIP_CHECKPOINT = auto()
    """From `torch.save`."""
    OLD_CHECKPOINT = auto()
    """From `torch.save` before torch 1.6."""
    ONNX = auto()
    """A file, or a folder or zip with one and its external data."""


def sniff(path: Path) -> Kind:
    """The file's kind, or an error that says what the file is and what to do."""
    try:
        if path.is_dir() and onnx_members(child.name for child in path.iterdir()):
            return Kind.ONNX
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise InvalidModelError(f"{error.strerror}; give the path of one model file") from error
    if not head:
        raise InvalidModelError("it is empty; copy or download the file again")
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return Kind.SAFETENSORS
    if head.startswith(b"PK\x03\x04"):
        return _sniff_zip(path)
    if _TORCH_MAGIC in head[:32]:
        return Kind.OLD_CHECKPOINT
    if re.match(_ONNX_START, head):
        return Kind.ONNX
    for start, what in _MISTAKES.items():
        if re.match(start, head):
            raise InvalidModelError(f"it is {what}")
    if len(head) < 16:
        raise InvalidModelError(DAMAGED)
    raise InvalidModelError(
        "it is not a model file; send a torch.save checkpoint, a .safetensors, a .pt2 or an .onnx"
    )


def _sniff_zip(path: Path) -> Kind:
    with open_archive(path) as archive:
        names = archive.names
    if "constants.pkl" in names:
        raise InvalidModelError(
            "it is TorchScript, whose code is never run here; save its weights with "
            "torch.save(torch.jit.load(path).state_dict(), new_path) and give `architecture`, "
            f"or {_SAVE_MODEL}"
        )
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return Kind.PROGRAM
    if "data.pkl" in names:
        return Kind.ZIP_CHECKPOINT
    if onnx_members(names):
        return Kind.ONNX
    listing = ", ".join(name[:60] for name in names[:3])
    raise InvalidModelError(
        f"it is a zip of other files ({listing}); unpack it and send the model file itself"
    )
