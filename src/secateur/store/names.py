"""The names of records and files, and searching by them.

Each record keeps a folded copy of its name, because a database's own `lower` may know only ASCII.
"""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from sqlalchemy import Select


def label(asset: Mapping[Any, Any]) -> str:
    """What a model or a dataset is shown as, given its columns.

    An unnamed one goes by where it came from, and a job's other models by their place in it.
    """
    name, kind, lineage = asset.get("name"), asset["id"].partition("_")[0], asset.get("lineage")
    if not lineage:
        origins = map(asset["options"].get, ("architecture", "source", "path"))
        return name or next(filter(None, origins), kind)
    made = "condensed images" if kind == "dataset" else kind
    architecture = asset["details"].get("card", {}).get("architecture")
    name = name or f"{architecture or made} ({lineage['job'][-4:]})"
    if (step := lineage["step"]) is None:
        return name
    # A checkpoint has one file, and a finished model has more.
    at = lineage["iteration"]
    place = f"candidate {at + 1}" if len(asset["files"]) > 1 else f"iteration {at}"
    return f"{name}, step {step + 1}, {place}"


def of_asset(asset: Mapping[Any, Any]) -> str:
    return _folded(label(asset))


def of_job(request: Mapping[str, Any]) -> str:
    """An unnamed job goes by its steps."""
    return _folded(request["name"] or ", ".join(step["type"] for step in request["steps"]))


def of_file(given: str) -> str:
    """The last part of a client's file name, made safe as a path and as a segment of a URL."""
    name = re.split(r"[/\\]", given)[-1]
    name = "".join(filter(str.isprintable, name)).encode()[-200:].decode(errors="ignore").strip()
    return name if name.strip(".") else "upload"


def of_url(url: str | None) -> str | None:
    return url and of_file(unquote(url.partition("?")[0].partition("#")[0]))


def containing(query: Select[Any], part: str | None) -> Select[Any]:
    """Keep the records whose name holds `part`, and the one whose id it is."""
    if not part:
        return query
    columns = query.selected_columns
    named = columns.folded_name.contains(_folded(part), autoescape=True)
    return query.where(named | (columns.id == part))


def _folded(name: str) -> str:
    """One spelling whatever the case, and however accents are composed: macOS splits them."""
    return unicodedata.normalize("NFKC", name).casefold()
