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
) -> None:
    """Make a key and print it. From then on, every call to the API needs a key."""
    from secateur.store import keys

    with open_store(home).write() as db:
        key_id, secret = keys.create(db, project)
    typer.echo(f"Made {key_id} for project {project}. It cannot be shown again:", err=True)
    typer.echo(secret)


@app.command("list")
def list_keys(home: Home = None) -> None:
    """Print each key's id, project, date and state."""
    from secateur.store import keys
    from secateur.store.database import moment

    with open_store(home).read() as db:
        for key in keys.every(db):
            state = "revoked" if key.revoked_at else "active"
            typer.echo(f"{key.id}\t{key.project}\t{moment(key.created_at):%Y-%m-%d}\t{state}")


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="The key's id, or the key itself.")], home: Home = None
) -> None:
    """Revoke a key, with immediate effect."""
    from secateur.store import keys

    with open_store(home).write() as db:
        keys.revoke(db, key)
    typer.echo("Revoked.", err=True)
