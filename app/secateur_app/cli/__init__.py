"""The `secateur` command.

Each command imports what it needs when it runs, so that `--help` is quick and loads no torch.
"""

import os
import shutil
import sys
from io import TextIOWrapper

import typer

from secateur.spec.errors import SecateurError
from secateur.store.errors import StorageFullError
from secateur.store.space import ran_out
from secateur_app.cli import demo, doctor, jobs, keys, measure, projects, records, service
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
app.command()(doctor.doctor)

_HOSTING, _USING = "Run a service", "Use a service"
app.command(rich_help_panel=_HOSTING)(service.serve)
app.command(rich_help_panel=_HOSTING)(service.worker)
app.add_typer(keys.app, name="keys", rich_help_panel=_HOSTING)
app.add_typer(projects.app, name="projects", rich_help_panel=_HOSTING)
for command in (
    records.upload,
    jobs.submit,
    jobs.watch,
    jobs.cancel,
    records.download,
    records.rename,
):
    app.command(rich_help_panel=_USING)(command)
app.command("list", rich_help_panel=_USING)(records.list_records)
app.command(rich_help_panel=_USING)(measure.measure)


def main() -> None:
    _configure_torch()
    if isinstance(sys.stdout, TextIOWrapper):  # a name need not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="secateur")
    except Exception as error:
        if not isinstance(error, StorageFullError) and ran_out(error):
            advice = "free some space in the output folder, the cache or $TMPDIR"
            _fail(StorageFullError(f"a disk is full ({error}); {advice}"))
        if not isinstance(error, SecateurError | OSError):  # a file that may not be read, say
            raise
        _fail(error if isinstance(error, SecateurError) else SecateurError(error))


def _configure_torch() -> None:
    """Defaults that torch reads when it is imported, here or in a process that this one starts."""
    # Threads that spin while they wait for each other crawl as soon as one core is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # torch hands some CUDA operators to Triton, which needs a C compiler.
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")


def _fail(error: SecateurError) -> None:
    say(f"secateur: {error}")
    if "--json" in sys.argv:
        show_json({"error": {"code": error.code, "detail": str(error)}})
    sys.exit(status_of(error))
