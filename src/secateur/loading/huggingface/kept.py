"""The source's settings that `Model.save_pretrained` writes again."""

import json
from typing import Any

from torch import nn

from secateur.loading.huggingface.repository import CONFIG, Repository
from secateur.spec.pretrained import ENCODER_FILES, SETTINGS_FILES, Pretrained


def kept_from_files(repository: Repository, network: nn.Module) -> Pretrained:
    folders = [entry.get("path") for entry in repository.json("modules.json") or ()]
    # Each name is a request to the Hub, and only the first file of these is ever read.
    unread = ENCODER_FILES[1:] if len(folders) < 2 or repository.find(ENCODER_FILES[0]) else ()
    names = [name for name in SETTINGS_FILES if name not in unread]
    names += [f"{folder}/{CONFIG}" for folder in folders if folder]
    found = {name: repository.json(name) for name in names} | {CONFIG: _config(network)}
    return Pretrained(settings={n: json.dumps(each) for n, each in found.items() if each})


def kept_from_module(module: nn.Module) -> Pretrained | None:
    """None unless it is of one of the classes of `transformers` itself."""
    is_theirs = type(module).__module__.startswith("transformers.")
    if not (is_theirs and hasattr(module, "save_pretrained")):
        return None
    return Pretrained(settings={CONFIG: json.dumps(_config(module))})


def _config(network: Any) -> dict[str, Any]:
    return json.loads(network.config.to_json_string()) | {"architectures": [type(network).__name__]}
