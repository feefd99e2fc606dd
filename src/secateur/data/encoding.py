"""Turning a file's bytes into text."""

from contextlib import suppress

from charset_normalizer import from_bytes

from secateur.data.dataset import Remarks
from secateur.spec.errors import InvalidDatasetError

# What spreadsheets write. Among every code page, a few class names are too little to choose by.
_USUAL = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251"]
_GARBLED = 0.2  # the library's own threshold, which clean UTF-8 can pass too


def decode_text(name: str, data: bytes, encoding: str | None, remarks: Remarks) -> str:
    """In the stated `encoding`, or else in the likeliest one, which is then noted."""
    with suppress(UnicodeError):
        if encoding:
            return data.decode(encoding)
        matches = from_bytes(data, cp_isolation=_USUAL, threshold=1, language_threshold=1)
        if best := min(matches, key=lambda m: "utf_8" not in m.could_be_from_charset, default=None):
            if best.encoding.startswith("cp"):
                if best.chaos > _GARBLED:
                    raise UnicodeError
                remarks.notes.append(
                    f"{name} was read as {best.encoding}. If that is wrong, state `encoding`."
                )
            return str(best)
    raise InvalidDatasetError(
        f"{name} is not text in {encoding or 'a usual encoding'}; save it as UTF-8, or state its "
        "`encoding`, such as cp1250, gbk or shift_jis"
    )
