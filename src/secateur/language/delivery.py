"""The files that a job on a language model leaves."""

import zipfile
from pathlib import Path

from secateur.language.model import LanguageModel
from secateur.language.pretrained import drafted, save_pretrained
from secateur.runtimes.export import Delivery, atomic
from secateur.spec.errors import Interrupted
from secateur.spec.language import ARCHIVE, GGUF_FILE, LLAMA_CPP, TRANSFORMERS
from secateur.spec.service import MODEL_FILE

_WEIGHTS_IN_RESULT = "transformers.safetensors"
"""A result's own `model.safetensors` is in Secateur's format. Its config names this one."""


def deliver(model: LanguageModel, folder: Path) -> Delivery:
    names = MODEL_FILE, *[GGUF_FILE] * (model.runtime == LLAMA_CPP)
    return Delivery({name: model.save(folder / name) for name in names}, ())


def deliver_layout(model: LanguageModel, folder: Path) -> Delivery:
    """Make a result's folder one that `transformers` loads, if that is its target."""
    wanted = model.runtime == TRANSFORMERS
    return Delivery(save_pretrained(model, folder, _WEIGHTS_IN_RESULT) if wanted else {}, ())


def deliver_archive(model: LanguageModel, folder: Path) -> Delivery:
    """`pretrained.zip`: what `save_pretrained` writes."""
    with (
        drafted(model, folder) as files,
        atomic(folder / ARCHIVE) as draft,
        zipfile.ZipFile(draft, "w") as archive,
    ):
        for file in sorted(files.iterdir()):
            archive.write(file, file.name)
    return Delivery({ARCHIVE: folder / ARCHIVE}, ())


def interrupted(best: LanguageModel) -> Interrupted:
    return Interrupted(best, lambda to: deliver(best, to).files | deliver_layout(best, to).files)
