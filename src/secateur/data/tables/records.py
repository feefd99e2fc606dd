"""Tables from JSON and from Python's lists and dicts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from secateur.data.partition import split_named
from secateur.data.tables.table import Hints, Row, Table, from_rows, heading
from secateur.spec.errors import InvalidDatasetError

_VALUE = re.compile(r"\S")
_LISTS = list, tuple, np.ndarray


def from_json(name: str, text: str, hints: Hints) -> list[Table]:
    """One JSON value that holds a table, or a record on each line."""
    decoder, values, lines, start, end = json.JSONDecoder(), [], [1], 0, 0
    try:
        while found := _VALUE.search(text, end):
            lines.append(lines[-1] + text.count("\n", start, found.start()))
            value, end = decoder.raw_decode(text, start := found.start())
            values.append(value)
            hints.check_cells(name, len(values))
        if len(values) == 1:
            return from_value(name, values[0], hints)
        return [from_records(name, values, hints, lines[1:])]
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidDatasetError(f"{name} is not valid JSON ({error}); repair it") from None


def from_value(name: str, value: Any, hints: Hints) -> list[Table]:
    """Records or columns, in any of pandas' orients, under a key such as `data`, or by split."""
    if not isinstance(value, Mapping):
        return [from_records(name, value if isinstance(value, _LISTS) else [value], hints)]
    if splits := {key: split for key in value if (split := split_named(str(key)))}:
        return [
            replace(table, split=split)
            for key, split in splits.items()
            for table in from_value(f"{name}[{key}]", value[key], hints)
        ]
    parts, known = value.values(), any(hints.is_heading(heading(str(key))) for key in value)
    inside = [p for p in parts if isinstance(p, _LISTS) and len(p) and isinstance(p[0], Mapping)]
    records: Any
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        records = [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    elif len(inside) == 1 and not known:
        records = inside[0]
    elif all(isinstance(part, Mapping) for part in parts):
        if known or all(str(key).isdecimal() for part in parts for key in part):
            keys = dict.fromkeys(key for part in parts for key in part)
            hints.check_cells(name, len(keys) * len(value))
            records = [{t: part[key] for t, part in value.items() if key in part} for key in keys]
        else:
            records = [{"": key, **part} for key, part in value.items()]
    elif hints.names_image and not known:
        records = [{"file": key, "label": part} for key, part in value.items()]
    elif not any(isinstance(part, str | Mapping) or np.isscalar(part) for part in parts):
        columns = [np.asarray(part, object).tolist() for part in parts]
        if len({len(each) if isinstance(each, list) else -1 for each in columns} | {-1}) != 2:
            raise InvalidDatasetError(f"the columns of {name} differ in length; even them")
        records = [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    elif known and not any(isinstance(part, _LISTS) and len(part) > 1 for part in parts):
        records = [value]
    else:
        raise InvalidDatasetError(
            f"{name} holds no table; give a list of records such as "
            '[{"text": "Fine.", "label": 1}], or a list for each column'
        )
    return [from_records(name, records, hints)]


def from_records(
    name: str,
    records: Sequence[Any] | np.ndarray[Any, Any],
    hints: Hints,
    lines: Sequence[int] = (),
) -> Table:
    """From objects, from lists of cells, or from bare texts."""
    numbered = list(zip(lines or range(1, len(records) + 1), records, strict=True))
    if numbered and all(isinstance(each, _LISTS) for each in records):
        return from_rows(name, [Row(n, [*map(as_cell, each)]) for n, each in numbered], hints)
    objects = [(line, flat) for line, each in numbered for flat in _flattened(each)]
    titles = dict.fromkeys(key for _, each in objects for key in each)
    hints.check_cells(name, len(titles) * len(objects))
    gaps = (next((line for line, each in objects if title not in each), 0) for title in titles)
    return Table(
        name,
        [*map(str, titles)],
        [[as_cell(each.get(title)) for _, each in objects] for title in titles],
        [line for line, _ in objects],
        {column: line for column, line in enumerate(gaps) if line},
    )


def as_cell(value: Any) -> str:
    if isinstance(value, str):  # JSON can spell half of an emoji, which no tokenizer takes
        return value.encode(errors="replace").decode().strip()
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    return "" if value is None or value != value else str(value)


def _flattened(record: Any) -> Iterator[Mapping[Any, Any]]:
    """SQuAD nests its questions in paragraphs, and those in articles."""
    if not isinstance(record, Mapping):
        yield {"text": record}
    elif key := next((k for k in ("paragraphs", "qas") if isinstance(record.get(k), list)), None):
        for inner in (flat for each in record[key] for flat in _flattened(each)):
            yield {name: record[name] for name in ("context",) if name in record} | dict(inner)
    else:
        yield record
