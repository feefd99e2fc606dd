"""What has been published must keep working. surface.txt lists it, and may only grow.

After a deliberate addition, run `python -m tests.product.test_surface` to write the list again.
"""

import inspect
from pathlib import Path

import typer.main

import secateur
from secateur import client
from secateur_app import api, cli

PINNED = Path(__file__).with_name("surface.txt")

# Their other members are the engine's own.
MEMBERS = {
    "Model": ["apply_to", "card", "example", "logits", "save", "save_pretrained"],
    "Dataset": ["save", "summary"],
}


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def python_names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(value):
            yield signature(path, value)
            continue
        yield signature(path, value) if name == "Client" else path
        own = {*vars(value), *inspect.get_annotations(value)}
        for member in MEMBERS.get(name) or [each for each in own if not each.startswith("_")]:
            method = getattr(value, member, None)
            dotted = f"{path}.{member}"
            yield signature(dotted, method) if inspect.isfunction(method) else dotted


def routes(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            asked = [p["name"] for p in operation.get("parameters", ()) if p["in"] != "path"]
            yield " ".join([method.upper(), path, *sorted(asked)])


def fields(document):
    for name, schema in document["components"]["schemas"].items():
        if not name.startswith("Page_"):
            yield f"{name.partition('-')[0]}: {' '.join(sorted(schema.get('properties', ())))}"


def commands(command, path):
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")
    shown = [p for p in command.params if not getattr(p, "hidden", False)]
    yield " ".join([path, *("/".join(parameter.opts) for parameter in shown)])


def surface():
    document = api.create_app(None).openapi()
    parts = [
        [*python_names(secateur), *python_names(client)],
        commands(typer.main.get_command(cli.app), "secateur"),
        routes(document),
        fields(document),
    ]
    return "\n\n".join("\n".join(sorted(set(part))) for part in parts) + "\n"


def test_the_public_surface_is_the_pinned_one():
    assert surface().splitlines() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text(surface())
