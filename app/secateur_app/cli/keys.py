"""`secateur keys`. These commands work on the database itself, with the service up or down."""

from typing import Annotated

import typer

from secateur_app.cli.service import Home, open_store

app = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)


@app.command()
def create(
    project: Annotated[
        str, typer.Option(help="The key sees only this project's models, datasets and jobs.")
    ] = "default",
    home: Home = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="It may list, read and download, and no more.")
    ] = False,
    days: Annotated[
        float | None, typer.Option(min=0, max=36500, help="It expires after this many.")
    ] = None,
) -> None:
    """Make a key and print it. From then on, every call to the API needs a key."""
    from secateur.store import keys
    from secateur.store.settings import DAY

    with open_store(home).write() as db:
        seconds = None if days is None else days * DAY
        key_id, secret = keys.create(db, project, read_only=read_only, seconds=seconds)
    typer.echo(f"Made {key_id} for project {project}. It cannot be shown again:", err=True)
    typer.echo(secret)


@app.command("list")
def list_keys(home: Home = None) -> None:
    """Print each key's id, project, date and state, and any limits."""
    from secateur.store import keys
    from secateur.store.database import moment

    with open_store(home).read() as db:
        for key in keys.every(db):
            state = "revoked" if key.revoked_at else "expired" if key.expired else "active"
            cells = [key.id, key.project, f"{moment(key.created_at):%Y-%m-%d}", state]
            cells += ["read-only"] if key.read_only else []
            cells += [f"until {moment(key.expires_at):%Y-%m-%d}"] if key.expires_at else []
            typer.echo("\t".join(cells))


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="The key's id, or the key itself.")], home: Home = None
) -> None:
    """Revoke a key, with immediate effect."""
    from secateur.store import keys

    with open_store(home).write() as db:
        keys.revoke(db, key)
    typer.echo("Revoked.", err=True)
