"""Gathering what a page shows of a model, of a dataset, and of the difference a job made."""

from secateur.context import Context
from secateur.cost.macs import node_macs
from secateur.data.dataset import Dataset
from secateur.data.modalities import modality_of
from secateur.evaluation.inference import Predictor
from secateur.evaluation.scoring import evaluation_of
from secateur.model.graph import Value, leaves
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.previews import Layer, Previews
from secateur.tasks import task_of
from secateur.tasks.base import Side


def of_model(model: Model) -> Previews:
    return Previews(card=model.card, layers=_layers(model))


def of_dataset(dataset: Dataset) -> Previews:
    return modality_of(next(iter(dataset.splits.values()))).preview(dataset)


def with_samples(previews: Previews, made: Dataset | None) -> Previews:
    """Also some images of the dataset that a job made, if it made one."""
    return previews.model_copy(update={"strips": of_dataset(made).strips if made else ()})


def of_change(model: Model, context: Context) -> Previews:
    """`model` against the job's input. Both have been scored, so no pass is made again."""
    source = context.source
    previews = of_model(model).model_copy(update={"layers_before": _layers(source)})
    if context.feed is None:
        return previews
    split, span = context.feed.report, Span(context.reporter, "scoring", 1, 1)

    def side(each: Model) -> Side:
        evaluation = evaluation_of(each, split, context.device, span, source)
        return Side(evaluation, lambda batch: Predictor(each, context.device)(batch))

    return previews.model_copy(
        update=task_of(split.card).previews(side(source), side(model), split)
    )


def _layers(model: Model) -> tuple[Layer, ...]:
    owned, found = model.layers(), dict[str, Layer]()
    for call, macs in node_macs(model).items():
        node = model.graph.by_name[call]
        if (name := model.layer_of(node)) in owned:
            found[name] = Layer(
                name=name,
                kind=node.kind,
                width=next(leaves(model.shapes[Value(call)])).shape[
                    1 if node.kind in CONVOLUTIONS else -1
                ],
                params=sum(model.tensor(key).numel() for key in owned[name]),
                macs=macs + (found[name].macs if name in found else 0),
            )
    return tuple(found.values())
