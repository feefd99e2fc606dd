"""The `secateur` command.

Each command imports what it needs when it runs, so that `--help` is quick and loads no torch.
"""

import sys

import typer

from secateur.spec.errors import SecateurError
from secateur_app.cli import demo, keys, service

app = typer.Typer(
    help="Make a PyTorch model smaller and faster, with the evidence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(service.serve)
app.command()(service.worker)
app.command()(demo.demo)
app.add_typer(keys.app, name="keys")


def main() -> None:
    try:
        app(prog_name="secateur")
    except SecateurError as error:
        sys.exit(f"secateur: {error}")
