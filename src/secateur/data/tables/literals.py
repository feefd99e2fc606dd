"""Lists and objects in cells, as JSON, Python and NumPy write them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+"""
_WITHOUT_COMMAS = re.compile(rf"\[\s*(?:{_ITEM})(?:\s+(?:{_ITEM}))+\s*\]")


class _WithoutArrays(ast.NodeTransformer):
    """`array([1], dtype=int32)` becomes its list. Nothing is called."""

    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if node.args else node


def literal_in(cell: str) -> Any:
    """The list or the dict that a cell spells, or None."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if _WITHOUT_COMMAS.fullmatch(cell):  # Python would join its strings
        cell = f"[{', '.join(re.findall(_ITEM, cell))}]"
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # of escapes that mean nothing
    ):
        return ast.literal_eval(_WithoutArrays().visit(ast.parse(cell, mode="eval")))
    return None


def listed_in(cell: str) -> list[str] | None:
    """The items of a cell that spells a list of texts or numbers, or None."""
    items = literal_in(cell)
    if not isinstance(items, list) or any(isinstance(item, list | dict) for item in items):
        return None
    return [str(item).encode(errors="replace").decode() for item in items]
