"""Binding a job's model to its dataset, each of which may settle what the other leaves open."""

from copy import deepcopy

import numpy as np

from secateur.data.dataset import Dataset
from secateur.data.feed import Feed
from secateur.data.objective import Objective
from secateur.model.module import Model
from secateur.model.readout import with_scores
from secateur.quantize.int8 import with_quantization
from secateur.spec.errors import InvalidRequestError
from secateur.spec.jobs import Job
from secateur.spec.models import Card
from secateur.spec.speed import Target
from secateur.tasks import settle_task

_SHORTEST = 3  # tokens; exporting treats lengths of one and two as special


def bind(
    model: Model, dataset: Dataset | None, job: Job, objective: Objective
) -> tuple[Model, Feed | None]:
    """A float copy of the model `with_scores`, with its task and length settled, and its feed."""
    model, feed = deepcopy(model).cpu().eval(), None
    model.quantization = None
    card = model.card if dataset is None else settle_task(model, dataset.summary)
    model = with_scores(model)
    if dataset is not None:
        feed = Feed(dataset, card, job.seed, objective)
        model.card = feed.card
    lengths = feed.report.lengths if feed else None
    length = job.target.length or (None if lengths is None else int(np.median(lengths)))
    card = _at_length(model.card, max(length, _SHORTEST)) if length else model.card
    if card == model.card:
        return model, feed
    model = Model(model.graph, model.tensors(), card, model.masks, model.origin)
    return model, feed and Feed(feed.dataset, card, job.seed, objective)


def otherwise_deployed(given: Model, source: Model, target: Target) -> Model:
    """What a result is compared with: `source`, with the quantised form that `bind` took off."""
    form = given.quantization and with_scores(given).quantization
    return (
        with_quantization(source, form) if form and form.precision in target.precisions else source
    )


def _at_length(card: Card, length: int) -> Card:
    if "sequence" not in card.dims:
        raise InvalidRequestError("target.length: the model has no free length; leave it out")
    main = card.signature[card.main_input]
    size = card.shape_of(main, 1, sequence=length)[1:]
    return card.model_copy(update={"dims": card.dims | {"sequence": length}, "input_size": size})
