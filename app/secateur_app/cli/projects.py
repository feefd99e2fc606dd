"""`secateur projects`. These commands work on the database itself, with the service up or down."""

from typing import Annotated, Any

import typer

from secateur.spec.errors import InvalidRequestError
from secateur_app.cli.service import Home, open_store
from secateur_app.cli.terminal import show, show_table

app = typer.Typer(help="Give projects their shares and limits.", no_args_is_help=True)

Project = Annotated[str, typer.Argument(help="A project, as named by `keys create`.")]


@app.command("set")
def set_limits(
    project: Project,
    weight: Annotated[
        str | None, typer.Option(metavar="NUMBER", help="Its share of busy slots. At first 1.")
    ] = None,
    max_running: Annotated[
        str | None, typer.Option(metavar="JOBS", help="How many may run at once, or `none`.")
    ] = None,
    max_stored: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For its files, such as 50GB, or `none`.")
    ] = None,
    home: Home = None,
) -> None:
    """Change a project's share or limits, with immediate effect."""
    from secateur.store import projects

    given: dict[str, Any] = {"weight": weight, "max_running": max_running, "max_stored": max_stored}
    given = {name: None if text == "none" else text for name, text in given.items() if text}
    if not given:
        raise InvalidRequestError("give --weight, --max-running or --max-stored")
    limits = projects.Allowance.parse(given).model_dump(exclude_unset=True)
    with open_store(home).write() as db:
        projects.update(db, project, **limits)


@app.command("list")
def list_projects(home: Home = None) -> None:
    """Print each project's weight, its running jobs and stored bytes, and their limits."""
    from secateur.store import projects

    with open_store(home).read() as db:
        rows = [
            (p.name, f"{p.weight:g}", p.running, p.max_running, p.stored, p.max_stored)
            for p in projects.every(db)
        ]
    headings = ("PROJECT", "WEIGHT", "RUNNING", "MAX", "STORED", "MAX")
    show_table(headings, (["none" if cell is None else cell for cell in row] for row in rows))


@app.command()
def secret(project: Project, home: Home = None) -> None:
    """Print the secret that signs a project's webhooks."""
    from secateur.store import projects

    with open_store(home).write() as db:
        show(projects.webhook_secret(db, project))
