"""Writes steps.md from the schemas of steps and options. A test checks that it is current."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from secateur.spec.datasets import DatasetOptions
from secateur.spec.jobs import Job
from secateur.spec.models import Card, ModelOptions
from secateur_app.examples import STEPS

Schema = dict[str, Any]

PAGE = Path(__file__).with_name("steps.md")
INTRODUCTION = """\
# Steps and options

<!-- Written by generate_steps.py. Edit the docstrings in secateur.spec instead. -->

A job is a list of steps, each run on the model that the one before it left. The same JSON serves
Python, recipes and HTTP. An unknown field is an error. Accuracies and shares are fractions from 0
to 1. A layer pattern is a shell-style name such as `layer3.*`, and one that matches nothing is an
error. After the steps come the fields of [the job](#the-job), the options for loading a
[model](#model-options) and a [dataset](#dataset-options), and the [card](#card).
"""
_WORDS = {"boolean": "true or false", "string": "text", "integer": "integer", "number": "number"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def generate() -> str:
    schema = Job.model_json_schema()
    parts = schema["$defs"]
    mapping = schema["properties"]["steps"]["items"]["discriminator"]["mapping"]
    steps = {name: parts.pop(_target(mapping[name])) for name in STEPS}
    assert steps.keys() == mapping.keys(), "every step needs an example"
    lines = [INTRODUCTION, "| `type` | |", "|---|---|"]
    lines += [f"| [`{name}`](#{name}) | {_summary(step)} |" for name, step in steps.items()]
    for name, step in steps.items():
        example = json.dumps(STEPS[name][1])
        lines += ["", f"## {name}", "", step["description"], "", "```json", example, "```", ""]
        shared = steps["train"]["properties"] if name == "distill" else {}
        if shared:
            lines += ["It has every field of [`train`](#train), and these.", ""]
        lines += _table(step, leave=["type", *shared])
    lines += ["", "## The job", "", *_table(schema, leave=["steps"])]
    loading = {"Model options": ModelOptions, "Dataset options": DatasetOptions, "Card": Card}
    for name, spec in loading.items():
        parts[name] = spec.model_json_schema(mode="serialization")
        parts |= parts[name].get("$defs", {})
    for name, part in parts.items():
        lines += ["", f"## {name}", "", part.get("description", ""), "", *_table(part, leave=[])]
    return "\n".join(lines) + "\n"


def _table(schema: Schema, leave: list[str]) -> Iterator[str]:
    yield from ("| Field | Takes | Default | |", "|---|---|---|---|")
    for name, field in schema["properties"].items():
        if name not in leave:
            default = "required" if name in schema.get("required", ()) else _default(field)
            meaning = re.sub(r"\s+", " ", field.get("description", "")).replace("|", r"\|")
            yield f"| `{name}` | {_kind(field)} | {default} | {meaning} |"


def _default(field: Schema) -> str:
    value = field.get("default")
    if isinstance(value, dict):
        return "`{}`"
    return "" if value is None else f"`{json.dumps(value)}`"


def _kind(schema: Schema) -> str:
    if "$ref" in schema:
        return f"[{_target(schema['$ref'])}](#{_target(schema['$ref']).lower()})"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(_kind(choice) for choice in choices if choice.get("type") != "null")
    if "const" in schema or "enum" in schema:
        return ", ".join(f"`{json.dumps(v)}`" for v in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"[{', '.join(_WORDS[item['type']] for item in schema['prefixItems'])}]"
    if schema["type"] == "array":
        return f"list of {_kind(schema['items'])}"
    if schema["type"] == "object":
        return f"{{name: {_kind(schema['additionalProperties'])}}}"
    # Upper bounds of a million or more only keep absurd values out.
    bounds = [f"{sign} {schema[k]:g}" for k, sign in _BOUNDS.items() if schema.get(k, 1e6) < 1e6]
    return f"{_WORDS[schema['type']]} {', '.join(bounds)}".strip()


def _target(reference: str) -> str:
    return reference.rpartition("/")[2]


def _summary(step: Schema) -> str:
    return step["description"].partition("\n")[0]


if __name__ == "__main__":
    PAGE.write_text(generate(), "utf-8")
