"""Chats: tables with a column of `messages`, each a list of turns with a role and content."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from secateur.data.dataset import Contents
from secateur.data.partition import ORDER
from secateur.data.tables.columns import row_splits
from secateur.data.tables.table import Table, heading
from secateur.data.texts import Texts
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError
from secateur.spec.language import LANGUAGE_MODELING

MESSAGES = "messages"
"""The key, in a split's `named`, of each chat's turns. Its `inputs` show them as text."""

HEADINGS = MESSAGES, "conversations", "conversation"
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's, whose turns have `from` and `value`

Chat = Sequence[Mapping[str, str]]


def read_chats(tables: Sequence[Table], options: DatasetOptions) -> Contents | None:
    """None unless every table has such a column."""
    wanted = [*map(heading, options.text_columns or HEADINGS)]
    columns = [_chat_column(table, wanted) for table in tables]
    chats = defaultdict[str, list[Chat]](list)
    for table, column in zip(tables, columns, strict=True):
        if column is None:
            return None
        rows = zip(table.columns[column], row_splits(table, [column])[1], table.lines, strict=True)
        for cell, split, line in rows:
            chats[split or table.split or "train"].append(_chat(cell, f"{table.name} line {line}"))
    splits = {split: _samples(chats[split]) for split in ORDER if split in chats}
    return Contents({**splits}, task=LANGUAGE_MODELING)


def _chat_column(table: Table, wanted: Sequence[str]) -> int | None:
    named = (column for column, name in enumerate(table.headings) if name in wanted)
    return next((n for n in named if any(c.startswith("[{") for c in table.columns[n])), None)


def _chat(cell: str, place: str) -> Chat:
    try:
        if turns := [_turn(each) for each in json.loads(cell)]:
            return turns
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InvalidDatasetError(
        f'{place} holds no chat of text; write [{{"role": "user", "content": "Hi"}}, ...]'
    )


def _turn(given: Any) -> dict[str, str]:
    role, content = (
        given[k] for k in (("role", "content") if "role" in given else ("from", "value"))
    )
    if not isinstance(content, str):  # parts, or none beside a call of a tool
        content = "".join(part["text"] for part in content or ())
    return {"role": _ROLES.get(role, str(role)), "content": content}


def _samples(chats: Sequence[Chat]) -> Texts:
    shown = [["\n".join(f"{turn['role']}: {turn['content']}" for turn in chat)] for chat in chats]
    return Texts(inputs=np.array(shown, object), named={MESSAGES: np.fromiter(chats, object)})
