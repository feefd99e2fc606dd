"""Doing a command's work on a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secateur.client import Client, ServiceError
from secateur.report.folder import RESULT_FILE
from secateur.report.summary import SUMMARY_FILE
from secateur.spec.errors import InvalidRequestError
from secateur.spec.service import AssetInfo, JobInfo, JobResult
from secateur_app.cli.exits import interruptible
from secateur_app.cli.plan import InputReference, Invocation
from secateur_app.cli.progress import Bar, follow
from secateur_app.cli.terminal import say


@contextmanager
def connect(url: str | None) -> Iterator[Client]:
    """Open a client. It fails at once if the server is down now, but retries later outages."""
    with Client(url, patience=0) as probe:
        try:
            next(probe.workers(), None)
        except ServiceError as error:
            if error.code != "unauthorized":
                raise
            detail = f"{probe.url} needs a valid API key; put one in SECATEUR_API_KEY"
            raise ServiceError(error.code, detail, error.status) from None
    with Client(url) as client:
        yield client


def upload(
    client: Client, kind: str, source: InputReference, *, checked: bool = False
) -> AssetInfo:
    add = client.add_model if kind == "model" else client.add_dataset
    with Bar(source.name) as bar:
        info = add(source.path, on_progress=bar.show_bytes, **source.options)
        if checked:
            bar.show(1, "waiting for a worker to check it")
            info = client.ready(info)
        bar.show(1, info.id)
    return info


def submit(client: Client, invocation: Invocation) -> JobInfo:
    with interruptible("No job was submitted."):
        model, dataset = (
            (source.id or upload(client, kind, source).id) if source else None
            for kind, source in (("model", invocation.model), ("dataset", invocation.dataset))
        )
        card = None
        if model and invocation.otherwise:
            say("waiting for a worker to read the model, since the job depends on its kind")
            card = client.ready(client.model(model)).card
    request = invocation.recipe_for(card).request()
    with interruptible("The job may have been submitted; `secateur list` will show."):
        return client.submit(**request, model=model, dataset=dataset)


def watch(client: Client, job: JobInfo) -> JobResult:
    there = f"--server {client.url}"
    with interruptible(
        f"The job goes on. Follow it with `secateur watch {job.id} {there}`, "
        f"or stop it with `secateur cancel {job.id} {there}`."
    ):
        result = follow(client, job, job.name or job.id)
    for note in result.notes:
        say(f"warning: {note}")
    return result


def download_job(client: Client, job: JobInfo, folder: Path) -> list[Path]:
    """Download what a local run would leave: the job's files, its result and its report."""
    if job.result is None:
        raise InvalidRequestError(f"{job.id} has no result to download; its status is {job.status}")
    paths = []
    with interruptible(f"The job succeeded. Fetch its files with `secateur download {job.id}`."):
        if job.result.model and job.result.model != job.model:
            paths += download_files(client, client.model(job.result.model), folder)
        if job.result.dataset:
            paths += download_files(client, client.dataset(job.result.dataset), folder)
        (folder / RESULT_FILE).write_text(job.result.model_dump_json(indent=2), "utf-8")
        (folder / SUMMARY_FILE).write_text(client.summary(job), "utf-8")
        return [*paths, folder / RESULT_FILE, folder / SUMMARY_FILE, client.report(job, folder)]


def download_files(
    client: Client, asset: AssetInfo, folder: Path, names: list[str] | None = None
) -> list[Path]:
    paths = []
    for name in names or asset.files:
        with Bar(name, transient=True) as bar:
            paths.append(client.download(asset, name, folder, on_progress=bar.show_bytes))
    return paths
