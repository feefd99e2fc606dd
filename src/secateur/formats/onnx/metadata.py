"""What exporters write in an ONNX file's metadata: reading it, and keeping it true."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from secateur.spec.models import Card

_CLASS_KEYS = ("names", "classes", "class_names", "labels", "id2label")
_COUNT_KEYS = ("nc", "num_classes", "num_labels")
_SIZE_KEYS = ("imgsz", "img_size", "image_size", "input_size", "input_shape")


def class_names(metadata: Mapping[str, str]) -> list[str] | None:
    return next(filter(None, (_names(metadata.get(key, "")) for key in _CLASS_KEYS)), None)


def image_size(metadata: Mapping[str, str]) -> tuple[int, ...] | None:
    """Ultralytics records it, also where it leaves the height and the width free."""
    match _literal(metadata.get("imgsz", "")):
        case [int(height), int(width)] if min(height, width) > 0:
            return 3, height, width
    return None


def fixed_batch(card: Card) -> int | None:
    """The batch size that the delivered files must have, if any.

    Ultralytics takes a free batch to mean that every size is free, and then ignores `imgsz`.
    """
    metadata = card.onnx.metadata if card.onnx else {}
    if card.dims or image_size(metadata) is None:
        return None
    batch, arguments = (_literal(metadata.get(key, "")) for key in ("batch", "args"))
    was_free = isinstance(arguments, dict) and arguments.get("dynamic")
    return batch if isinstance(batch, int) and 0 < batch <= 1024 and not was_free else 1


def rewritten(card: Card) -> dict[str, str]:
    """The source's metadata for the model as it is now, each entry in the form that it had."""
    assert card.onnx
    entries = {}
    for key, text in card.onnx.metadata.items():
        old, new = _literal(text), _current(key, text, card)
        entries[key] = text if new in (None, old) else _spelt(new, like=text)
    return entries


def _current(key: str, text: str, card: Card) -> Any:
    """What an entry should hold. None where it describes nothing that may have changed."""
    old = _literal(text)
    if key in _CLASS_KEYS and (names := _names(text)) and card.classes:
        now = _output_names(card, names)
        if now != names and isinstance(old, dict):
            number = type(next(iter(old)))  # JSON's are strings
            return {number(index): name for index, name in enumerate(now)}
        return now if now != names else None
    if key == "label2id" and isinstance(old, dict) and card.classes:
        return {name: index for index, name in enumerate(_output_names(card, [*old]))}
    if key in _COUNT_KEYS and isinstance(old, int) and card.classes:
        return None if old in (len(card.classes), card.num_classes) else card.num_classes
    if key in _SIZE_KEYS and card.takes_images:
        return _current_size(old, card.input_size)
    if key == "batch":
        return fixed_batch(card)
    if key == "args" and isinstance(old, dict) and (batch := fixed_batch(card)):
        return old | {k: v for k, v in {"batch": batch, "dynamic": False}.items() if k in old}
    return None


def _output_names(card: Card, old: list[str]) -> list[str]:
    """With the source's names for any outputs before the first class. One logit has one name."""
    classes = list(card.classes or ())
    leading = old[: card.class_offset] if len(old) == card.num_classes else []
    return (leading + classes)[-max(len(old) if len(old) == 2 else 0, card.num_classes or 0) :]


def _current_size(old: Any, size: tuple[int, ...]) -> Any:
    channels, height, width = size
    match old:
        case int():
            return height if height == width else [height, width]
        case [int(), int()] if [*old] != [width, height]:
            return type(old)([height, width])
        case [*batch, first, int(), int()] if first == channels:
            return type(old)([*batch, *size])
    return None


def _names(text: str) -> list[str] | None:
    """From a list, a dict by index, or plain names on lines or between commas."""
    names = _literal(text)
    if names is None and (separator := _separator(text)):
        names = [name.strip() for name in text.strip().split(separator)]
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if names and isinstance(names, list | tuple) and all(isinstance(n, str) for n in names):
        return list(names)
    return None


def _separator(text: str) -> str | None:
    return next((mark for mark in ("\n", ", ", ",") if mark in text.strip()), None)


def _literal(text: str) -> Any:
    """Exporters write lists and dicts as Python or as JSON. Nothing in them is run."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return parse(text)
    return None


def _spelt(value: Any, like: str) -> str:
    if _literal(like) is None and isinstance(value, list):
        return (_separator(like) or ",").join(value)
    try:
        json.loads(like)
    except ValueError:
        return repr(value)
    return json.dumps(value, ensure_ascii=False)
