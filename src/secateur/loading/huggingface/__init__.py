"""Hugging Face models: by name, or as `save_pretrained` wrote them.

Their files are data. Only classes that `transformers` itself has are built, from a configuration
that names no code, and weights go through our own readers.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

from secateur.formats.checkpoints import Checkpoint
from secateur.loading.huggingface import text, vision
from secateur.loading.huggingface.kept import kept_from_files
from secateur.loading.huggingface.networks import build_network, read_blueprint
from secateur.loading.huggingface.preprocessing import image_card
from secateur.loading.huggingface.repository import (
    ADAPTER_CONFIG,
    CONFIG,
    AdapterRepository,
    HubRepository,
    Repository,
    is_saved_model,
    saved,
)
from secateur.loading.huggingface.weights import State, has_weights, read_checkpoint, read_weights
from secateur.spec.errors import InvalidModelError, SecateurError
from secateur.spec.models import Card, ModelOptions
from secateur.tracing.signature import Example

__all__ = [
    "PREFIX",
    "calling_transformers",
    "export_card",
    "from_hub",
    "from_saved",
    "is_saved_model",
]

PREFIX = "hf:"

Built = tuple[nn.Module, Example, Card]


def from_saved(path: Path, options: ModelOptions) -> Built:
    """The model in a folder, a zip or a tar."""
    with saved(path) as repository:
        if repository.find(ADAPTER_CONFIG) and not has_weights(repository):
            repository = _over_its_base(repository, options)
        return _build(repository, options, partial(read_weights, repository), adapted=True)


def from_hub(options: ModelOptions, checkpoint: Checkpoint | None) -> Built:
    """The named model, with its published weights, a checkpoint's, or random ones."""
    assert options.architecture
    repository = HubRepository(options.architecture.removeprefix(PREFIX))
    if checkpoint is not None:
        return _build(
            repository, options, partial(read_checkpoint, checkpoint, options.weights_key)
        )
    weights = partial(read_weights, repository) if options.pretrained else None
    try:
        return _build(repository, options, weights, adapted=options.pretrained)
    except InvalidModelError as error:
        raise InvalidModelError(f"{options.architecture}: {error}") from error.__cause__


def export_card(path: Path, options: ModelOptions) -> Card | None:
    """What the files beside an image model's ONNX export, in its folder or zip, say of it."""
    with ExitStack() as stack:
        try:
            repository = stack.enter_context(saved(path))
            if not (repository.json(CONFIG) or {}).get("model_type"):
                return None
            stack.enter_context(calling_transformers())
            blueprint = read_blueprint(repository, ModelOptions())
        except InvalidModelError:  # an export needs none of these files
            return None
        if blueprint.takes_text:
            return None
        card = image_card(repository, blueprint.config, options, dense=blueprint.dense)
    return card.model_copy(
        update={"task": blueprint.head and blueprint.task, "classes": blueprint.classes}
    )


def _over_its_base(adapter: Repository, options: ModelOptions) -> Repository:
    """The user names the base, since an uploaded file must not choose what is downloaded."""
    if not (options.architecture or "").startswith(PREFIX):
        settings = adapter.json(ADAPTER_CONFIG)
        base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
        raise InvalidModelError(
            f"it holds only a PEFT adapter, and not the weights of its base ({base!s:.100}); name "
            "that too, as architecture='hf:ORG/NAME', or merge the two with peft's "
            "merge_and_unload() and save that with save_pretrained"
        )
    return AdapterRepository(adapter, HubRepository(str(options.architecture).removeprefix(PREFIX)))


def _build(
    repository: Repository,
    options: ModelOptions,
    weights: Callable[[], State] | None,
    *,
    adapted: bool = False,
) -> Built:
    """With `adapted`, an adapter in the repository belongs to the weights."""
    with calling_transformers():
        # The small files come first, so that a refusal never waits for the weights' download.
        blueprint = read_blueprint(repository, options)
        modality = text.TextModel if blueprint.takes_text else vision.VisionModel
        interface = modality(repository, blueprint, options)
        adapter = repository if adapted and repository.find(ADAPTER_CONFIG) else None
        network, notes = build_network(blueprint, weights and weights(), adapter)
        inputs, card = interface.attach(network)
        kept = kept_from_files(repository, network)
    card = card.with_notes(notes).model_copy(
        update={
            "architecture": options.architecture or PREFIX + type(network).__name__,
            "task": blueprint.task,
            "classes": blueprint.classes,
            "pretrained": kept,
            "weights": "given" if weights else "random",
        }
    )
    return network, Example.of(network, inputs), card


@contextmanager
def calling_transformers() -> Iterator[None]:
    """Seeds new weights, silences the library's log, and makes its errors the user's."""
    from transformers.utils import logging  # here, as everywhere, because it takes seconds

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except SecateurError:
        raise
    except Exception as error:  # a malformed configuration may raise anything
        raise InvalidModelError(
            f"transformers cannot build it ({' '.join(str(error).split()):.300}); load it there, "
            "and save it again with save_pretrained"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
