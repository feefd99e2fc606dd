"""Searching records by name.

Each record keeps a folded copy of its name, because a database's own `lower` may know only ASCII.
"""

import unicodedata
from typing import Any

from sqlalchemy import Select


def folded(name: str | None) -> str | None:
    """One spelling whatever the case, and however accents are composed: macOS splits them."""
    return name and unicodedata.normalize("NFKC", name).casefold()


def containing(query: Select[Any], part: str | None) -> Select[Any]:
    if not part:
        return query
    return query.where(query.selected_columns.folded_name.contains(folded(part), autoescape=True))
