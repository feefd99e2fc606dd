"""The table of tasks, with the facts about each that processes without torch need."""

from dataclasses import dataclass
from typing import Annotated

from secateur.spec.base import one_of


@dataclass(frozen=True)
class TaskInfo:
    implementation: str
    """Its `tasks.base.Task` class, as `module:name`."""
    labels: tuple[str, ...] = ()
    """The `task` of each kind of dataset whose labels it can use, its own kind first."""
    learns: bool = True
    """Whether it has a loss on those labels, and does not only score by them."""
    numeric: bool = False
    """Whether labels are quantities, which a flip or a crop of the input could falsify."""
    dense: bool = False
    """Whether outputs and labels are maps over the image, which is then never centre-cropped."""
    decoding: str = ""
    """Python that reads an answer from `outputs`, for the report's deployment code.

    `THRESHOLD` stands for 0, or for 0.5 where the model ends in a sigmoid.
    """
    decided: str = ""
    """The same for a model that returns its decision, and not scores."""
    answer: str = ""
    """The variable in which both leave what `Task.decide` gives."""
    naming: str = ""
    """An expression for that answer in words, given a list of `classes`."""


TASKS = {
    "classification": TaskInfo(
        "secateur.tasks.classification:Classification",
        labels=("classification",),
        decoding="label = outputs[0].argmax()",
        decided="label = int(outputs.flat[0])",
        answer="label",
        naming="classes[label]",
    ),
    "binary": TaskInfo(
        "secateur.tasks.classification:Binary",
        labels=("classification",),
        decoding="label = int(outputs.item() > THRESHOLD)",
        decided="label = int(outputs.item())",
        answer="label",
        naming="classes[label]",
    ),
    "multilabel": TaskInfo(
        "secateur.tasks.multilabel:Multilabel",
        labels=("multilabel", "classification"),
        decoding="flags = outputs[0].ravel() > THRESHOLD",
        decided="flags = outputs[0].ravel() > 0",
        answer="flags",
        naming="[classes[i] for i in np.flatnonzero(flags)]",
    ),
    "embedding": TaskInfo(
        "secateur.tasks.embedding:Embedding",
        labels=("classification",),
        learns=False,
        decoding="embedding = outputs[0].ravel() / np.linalg.norm(outputs[0])",
    ),
    "regression": TaskInfo(
        "secateur.tasks.regression:Regression",
        labels=("regression", "classification", "multilabel"),
        numeric=True,
        decoding="print(outputs[0])",
    ),
    "segmentation": TaskInfo(
        "secateur.tasks.segmentation:Segmentation",
        labels=("segmentation",),
        dense=True,
        decoding="maps = outputs[0]\n"
        "mask = maps.argmax(0) if len(maps) > 1 else maps[0] > THRESHOLD",
        decided="mask = outputs[0].squeeze()",
        answer="mask",
    ),
    "image": TaskInfo(
        "secateur.tasks.image:ImageToImage",
        labels=("image",),
        numeric=True,
        dense=True,
        decoding="# For outputs from 0 to 1:\n"
        "pixels = np.uint8(255 * outputs[0].clip(0, 1) + 0.5).transpose(1, 2, 0)",
    ),
    "detection": TaskInfo(
        "secateur.tasks.detection.task:Detection", labels=("detection",), learns=False, dense=True
    ),
    "outputs": TaskInfo("secateur.tasks.outputs:AnyOutputs", learns=False),
}
"""A model with no stated task gets the first that is plausible for it."""

Task = Annotated[str, *one_of(TASKS)]
