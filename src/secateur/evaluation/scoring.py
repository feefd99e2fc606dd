"""One pass of a model over a split, scored on the labels and against a reference model."""

import math
import pickle
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import WeakKeyDictionary

import torch

from secateur.data.batch import Batch
from secateur.data.split import Split
from secateur.evaluation.inference import Predictor
from secateur.memory import reusing_memory
from secateur.model import quantization
from secateur.model.graph import leaves, map_leaves
from secateur.model.module import SHAPE_BATCH, Model
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Reporter
from secateur.tasks import task_of
from secateur.tasks.base import Predictions
from secateur.tasks.metric import Metric
from secateur.tasks.outputs import AnyOutputs, Fidelity
from secateur.tasks.user_metric import UserMetric

_MOST_ANSWERS = 2**24
_RESIDENT_BYTES, _MOST_KEPT_BYTES = 2**24, 2**31  # of a reference's outputs; the rest is on disk


class Scorer:
    """A split's metrics, each given the labels or a reference's answers, as it needs."""

    def __init__(self, split: Split, *, headline_only: bool = False) -> None:
        self.task = task = task_of(split.card).for_split(split)
        wanted, labelled = split.objective.metric, split.labelled
        usable = labelled and split.suits_task
        offered = task.metrics_for(split)
        own = [m for m in offered if m.needs_labels and usable]
        self._on_labels = {metric.name: metric for metric in own}
        free = task.label_free_metric()
        others = (m for m in offered if not m.needs_labels)
        self._on_reference = {m.name: m for m in (free, *others) if m.name not in self._on_labels}
        if callable(wanted):
            metric: Metric = UserMetric(wanted)
            (self._on_labels if labelled else self._on_reference)[wanted := metric.name] = metric
        default = offered[0].name
        name = wanted or (default if default in self._on_labels else free.name)
        if name not in self.metrics:
            raise _refusal(name, split, [*self.metrics], [m.name for m in offered])
        self._named = wanted is not None
        self.headline = self.metrics[name]
        self.against_input = name in self._on_reference and self.headline.is_agreement
        for table in (self._on_labels, self._on_reference) if headline_only else ():
            for other in table.keys() - {name}:
                del table[other]

    @property
    def metrics(self) -> dict[str, Metric]:
        return self._on_labels | self._on_reference

    def telling(self) -> Metric:
        """The headline; or if that is the default and is at chance, a metric that shows skill.

        A reranker's logits have no R² on its grades, and yet rank them well.
        """
        usual = self.headline
        if self._named or self.against_input or not (usual.counted and usual.at_chance):
            return usual
        rated = (m for m in self._on_labels.values() if m.chance() is not None)
        return next((m for m in rated if math.isfinite(m.score) and not m.at_chance), usual)

    def add(self, output: Any, reference: Any, batch: Batch) -> None:
        for metric in self._on_labels.values():
            metric.add(output, batch)
        if self._on_reference and reference is not None:
            batch = replace(batch, labels=self.task.as_labels(reference, batch))
            for metric in self._on_reference.values():
                metric.add(output, batch)


@dataclass(frozen=True)
class _Known:
    weights: tuple[int, int]
    """Checksums of the model and of its reference."""
    evaluation: Predictions
    outputs: "_Outputs | None"


# A job needs its input model's pass several times: before, in a search, and as the reference.
_known: WeakKeyDictionary[Split, WeakKeyDictionary[Model, _Known]] = WeakKeyDictionary()


def evaluation_of(
    model: Model, split: Split, device: torch.device, span: Span, reference: Model | None = None
) -> Predictions:
    """Run a model over a split, unless it has been run there with these very weights."""
    known = _known.setdefault(split, WeakKeyDictionary())
    reference = model if reference is None else reference
    weights = checksum(model), checksum(reference)
    if model in known and known[model].weights == weights:
        return known[model].evaluation
    references = None if reference is model else _outputs_of(reference, split, device, span)
    kept = (
        _Outputs()
        if reference is model and _bytes(model) * len(split) <= _MOST_KEPT_BYTES
        else None
    )
    scorer, fidelity, answers, expected = Scorer(split), Fidelity(), [], []
    task = scorer.task
    with reusing_memory():
        for batch, output in Predictor(model, device).sweep(split, span):
            theirs = output if references is None else next(references)
            scorer.add(output, theirs, batch)
            flat = AnyOutputs(split.card).as_labels(theirs, batch)
            fidelity.add(output, replace(batch, labels=flat))
            if scorer.headline.name == "agreement":
                expected.append(task.expected_drop(output, theirs, batch).cpu())
            if kept:
                kept.add(output)
            if (decided := task.answers(output, batch)) is not None:
                decided = decided.reshape(len(batch), -1)
                stride = math.ceil(len(split) * decided.shape[1] / _MOST_ANSWERS)
                answers.append(decided[:, ::stride].int().cpu())
    headline = scorer.telling() if reference is model else known[reference].evaluation.metric
    evaluation = Predictions(
        scorer.metrics[headline.name],
        scorer.metrics,
        scorer.against_input,
        fidelity,
        float(torch.cat(expected).mean()) if expected else None,
        torch.cat(answers) if answers else None,
    )
    known[model] = _Known(weights, evaluation, kept)
    return evaluation


def checksum(model: Model) -> int:
    return quantization.checksum(model.state_dict().values())


class _Outputs:
    """A model's output for each batch of a pass."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_RESIDENT_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []

    def add(self, output: Any) -> None:
        self._starts.append(self._file.tell())
        pickle.dump(
            map_leaves(lambda x: x if x is None else x.numpy(force=True), output), self._file
        )

    def read(self, device: torch.device) -> Iterator[Any]:
        for start in self._starts:
            self._file.seek(start)
            arrays = pickle.load(self._file)  # our own file
            yield map_leaves(lambda x: x if x is None else torch.from_numpy(x).to(device), arrays)


def _outputs_of(model: Model, split: Split, device: torch.device, span: Span) -> Iterator[Any]:
    evaluation_of(model, split, device, span)
    if kept := _known[split][model].outputs:
        return kept.read(device)
    return (output for _, output in Predictor(model, device).sweep(split, Span(Reporter())))


def _bytes(model: Model) -> int:
    """Of one sample's outputs."""
    return sum(x.nbytes for x in leaves(model.shapes[model.graph.outputs])) // SHAPE_BATCH


def _refusal(
    name: str, split: Split, usable: list[str], with_labels: list[str]
) -> InvalidRequestError:
    cause = (
        f"needs labels, and the {split.name} split has none that suit it"
        if name in (*with_labels, *split.card.task_info.metrics)
        else f"is no metric of this model's task, {split.card.task or 'outputs'}"
    )
    return InvalidRequestError(f"metric: {name} {cause}; choose from {', '.join(usable)}")
