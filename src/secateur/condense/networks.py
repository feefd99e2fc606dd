"""Building, probing and training the short-lived networks that condensation uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from secateur.architectures import catalog
from secateur.condense.originals import RealImages
from secateur.context import Context
from secateur.data.feed import Feed
from secateur.data.image_shape import convert
from secateur.data.samples import Samples
from secateur.evaluation.inference import positions
from secateur.loading.models import load_model
from secateur.model.graph import main_output
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Reporter
from secateur.spec.models import Card
from secateur.spec.training import Train
from secateur.train.learner import Mode
from secateur.train.plan import Hook, plan_training
from secateur.train.steps import fit
from secateur.train.tuning import choose_mode


def initialized(architecture: str, card: Card, seed: int) -> Model:
    """A network for the card's images and classes, with the random weights of this seed."""
    model = deepcopy(_captured(architecture, card.input_size, card.num_classes))
    model.load_state_dict(_build(architecture, card, seed).state_dict(), strict=False)
    model.card = card.model_copy(update={"architecture": architecture})
    return model


@torch.no_grad()
def check_architecture(architecture: str, card: Card) -> None:
    """Refuse an architecture that cannot classify the card's images, without capturing it."""
    module = _build(architecture, card, 0)
    try:
        logits = main_output(module(torch.zeros(1, *card.input_size)))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InvalidRequestError(
            f"architecture: {architecture} is too deep for images of {list(card.input_size)}, or "
            f"cannot take them ({error!s:.120}); name a shallower one, or raise `image_size`"
        ) from None
    if logits.ndim != 2:
        raise InvalidRequestError(f"architecture: {architecture} is not a classifier; name one")


def features_and_logits(model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
    """Features (N, D) and logits. Features are the last layer's input, if it is a module."""
    head = dict(model.named_modules()).get(list(model.layers())[-1], model)
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model.logits(images)
    return (seen[-1] if seen and head is not model else logits).flatten(1).float(), logits.float()


def batch_norms(model: Model) -> list[nn.modules.batchnorm._BatchNorm]:
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


@torch.no_grad()
def fix_statistics(model: Model, originals: RealImages, random: np.random.Generator) -> None:
    """Set batch-norm statistics from real images, since the synthetic ones are too few."""
    if not (norms := batch_norms(model)):
        return
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None  # the plain mean over batches
    labels = range(len(originals.members))
    chosen = random.permutation(np.concatenate([originals.choose(n, 16, random) for n in labels]))
    for part in np.array_split(chosen[:1024], -(-len(chosen[:1024]) // 256)):
        model(convert(originals.read(part), originals.card, model.card))
    for norm in norms:
        norm.eval()


def chunk_size(card: Card, device: torch.device) -> int:
    """The batch size of one forward pass: on a CPU, small enough to stay in cache."""
    return max(1, (2**15 if device.type == "cpu" else 2**21) // positions(card))


def fastest_mode(model: Model, originals: RealImages, steps: int, reporter: Reporter) -> Mode:
    """The memory layout and precision that training would choose for this many steps."""
    size = max(2, chunk_size(originals.card, originals.device))
    context = Context(source=model, feed=originals.feed, device=originals.device)
    options = Train(batch_size=size)
    plan = plan_training(
        model, options, context, teacher=None, teacher_weight=0, hook=Hook(), damage=None
    )
    plan = replace(plan, iterations=steps)
    mode = choose_mode(model, plan, originals.device, Span(reporter, "timing"))
    return replace(mode, precision="float32") if mode.precision == "float16" else mode


def train_network(
    architecture: str,
    samples: Samples,
    options: Train,
    originals: RealImages,
    seed: int,
    reporter: Reporter,
) -> Model:
    """A fresh network trained on all of `samples`, with no holdout to steer it."""
    model, real = initialized(architecture, originals.card, seed), originals.feed
    splits = {"train": samples, "val": samples.take(np.arange(0)), "test": real.report.samples}
    feed = Feed(replace(real.dataset, splits=splits), model.card, seed)
    context = Context(
        source=model, feed=feed, seed=seed, device=originals.device, reporter=reporter
    )
    return fit(model, options, context)[0]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's own generators, which initialisation and dropout use, and restore them after."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def _build(architecture: str, card: Card, seed: int) -> nn.Module:
    with seeded(seed, torch.device("cpu")):
        variant = catalog.Variant(card.input_size, card.num_classes or 0)
        return catalog.find(architecture).build(variant)


@lru_cache(maxsize=2)
def _captured(architecture: str, input_size: tuple[int, ...], classes: int | None) -> Model:
    return load_model(architecture=architecture, input_size=input_size, num_classes=classes)
