"""Reading a file as tables, whatever its format."""

import gzip
import io
import re
import warnings
import zipfile
import zlib
from dataclasses import replace

from secateur.data.encoding import decode_text
from secateur.data.partition import split_of_table, split_within
from secateur.data.survey import Survey
from secateur.data.tables import parquet
from secateur.data.tables.delimited import from_delimited
from secateur.data.tables.records import as_cell, from_json
from secateur.data.tables.table import Hints, Row, Table, from_rows, heading
from secateur.data.tree import check_table_size
from secateur.spec.class_names import listed
from secateur.spec.errors import InvalidDatasetError

# Beside files of an earlier kind, those of a later kind are copies, notes or metadata.
KINDS = (".csv", ".tsv", ".jsonl", ".ndjson"), parquet.SUFFIXES, (".xlsx",), (".txt",), (".json",)
SUFFIXES = tuple(suffix for kind in KINDS for suffix in kind)
_NOT_A_TABLE = re.compile(r"\s*(<!doctype html|<html|<\?xml|version https://git-lfs|```)", re.I)


def has_suffix(name: str, suffixes: str | tuple[str, ...] = SUFFIXES) -> bool:
    return name.lower().removesuffix(".gz").endswith(suffixes)


def read_tables(name: str, survey: Survey, hints: Hints) -> list[Table]:
    """A file's tables that have rows. A workbook or a JSON file may hold one for each split."""
    file, settings = survey.others[name], survey.tree.settings
    if not has_suffix(name, parquet.SUFFIXES):
        check_table_size(name, survey.tree.size(file), settings)
    if (data := survey.tree.read(file)).startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(settings.max_table_bytes + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidDatasetError(f"{name} is damaged ({error}); copy it again") from None
        check_table_size(name, len(data), settings)
    if data.startswith(b"PAR1") or has_suffix(name, parquet.SUFFIXES):
        tables = parquet.from_parquet(name, data, hints, survey.options.classes or ())
    elif data.startswith(b"PK\3\4") or has_suffix(name, ".xlsx"):
        tables = _from_workbook(name, data, hints)
    else:
        text = decode_text(name, data, survey.options.encoding, survey.remarks)
        text = text.replace("\ufeff", "").rstrip("\x1a")  # joined files keep their byte order marks
        if found := _NOT_A_TABLE.match(text):
            raise InvalidDatasetError(
                f"{name} starts with {found[1]!r}: it is a web page, markup or a Git LFS pointer, "
                "and no table; save the data alone"
            )
        if has_suffix(name, (".json", ".jsonl", ".ndjson")):
            tables = from_json(name, text, hints)
        else:
            tables = from_delimited(name, text, hints, plain=has_suffix(name, ".txt"))
    return [replace(t, split=t.split or split_of_table(name)) for t in tables if t.lines]


def _from_workbook(name: str, data: bytes, hints: Hints) -> list[Table]:
    """The sheets that are named for splits, or else the one sheet that holds samples."""
    tables = [
        replace(from_rows(f"{name}[{title}]", rows, hints), split=split_within(title))
        for title, rows in _sheets(name, data, hints).items()
    ]
    if names_image := hints.names_image:
        tables = [t for t in tables if any(names_image(c) for each in t.columns for c in each)]
    headed = [t for t in tables if any(hints.is_heading(heading(title)) for title in t.titles)]
    if len(tables := headed or tables) > 1 and not all(table.split for table in tables):
        raise InvalidDatasetError(
            f"several sheets could be the data ({listed([t.name for t in tables])}); keep "
            "one, or name them train, val and test"
        )
    return tables


def _sheets(name: str, data: bytes, hints: Hints) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    sheets, cells = dict[str, list[Row]](), 0
    try:
        size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist())
        check_table_size(name, size, hints.settings)
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
                sheet.reset_dimensions()  # some writers state them wrongly
                for line, values in enumerate(sheet.values, 1):
                    hints.check_cells(name, cells := cells + 1 + len(values))
                    if any(row := [*map(as_cell, values)]):
                        sheets.setdefault(sheet.title, []).append(Row(line, row))
    except InvalidDatasetError:
        raise
    except Exception as error:  # openpyxl lets the errors of zip and XML through
        raise InvalidDatasetError(
            f"{name} is no readable workbook ({error!s:.200}); save it again as .xlsx or CSV, with "
            "no password"
        ) from None
    # A row ends at its last filled cell, so every one is brought to the sheet's width.
    for rows in sheets.values():
        width = max(len(row.cells) for row in rows)
        hints.check_cells(name, width * len(rows))
        for _, filled in rows:
            filled.extend([""] * (width - len(filled)))
    return sheets
