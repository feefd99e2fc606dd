"""The table of tasks, with the facts about each that processes without torch need."""

from dataclasses import dataclass
from typing import Annotated

from secateur.spec.base import one_of


@dataclass(frozen=True)
class TaskInfo:
    implementation: str
    """Its `tasks.base.Task` class, as `module:name`."""
    labels: str | None = None
    """The `task` of the datasets whose labels it learns from. None where it takes no labels."""
    dense: bool = False
    """Whether outputs and labels are maps over the image, which is then never centre-cropped."""
    decoding: str = ""
    """Python that reads an answer from `outputs`, for the report's deployment code."""


TASKS = {
    "classification": TaskInfo(
        "secateur.tasks.classification:Classification",
        labels="classification",
        decoding="print(outputs[0].argmax())",
    ),
    "segmentation": TaskInfo(
        "secateur.tasks.segmentation:Segmentation",
        labels="segmentation",
        dense=True,
        decoding="mask = outputs[0].argmax(0)",
    ),
    "outputs": TaskInfo("secateur.tasks.outputs:Outputs"),
}
"""A model with no stated task gets the first that fits it."""

Task = Annotated[str, *one_of(TASKS)]
