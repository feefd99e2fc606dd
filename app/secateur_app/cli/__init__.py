"""The `secateur` command.

Each command imports what it needs when it runs, so that `--help` is quick and loads no torch.
"""

import sys
from io import TextIOWrapper

import typer

from secateur.spec.errors import SecateurError
from secateur_app.cli import demo, jobs, keys, records, service
from secateur_app.cli.exits import status_of
from secateur_app.cli.terminal import say, show_json

app = typer.Typer(
    help="Make a PyTorch model smaller and faster, with the evidence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(jobs.run)
app.command()(demo.demo)

_HOSTING, _USING = "Run a service", "Use a service"
app.command(rich_help_panel=_HOSTING)(service.serve)
app.command(rich_help_panel=_HOSTING)(service.worker)
app.add_typer(keys.app, name="keys", rich_help_panel=_HOSTING)
for command in (records.upload, jobs.submit, jobs.watch, jobs.cancel, records.download):
    app.command(rich_help_panel=_USING)(command)
app.command("list", rich_help_panel=_USING)(records.list_records)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # a name need not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="secateur")
    except SecateurError as error:
        _fail(error)
    except OSError as error:  # a full disk, say, or a file that may not be read
        _fail(SecateurError(error))


def _fail(error: SecateurError) -> None:
    say(f"secateur: {error}")
    if "--json" in sys.argv:
        show_json({"error": {"code": error.code, "detail": str(error)}})
    sys.exit(status_of(error))
