"""The table of tasks, with the facts about each that processes without torch need."""

from dataclasses import dataclass
from typing import Annotated

from secateur.spec.base import one_of
from secateur.spec.text import LONGEST_ANSWER


@dataclass(frozen=True)
class TaskInfo:
    implementation: str
    """Its `tasks.base.Task` class, as `module:name`."""
    labels: tuple[str, ...] = ()
    """The `task` of each kind of dataset whose labels it can use, its own kind first."""
    metrics: tuple[str, ...] = ()
    """Every metric that a job may name for it, with some data; the default first."""
    unlabelled: tuple[str, ...] = ()
    """Those of them that need no labels; the default first."""
    generates: bool = False
    """Whether its models write text. They have no graph and no `Task`; `language` scores them."""
    learns: bool = True
    """Whether it has a loss on those labels, and does not only score by them."""
    numeric: bool = False
    """Whether labels are quantities, which a flip or a crop of the input could falsify."""
    dense: bool = False
    """Whether outputs and labels are maps over the image, which is then never centre-cropped."""
    encoder: str = "secateur.data.texts:encode"
    """The function, as `module:name`, that makes a model's rows of `Texts`, given its card."""
    windowed: bool = False
    """Whether a long text is read whole, in windows, and not cut."""
    sample: str | tuple[str, str] = "A fine film."
    """The text, or the pair, that the report's code shows."""
    all_outputs: bool = False
    """Whether that code keeps every output in `outputs`, and not only the main one."""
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


_RANKING = "ndcg", "mrr", "recall"
_LANGUAGE = "perplexity", "token_accuracy", "kl", "agreement"
_NEIGHBOURS = "neighbours", "cosine", "neighbours_old_index"
_FIRST_TOKENS = """\
tags = {}  # by each word's place. A word has the tag of its first token
for window, best in zip(batch, outputs.argmax(2).tolist()):
    for word, tag in zip(window.word_ids, best):
        if word is not None:
            tags.setdefault(word, tag)"""
_BEST_SPAN = f"""\
inside = np.array([[part == 1 for part in window.sequence_ids] for window in batch])
starts, ends = np.where(inside, outputs[0], -np.inf), np.where(inside, outputs[1], -np.inf)
short = np.tri(ends.shape[1], k={LONGEST_ANSWER - 1}) > np.tri(ends.shape[1], k=-1)
scores = np.where(short, starts[:, :, None] + ends[:, None], -np.inf)
window, first, last = np.unravel_index(scores.argmax(), scores.shape)
answer = context[batch[window].offsets[first][0] : batch[window].offsets[last][1]].strip()
none = (outputs[0] + outputs[1])[:, 0].min() > scores.max()  # where a question may have none
print(answer)"""

TASKS = {
    "classification": TaskInfo(
        "secateur.tasks.classification:Classification",
        labels=("classification",),
        metrics=("top1", "top5", "f1", "balanced_accuracy", "auroc", "agreement"),
        unlabelled=("agreement",),
        decoding="label = outputs[0].argmax()",
        decided="label = int(outputs.flat[0])",
        answer="label",
        naming="classes[label]",
    ),
    "binary": TaskInfo(
        "secateur.tasks.classification:Binary",
        labels=("classification",),
        metrics=("top1", "auroc", "f1", "balanced_accuracy", "agreement"),
        unlabelled=("agreement",),
        decoding="label = int(outputs.item() > THRESHOLD)",
        decided="label = int(outputs.item())",
        answer="label",
        naming="classes[label]",
    ),
    "multilabel": TaskInfo(
        "secateur.tasks.multilabel:Multilabel",
        labels=("multilabel", "classification"),
        metrics=("map", "f1", "auroc"),
        unlabelled=("f1",),
        decoding="flags = outputs[0].ravel() > THRESHOLD",
        decided="flags = outputs[0].ravel() > 0",
        answer="flags",
        naming="[classes[i] for i in np.flatnonzero(flags)]",
    ),
    "embedding": TaskInfo(
        "secateur.tasks.embedding:Embedding",
        labels=("classification", "reranking"),
        metrics=(*_NEIGHBOURS, "knn", "spearman", *_RANKING, "ndcg_old_index"),
        unlabelled=_NEIGHBOURS,
        learns=False,
        encoder="secateur.data.retrieval:for_embedder",
        decoding="embedding = outputs[0].ravel() / np.linalg.norm(outputs[0])",
    ),
    "regression": TaskInfo(
        "secateur.tasks.regression:Regression",
        labels=("regression", "classification", "multilabel"),
        metrics=("r2", "mae", "spearman", "auroc"),
        unlabelled=("r2",),
        numeric=True,
        decoding="print(outputs[0])",
    ),
    "segmentation": TaskInfo(
        "secateur.tasks.segmentation:Segmentation",
        labels=("segmentation",),
        metrics=("miou",),
        unlabelled=("miou",),
        dense=True,
        decoding="maps = outputs[0]\n"
        "mask = maps.argmax(0) if len(maps) > 1 else maps[0] > THRESHOLD",
        decided="mask = outputs[0].squeeze()",
        answer="mask",
    ),
    "image": TaskInfo(
        "secateur.tasks.image:ImageToImage",
        labels=("image",),
        metrics=("psnr",),
        unlabelled=("psnr",),
        numeric=True,
        dense=True,
        decoding="# For outputs from 0 to 1:\n"
        "pixels = np.uint8(255 * outputs[0].clip(0, 1) + 0.5).transpose(1, 2, 0)",
    ),
    "detection": TaskInfo(
        "secateur.tasks.detection.task:Detection",
        labels=("detection",),
        metrics=("ap", "ap50"),
        unlabelled=("ap",),
        learns=False,
        dense=True,
        all_outputs=True,
    ),
    "reranking": TaskInfo(
        "secateur.tasks.reranking:Reranking",
        labels=("reranking", "regression", "classification"),
        metrics=(*_RANKING, "spearman", "auroc"),
        unlabelled=("spearman",),
        numeric=True,
        encoder="secateur.data.retrieval:for_reranker",
        sample=("What do bees eat?", "Bees live on nectar and pollen."),
        decoding="scores = outputs[:, -1] - outputs[:, :-1].sum(1)  # the highest goes first",
    ),
    "token_classification": TaskInfo(
        "secateur.tasks.token_classification:TokenClassification",
        labels=("token_classification",),
        metrics=("entity_f1", "fidelity"),
        unlabelled=("entity_f1", "fidelity"),
        encoder="secateur.data.tagging:encode",
        windowed=True,
        sample="Ada Lovelace lived in London.",
        decoding=_FIRST_TOKENS,
        answer="tags",
        naming="[classes[tag] for tag in tags.values()]",
    ),
    "question_answering": TaskInfo(
        "secateur.tasks.question_answering:QuestionAnswering",
        labels=("question_answering",),
        metrics=("answer_f1", "exact_match", "fidelity"),
        unlabelled=("answer_f1", "fidelity"),
        encoder="secateur.data.questions:encode",
        windowed=True,
        sample=("What do bees eat?", "Bees live on nectar and pollen."),
        all_outputs=True,
        decoding=_BEST_SPAN,
    ),
    "language_modeling": TaskInfo(
        "", metrics=_LANGUAGE, unlabelled=_LANGUAGE, generates=True, learns=False
    ),
    "outputs": TaskInfo(
        "secateur.tasks.outputs:AnyOutputs",
        metrics=("fidelity",),
        unlabelled=("fidelity",),
        learns=False,
    ),
}
"""A model with no stated task gets the first that is plausible for it."""

Task = Annotated[str, *one_of(TASKS)]
