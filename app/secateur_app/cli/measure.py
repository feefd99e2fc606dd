"""The command that times models on the device that it runs on."""

from pathlib import Path
from typing import Annotated

import typer

from secateur_app.cli import flags

_JOB = "the job's target"


def measure(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="WHAT...",
            help="A model's id, to profile it; a job's id, to time its samples or its result; "
            "or .onnx files and folders of them.",
        ),
    ],
    dataset: Annotated[
        str | None,
        typer.Option("--dataset", "-d", metavar="ID", help="The data to reach the goal with."),
    ] = None,
    speedup: flags.Speedup = None,
    budget: flags.Budget = None,
    batch: Annotated[int | None, typer.Option(help="Inputs in a call.", show_default=_JOB)] = None,
    threads: Annotated[int | None, typer.Option(show_default=_JOB)] = None,
    length: Annotated[int | None, typer.Option(help="Tokens.", show_default=_JOB)] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Write the readings here, as a step."),
    ] = None,
    server: flags.Server = None,
    as_json: flags.Json = False,
) -> None:
    """Time models in ONNX Runtime on this device. With a goal, also have one made for it.

    For example: secateur measure MODEL --dataset DATASET --speedup 2
    """
    from secateur_app.cli.device import Request, serve
    from secateur_app.cli.recipes import goal_of

    given = {"batch": batch, "threads": threads, "length": length}
    target = {name: value for name, value in given.items() if value is not None}
    goal = goal_of(speedup, None, budget or ())
    serve(Request(sources, goal, dataset, target, out, server), as_json=as_json)
