"""Checking by the labels whether a model with no `mean` and `std` takes pixels as they are."""

from dataclasses import replace
from typing import NamedTuple

from secateur.context import Context
from secateur.data.split import Split
from secateur.evaluation.inference import Predictor, positions
from secateur.evaluation.scoring import Scorer
from secateur.span import Span
from secateur.tasks.metric import Metric

_FEWEST, _MOST, _MOST_PIXELS = 32, 128, 2**21


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


_USUAL = (
    Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
    Normalisation((0.5,), (0.5,)),  # from -1 to 1
    Normalisation((0.1307,), (0.3081,)),  # MNIST's
    Normalisation((0.0,), (0.003922,)),  # from 0 to 255
)


def better_normalisation(context: Context) -> Normalisation | None:
    """The usual one that the job's input scores best with, if that is clearly better than none."""
    card, predictor = context.source.card, Predictor(context.source, context.device)
    count = max(_FEWEST, min(_MOST, _MOST_PIXELS // positions(card)))
    few, channels = context.data.report.subset(count, context.seed), card.input_size[0]

    def scored(split: Split) -> Metric:
        scorer = Scorer(split, headline_only=True)
        for batch, output in predictor.sweep(split, Span(context.reporter, "scoring", 1, 1)):
            scorer.add(output, None, batch)
        return scorer.headline

    plain, gains = scored(few), {}
    for usual in _USUAL if plain.counted else ():
        if len(usual.mean) in (1, channels):
            other = scored(replace(few, card=few.card.model_copy(update=usual._asdict())))
            if (gain := other.drop(plain)) > 0 and other.drop_interval(plain, 0.95)[0] > 0:
                gains[usual] = gain
    return max(gains, key=gains.__getitem__, default=None)
