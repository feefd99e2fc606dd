"""Numbers in cells, with a decimal point or a decimal comma."""

import math
import re
import unicodedata

_NOTATIONS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}([{other}' ])\d{{3}}(?:\1\d{{3}})*|\d+|(?=.\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it. `1.250` has two."""
    cell, found = unicodedata.normalize("NFKC", cell).translate(_SIGNS), {}
    for mark, notation in _NOTATIONS.items():
        if cell and (match := notation.fullmatch(cell)):
            found[mark] = float(cell.replace(match[1] or " ", "").replace(mark, "."))
    return {mark: value for mark, value in found.items() if math.isfinite(value)}


def number(cell: str) -> float | None:
    """Its first reading, or None if it is no number."""
    return next(iter(readings(cell).values()), None)
