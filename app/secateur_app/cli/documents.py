"""JSON and YAML as people type them, where `name: 1.10` and `classes: [01, 02]` are names."""

import json
from collections import Counter
from collections.abc import Callable, Container
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from secateur.spec.base import Spec
from secateur.spec.errors import InvalidRequestError


class _Whole(int):
    """A number that remembers how it was written, in case it turns out to be a name."""

    text: str


class _Real(float):
    text: str


class _Mapping(dict[Any, Any]):
    """The same for a mapping, which is how YAML reads the prompt `query: `."""

    text: str


def _written(number: float, text: str) -> _Whole | _Real:
    kept = _Whole(number) if isinstance(number, int) else _Real(number)
    kept.text = text
    return kept


class _Constructor(SafeConstructor):
    """No field holds a date, so what looks like one stays text."""


def _yaml_number(construct: Callable[..., float]) -> Callable[..., float]:
    return lambda constructor, node: _written(construct(constructor, node), node.value)


for _tag, _construct in {
    "int": _yaml_number(SafeConstructor.construct_yaml_int),
    "float": _yaml_number(SafeConstructor.construct_yaml_float),
    "timestamp": SafeConstructor.construct_yaml_str,
}.items():
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _construct)


def read(text: str, source: str) -> Any:
    """JSON, or YAML 1.2. In YAML 1.1, `2:4` is 124, `1e-3` is text, and `no` is false."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InvalidRequestError(f"{source} has the key {twice[0]!r} twice; keep one of them")
        return dict(pairs)

    try:
        return json.loads(
            text,
            object_pairs_hook=mapping,
            parse_int=lambda digits: _written(int(digits), digits),
            parse_float=lambda digits: _written(float(digits), digits),
        )
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError):
        pass
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except (YAMLError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, MarkedYAMLError) and error.problem_mark:
            reason = f"line {error.problem_mark.line + 1}: {error.problem:.200}"
        raise InvalidRequestError(f"{source} is neither YAML nor JSON ({reason})") from None


def read_value(text: str, source: str) -> Any:
    """One value from a command line. Unquoted text keeps its spaces, colons and hashes."""
    value = read(text, source)
    if isinstance(value, str) and not text.lstrip().startswith(("'", '"')):
        return text
    if isinstance(value, dict):
        value = _Mapping(value)
        value.text = text
    return value


def settled(spec: type[Spec], document: Any) -> Any:
    """The document in plain values, with numbers as their text wherever `spec` wants text."""
    names: set[int] = set()
    try:
        spec.model_validate(document)
    except ValidationError as error:
        names = {id(each["input"]) for each in error.errors() if each["type"] == "string_type"}
    try:
        return _plain(document, names)
    except RecursionError:
        raise InvalidRequestError("the recipe holds itself, through a YAML alias") from None


def _plain(value: Any, names: Container[int]) -> Any:
    match value:
        case _Whole() | _Real() | _Mapping() if id(value) in names:
            return value.text
        case dict():
            return {_plain(key, names): _plain(item, names) for key, item in value.items()}
        case list():
            return [_plain(item, names) for item in value]
        case _Whole():
            return int(value)
        case _Real():
            return float(value)
    return value
