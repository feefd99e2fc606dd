"""What commands print: results on standard output, all else on standard error."""

import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from rich.cells import cell_len

_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def plain(text: object) -> str:
    """Text with control characters escaped, so that it is safe to print on a terminal."""
    return "".join(ascii(c)[1:-1] if _is_control(c) else c for c in str(text))


def _is_control(letter: str) -> bool:
    controls = unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp")
    return controls or unicodedata.bidirectional(letter) in _REORDERING


def say(text: object) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def show(*lines: object) -> None:
    print("\n".join(map(plain, lines)), flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=2), flush=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table: aligned under headings on a terminal, as tab-separated rows in a pipe."""
    cells = [[plain(cell) for cell in row] for row in rows]
    if sys.stdout.isatty():
        show(*aligned([list(headings), *cells]))
    else:
        sys.stdout.writelines("\t".join(row) + "\n" for row in cells)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = (
        (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        for row in rows
    )
    return ["  ".join(row).rstrip() for row in padded]
