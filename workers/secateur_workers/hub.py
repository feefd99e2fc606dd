"""What a job may use of its worker's Hugging Face account: the token, and the cache.

Any API key can name any model, and both of those reach the operator's private ones.
"""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

HubAccess = Literal["anonymous", "cache", "token"]
"""Each allows what those before it do."""


def access(architecture: str | None, project: str, patterns: Iterable[str]) -> HubAccess:
    """`patterns` are the operator's: `ORG/NAME` or `PROJECT:ORG/NAME`, where `*` is any text."""
    hub, _, name = (architecture or "").partition(":")
    if hub not in ("hf", "timm"):
        return "anonymous"
    repository = f"timm/{name}" if hub == "timm" else name.partition("@")[0]
    for pattern in patterns:
        projects, _, names = pattern.rpartition(":")
        if fnmatchcase(project, projects or "*") and fnmatchcase(repository.lower(), names.lower()):
            return "token"
    return "cache" if hub == "timm" else "anonymous"  # timm's own list names no private model


def confine(allowed: HubAccess, folder: Path) -> None:
    """In a job process: withhold the token unless it is allowed, and download into `folder`.

    A checked model is stored whole, so nothing needs its download again. The operator's cache is
    only read, and only offline.
    """
    # The variables that these come from are read at import, which may lie before the fork.
    from huggingface_hub import constants

    if allowed != "token":
        constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    if allowed == "anonymous" or not constants.HF_HUB_OFFLINE:
        constants.HF_HUB_CACHE = str(folder)
    os.environ["HF_XET_CACHE"] = str(folder / "xet")
