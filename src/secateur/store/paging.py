"""Keyset pagination by id, so that a page costs the same however long the list is."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, Select

Rows = tuple[list[Row[Any]], bool]
"""A page's rows, and whether more follow."""


@dataclass(frozen=True)
class PageWindow:
    limit: int
    after: str | int | None = None

    def fetch(self, db: Connection, query: Select[Any], *, newest_first: bool) -> Rows:
        key = query.selected_columns.id
        if self.after is not None:
            query = query.where(key < self.after if newest_first else key > self.after)
        query = query.order_by(key.desc() if newest_first else key).limit(self.limit + 1)
        rows = list(db.execute(query))
        return rows[: self.limit], len(rows) > self.limit
