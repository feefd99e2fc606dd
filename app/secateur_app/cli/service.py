"""The commands that run the service."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secateur.spec.errors import SecateurError

if TYPE_CHECKING:
    from secateur.store.backends import Store

Home = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Where records, files and caches are kept.",
        show_default="$SECATEUR_HOME, or ~/.local/share/secateur",
    ),
]


def open_store(home: Path | None, *, log: bool = False) -> "Store":
    import logging

    from secateur.store import logs
    from secateur.store.backends import Store
    from secateur.store.settings import ServiceSettings

    settings = ServiceSettings.load(home=home)
    if log:
        logs.configure(settings)
    else:
        logging.disable(logging.WARNING)
    return Store(settings)


def serve(
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    home: Home = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Run the API alone.")] = False,
) -> None:
    """Run the API, and a worker beside it."""
    from secateur_app import server

    server.serve(open_store(home, log=True), host, port, worker=not no_worker)


def worker(
    home: Home = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only say whether a worker on this host is healthy.")
    ] = False,
    attached: Annotated[bool, typer.Option("--attached", hidden=True)] = False,
) -> None:
    """Run jobs for an API that has the same settings."""
    from secateur_workers.worker import main, trouble_here

    if not check:
        raise typer.Exit(main(open_store(home, log=True), attached=attached))
    if trouble := trouble_here(open_store(home)):
        raise SecateurError(trouble)
