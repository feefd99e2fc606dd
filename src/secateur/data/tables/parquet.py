"""Parquet and Arrow files, with images and class names inside them as the Hub stores those."""

import json
import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from secateur.data.partition import split_of_table
from secateur.data.tables.records import from_records
from secateur.data.tables.table import Hints, Table
from secateur.data.tree import (
    Tree,
    check_dataset_size,
    check_file_count,
    check_table_size,
    is_clutter,
)
from secateur.spec.errors import InvalidDatasetError

SUFFIXES = ".parquet", ".arrow"
_BATCH = 256
_IMAGE_TITLE = re.compile(r"image|img|jpe?g|png|webp|mask", re.IGNORECASE)


def with_embedded_images(tree: Tree) -> Tree:
    names = enumerate(tree.names)
    tables = [n for n, name in names if name.lower().endswith(SUFFIXES) and not is_clutter(name)]
    return _EmbeddedImages(tree, tables) if tables else tree


class _EmbeddedImages(Tree):
    """A tree's files, and after them each image inside its tables, copied to a temporary file."""

    def __init__(self, tree: Tree, tables: Sequence[int]) -> None:
        self._tree, self._tables, self.settings = tree, tables, tree.settings
        self.names, self._ends = list(tree.names), [0]
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        for file in tables:
            for _, _, images in _batches(tree.names[file], tree.read(file), only_images=True):
                for name, data in images.items():
                    self.names.append(name)
                    self._ends.append(self._ends[-1] + self._spool.write(data))
                check_file_count(len(self.names), self.settings)
                check_dataset_size(self._ends[-1], self.settings)
        self._spool.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tree, self._tables)

    @property
    def fingerprint(self) -> str:
        return self._tree.fingerprint

    def size(self, file: int) -> int:
        place = file - len(self._tree.names)
        return self._tree.size(file) if place < 0 else self._ends[place + 1] - self._ends[place]

    def _read(self, file: int) -> bytes:
        if (place := file - len(self._tree.names)) < 0:
            return self._tree.read(file)
        return os.pread(self._spool.fileno(), self.size(file), self._ends[place])


def from_parquet(name: str, data: bytes, hints: Hints, classes: Sequence[str]) -> list[Table]:
    """Class numbers become the names that the file declares, unless `classes` renames them."""
    records: list[dict[str, Any]] = []
    size, declared = 0, dict[str, list[str]]()
    for batch, rows, images in _batches(name, data, hints=hints):
        declared = declared if records else _declared_classes(batch.schema, classes)
        records += rows
        size += batch.nbytes - sum(map(len, images.values()))
        check_table_size(name, size, hints.settings)
        hints.check_cells(name, len(records) * batch.num_columns)
    for title, names in declared.items():
        named = dict(enumerate(names))
        for record in records:
            label = record[title]
            many = isinstance(label, list)
            record[title] = [named.get(n, n) for n in label] if many else named.get(label, label)
    return [replace(from_records(name, records, hints), classes=declared)]


def _declared_classes(schema: Any, given: Sequence[str]) -> dict[str, list[str]]:
    found = {}
    with suppress(KeyError, TypeError, AttributeError, ValueError):  # not the Hub's metadata
        for title, feature in json.loads(schema.metadata[b"huggingface"])["info"][
            "features"
        ].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if title in schema.names and inner.get("_type") == "ClassLabel":
                found[title] = [*map(str, inner["names"])]
    return {title: names for title, names in found.items() if not given or {*names} <= {*given}}


def _batches(
    name: str, data: bytes, *, hints: Hints | None = None, only_images: bool = False
) -> Iterator[tuple[Any, list[dict[str, Any]], dict[str, bytes]]]:
    """Each batch, its records with a file name in place of each image, and those files."""
    # Importing pyarrow starts threads, and jobs are forked from a process that must have none.
    import pyarrow as pa
    import pyarrow.parquet as pq

    def holds_images(field: Any) -> bool:
        if pa.types.is_struct(field.type):
            return {each.name for each in field.type} == {"bytes", "path"}
        return "binary" in str(field.type)[:12] and bool(_IMAGE_TITLE.search(field.name))

    try:
        if name.lower().endswith(".arrow"):
            batches = pa.ipc.open_stream(data)
            schema = batches.schema
        else:
            file = pq.ParquetFile(pa.BufferReader(data))
            schema, batches = file.schema_arrow, file.iter_batches(_BATCH, use_threads=False)
            if hints:
                hints.check_cells(name, file.metadata.num_rows * len(schema))
        titles, row = [field.name for field in schema if holds_images(field)], 0
        for batch in batches if titles or not only_images else ():
            records, images = batch.to_pylist(), {}
            for record in records:
                row += 1
                for title in titles:
                    value = record[title]
                    value = value if isinstance(value, dict) else {"bytes": value, "path": None}
                    # Several columns become folders, as of images and masks.
                    folder = title if titles[1:] and title != "pixel_values" else "images"
                    path = f"{split_of_table(name) or 'train'}/{folder}/{name.replace('/', ' ')}"
                    record[title] = f"{path} row {row}.png" if value["bytes"] else value["path"]
                    if value["bytes"]:
                        images[record[title]] = value["bytes"]
            yield batch, records, images
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidDatasetError(
            f"{name} is cut short, damaged or no Parquet file ({error!s:.200}); copy it again"
        ) from None
