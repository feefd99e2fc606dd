"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_INPUTS, _GOAL = "Inputs", "Goal"

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="FILE",
        help="A checkpoint, .pt2, .onnx or Hugging Face folder; hf:NAME or timm:NAME; or an id.",
        rich_help_panel=_INPUTS,
    ),
]
Architecture = Annotated[
    str | None,
    typer.Option(
        "--architecture",
        "-a",
        metavar="NAME",
        help="What a checkpoint of weights alone belongs to, such as torchvision:resnet18.",
        rich_help_panel=_INPUTS,
    ),
]
Dataset = Annotated[
    str | None,
    typer.Option(
        "--dataset",
        "-d",
        metavar="PATH",
        help="A folder or an archive, a table, a file of texts, an .npz, or an id.",
        rich_help_panel=_INPUTS,
    ),
]
Speedup = Annotated[
    float | None,
    typer.Option(metavar="TIMES", help="Make it this many times as fast.", rich_help_panel=_GOAL),
]
MaxDrop = Annotated[
    float | None,
    typer.Option(
        metavar="FRACTION",
        help="Make it as fast as this loss of accuracy allows; 0.01 is one point.",
        rich_help_panel=_GOAL,
    ),
]
Metric = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="What --max-drop and the report go by, such as f1 or auroc.",
        rich_help_panel=_GOAL,
    ),
]
Budget = Annotated[
    list[str] | None,
    typer.Option(
        metavar="UNIT=LIMIT",
        help="What may remain, such as macs=0.5, size_mb=90 or latency_ms=3. Repeatable.",
        rich_help_panel=_GOAL,
    ),
]
Require = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=LIMIT",
        help="Accept the result only within max_drop=0.01, speedup=1.5 or size_mb=20. Repeatable.",
        rich_help_panel=_GOAL,
    ),
]
Recipe = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Steps and options, or a plan.json.", rich_help_panel=_GOAL),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="FIELD=VALUE",
        help="Any field of a recipe, such as model.mean=[0.5] or steps.0.minutes=30. Repeatable.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option("--out", "-o", metavar="DIR", help="Where files go.", show_default="secateur-out"),
]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="The service. Its key, if it needs one, is read from $SECATEUR_API_KEY.",
        show_default="$SECATEUR_URL, or http://127.0.0.1:8000",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
