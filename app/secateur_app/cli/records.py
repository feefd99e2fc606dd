"""The commands that send, list and fetch what a service keeps."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from secateur.spec.errors import InvalidRequestError
from secateur_app.cli import flags
from secateur_app.cli.jobs import with_architecture
from secateur_app.cli.terminal import show, show_json, show_table

if TYPE_CHECKING:
    from secateur.spec.service import AssetInfo, JobInfo


def upload(
    model: flags.Model = None,
    architecture: flags.Architecture = None,
    dataset: flags.Dataset = None,
    settings: flags.Settings = None,
    server: flags.Server = None,
    as_json: flags.Json = False,
) -> None:
    """Send a model, a dataset or both, wait for their checks, and print their ids."""
    from secateur_app.cli import remote
    from secateur_app.cli.plan import sources
    from secateur_app.cli.recipes import Inputs, override

    inputs = Inputs.parse(override({}, with_architecture(architecture, settings)))
    given = zip(("model", "dataset"), sources(model, dataset, inputs), strict=True)
    if not (files := {kind: source for kind, source in given if source and not source.id}):
        raise InvalidRequestError("give a file to upload, as --model or --dataset")
    with remote.connect(server) as client:
        sent = {kind: remote.upload(client, kind, s, checked=True) for kind, s in files.items()}
    show_json(sent) if as_json else show(*(info.id for info in sent.values()))


def list_records(
    kind: Annotated[Literal["jobs", "models", "datasets"], typer.Argument()] = "jobs",
    status: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None,
        typer.Option(help="Only the jobs that have this status."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only those whose name holds this.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 20,
    server: flags.Server = None,
    as_json: flags.Json = False,
) -> None:
    """List jobs, models or datasets, newest first."""
    from secateur_app.cli import remote

    if status and kind != "jobs":
        raise InvalidRequestError("--status applies only to jobs")
    with remote.connect(server) as client:
        every = (
            client.jobs(status, name=name) if kind == "jobs" else getattr(client, kind)(name=name)
        )
        records = list(islice(every, limit))
    if as_json:
        show_json(records)
    else:
        show_table(("ID", "STATUS", "CREATED", "NAME", "WHAT"), map(_row, records))


def download(
    id: Annotated[str, typer.Argument(metavar="ID", help="A job, a model or a dataset.")],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Only these files of a model or a dataset."),
    ] = None,
    out: flags.Out = None,
    server: flags.Server = None,
    as_json: flags.Json = False,
) -> None:
    """Fetch a job's files and report, or a model's or a dataset's files, and print their paths."""
    from secateur_app.cli import remote
    from secateur_app.cli.plan import output_folder

    kind = id.partition("_")[0]
    if kind not in ("job", "model", "dataset"):
        raise InvalidRequestError(f"{id!r} is not an id; `secateur list` shows them")
    if kind == "job" and names:
        raise InvalidRequestError("a job is fetched whole; for single files, give its model's id")
    with remote.connect(server) as client:
        if kind == "job":
            with output_folder(out) as folder:
                paths = remote.download_job(client, client.job(id), folder)
        else:
            asset = client.ready(getattr(client, kind)(id))
            with output_folder(out, names or list(asset.files)) as folder:
                paths = remote.download_files(client, asset, folder, names)
    show_json(paths) if as_json else show(*paths)


def rename(
    id: Annotated[str, typer.Argument(metavar="ID", help="A job, a model or a dataset.")],
    name: Annotated[str, typer.Argument(metavar="NAME")],
    server: flags.Server = None,
) -> None:
    """Give a job, a model or a dataset another name."""
    from secateur_app.cli import remote

    with remote.connect(server) as client:
        client.rename(id, name)


def _row(record: "JobInfo | AssetInfo") -> tuple[str, ...]:
    created = f"{record.created_at.astimezone():%Y-%m-%d %H:%M}"
    name = getattr(record, "label", None) or record.name
    return record.id, record.status, created, name or "-", _gist(record) or "-"


def _gist(record: Any) -> str | None:
    from secateur.report.figures import count

    if hasattr(record, "steps"):
        return ", ".join(step["type"] for step in record.steps)
    if summary := getattr(record, "summary", None):
        return f"{sum(summary.splits.values()):,} samples, {len(summary.classes):,} classes"
    if getattr(record, "card", None):
        return f"{count(record.params)} parameters, {count(record.macs)} MACs"
    return None
