"""The commands that make and follow jobs."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secateur.spec.errors import InvalidRequestError
from secateur_app.cli import flags
from secateur_app.cli.terminal import show, show_json

if TYPE_CHECKING:
    from secateur_app.cli.plan import Invocation


def run(
    model: flags.Model = None,
    architecture: flags.Architecture = None,
    dataset: flags.Dataset = None,
    speedup: flags.Speedup = None,
    max_drop: flags.MaxDrop = None,
    budget: flags.Budget = None,
    recipe: flags.Recipe = None,
    settings: flags.Settings = None,
    out: flags.Out = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Run on this service, and not here.")
    ] = None,
    as_json: flags.Json = False,
    metric: flags.Metric = None,
    require: flags.Require = None,
) -> None:
    """Take a model, data and a goal, and leave the new model and its report in a folder.

    For example: secateur run --model net.pt2 --dataset images/ --speedup 2
    """
    from secateur_app.cli import local, remote
    from secateur_app.cli.plan import output_folder
    from secateur_app.cli.summary import pass_gate, show_folder, show_verdict

    settings = _as_settings(settings, metric, require)
    invocation = _invocation(
        model, architecture, dataset, speedup, max_drop, budget, recipe, settings
    )
    with output_folder(out) as folder:
        if server is None:
            outcome = local.run(invocation, folder)
        else:
            with remote.connect(server) as client:
                job = remote.submit(client, invocation)
                outcome = remote.watch(client, job)
                remote.download_job(client, client.job(job), folder)
    if as_json:
        show_json({"folder": folder, "result": outcome})
    else:
        show_verdict(outcome, changed=invocation.recipe.changes_model)
        show_folder(folder)
    pass_gate(outcome)


def submit(
    model: flags.Model = None,
    architecture: flags.Architecture = None,
    dataset: flags.Dataset = None,
    speedup: flags.Speedup = None,
    max_drop: flags.MaxDrop = None,
    budget: flags.Budget = None,
    recipe: flags.Recipe = None,
    settings: flags.Settings = None,
    server: flags.Server = None,
    as_json: flags.Json = False,
    metric: flags.Metric = None,
    require: flags.Require = None,
) -> None:
    """Queue a job, uploading any files that it names, and print its id."""
    from secateur_app.cli import remote

    settings = _as_settings(settings, metric, require)
    invocation = _invocation(
        model, architecture, dataset, speedup, max_drop, budget, recipe, settings
    )
    with remote.connect(server) as client:
        job = remote.submit(client, invocation)
    show_json(job) if as_json else show(job.id)


def watch(job: flags.JobId, server: flags.Server = None, as_json: flags.Json = False) -> None:
    """Follow a job to its end, and print its verdict."""
    from secateur_app.cli import remote
    from secateur_app.cli.summary import pass_gate, show_verdict

    with remote.connect(server) as client:
        result = remote.watch(client, client.job(job))
        info = client.job(job)
    show_json(info) if as_json else show_verdict(result, changed=result.model != info.model)
    pass_gate(result)


def cancel(job: flags.JobId, server: flags.Server = None, as_json: flags.Json = False) -> None:
    """Cancel a job, and print its status. One that has ended stays as it is."""
    from secateur_app.cli import remote

    with remote.connect(server) as client:
        info = client.cancel(job)
    show_json(info) if as_json else show(info.status)


def with_architecture(architecture: str | None, settings: list[str] | None) -> list[str]:
    named = [f"model.architecture={json.dumps(architecture)}"] if architecture else []
    return [*(settings or ()), *named]


def _as_settings(
    settings: list[str] | None, metric: str | None, require: list[str] | None
) -> list[str]:
    for limit in require or ():
        if "=" not in limit:
            raise InvalidRequestError(f"--require {limit}: write NAME=LIMIT, such as max_drop=0.01")
    limits = [f"require.{limit}" for limit in require or ()]
    return [*(settings or ()), *[f"metric={metric}"] * bool(metric), *limits]


def _invocation(
    model: str | None,
    architecture: str | None,
    dataset: str | None,
    speedup: float | None,
    max_drop: float | None,
    budget: list[str] | None,
    file: Path | None,
    settings: list[str] | None,
) -> "Invocation":
    from secateur_app.cli.plan import Invocation, sources
    from secateur_app.cli.recipes import compose, goal_of

    goal = goal_of(speedup, max_drop, budget or ())
    settings = with_architecture(architecture, settings)
    composed = partial(compose, file, goal, settings, has_dataset=dataset is not None)
    # With no data, what a job can do depends on a model that has yet to be read.
    with suppress(InvalidRequestError):  # then it is no job for a language model
        recipe = composed(generates=True)
        given, data = sources(model, dataset, recipe)
        if given and given.may_generate and not data and any(s.needs_data for s in recipe.steps):
            return Invocation(recipe, given, None, composed)
    recipe = composed()
    return Invocation(recipe, *sources(model, dataset, recipe))
