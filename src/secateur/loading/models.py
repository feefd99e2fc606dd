"""The two ways in: `capture` for a live module, and `load_model` for a file or a name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import secateur.runtimes.export  # noqa: F401 (it installs Model.writer)
from secateur.architectures import catalog, detectors
from secateur.formats.checkpoints import (
    Checkpoint,
    open_old_checkpoint,
    open_safetensors,
    open_zip_checkpoint,
)
from secateur.formats.programs import read_program
from secateur.formats.sniffing import Kind, sniff
from secateur.formats.storage import METADATA_KEY, read_model
from secateur.formats.weights import fill, listing
from secateur.loading import cards, huggingface
from secateur.loading.heads import keep_classes
from secateur.loading.onnx import read_onnx
from secateur.memory import is_out_of_memory
from secateur.model.comparison import difference, outputs
from secateur.model.inputs import examples, trials, with_batch
from secateur.model.module import Model
from secateur.model.validation import check_activations, check_graph, check_values, malformed
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import Card, ModelOptions
from secateur.tracing.free_size import cannot_free, free_sides, with_size_step
from secateur.tracing.signature import Example, main_size
from secateur.tracing.trace import evaluation_copy, trace, unwrapped


def capture(module: nn.Module, example: Any, **options: Any) -> Model:
    """Turn any module into a `Model`, given a batch of its inputs. Neither is changed.

    The example is a tensor, a tuple of arguments, or a dict of keyword arguments.
    The options are those of `load_model`, less `architecture`, `pretrained` and `weights_key`.
    """
    for name in ("architecture", "pretrained", "weights_key"):
        if options.get(name):
            raise InvalidRequestError(f"{name}: it is an option of load_model, not of capture")
    parsed = ModelOptions.parse(options)
    if isinstance(module, torch.jit.ScriptModule) or not isinstance(module, nn.Module):
        raise InvalidRequestError(
            f"module: capture takes a plain nn.Module, not a {type(module).__name__}"
        )
    module = unwrapped(module)
    call = Example.of(module, example)
    size = main_size(call.tensors.values())
    _check_input_size(parsed, size)
    card = cards.from_module(module, size)
    if detectors.is_detector(module):
        module, card = detectors.unfiltered(evaluation_copy(module), size), detectors.card_of(size)
    model = _finish(_capture(module, call, card, free_size=parsed.free_size), parsed)
    if model.card.weights == "given":
        model.card = model.card.model_copy(update={"weights": "captured"})
    return model


def load_model(path: str | PathLike[str] | None = None, **options: Any) -> Model:
    """Read a model file of any kind, or build an architecture. See `ModelOptions`.

    A checkpoint needs its `architecture`; a `.pt2`, ONNX or a file of Secateur's does not. An
    architecture with no file has seeded random weights, unless it is `pretrained`. Nothing in a
    file is ever imported or run as code.
    """
    parsed = ModelOptions.parse(options)
    parsed.check_source(has_file=path is not None)
    if path is None:
        return _finish(_build(parsed, None), parsed)
    if not isinstance(path, str | PathLike):
        raise InvalidRequestError("path: give a file's path; a live module goes to `capture`")
    try:
        return _finish(_read(Path(path), parsed), parsed)
    except InvalidModelError as error:
        raise InvalidModelError(f"{Path(path).name}: {error}") from error.__cause__


def _read(path: Path, options: ModelOptions) -> Model:
    if _is_own_file(own := path / "model.safetensors"):  # the folder of a result
        path = own
    if huggingface.is_saved_model(path):
        return _capture(*huggingface.from_saved(path, options), free_size=options.free_size)
    kind = sniff(path)
    if kind is Kind.ONNX:
        return _admit(read_onnx(path, options), options)
    if kind is Kind.PROGRAM:
        return _admit(read_program(path, options.input_size, free_size=options.free_size), options)
    if kind is Kind.SAFETENSORS:
        with open_safetensors(path) as (tensors, metadata):
            if METADATA_KEY in metadata:
                return _admit(read_model(tensors, metadata[METADATA_KEY]), options)
            return _build(options, {"": tensors} if tensors else {})
    opener = open_zip_checkpoint if kind is Kind.ZIP_CHECKPOINT else open_old_checkpoint
    with opener(path) as checkpoint:
        return _build(options, checkpoint)


def _is_own_file(path: Path) -> bool:
    with suppress(InvalidModelError):  # the folder's reader says what is wrong with it
        if path.is_file() and sniff(path) is Kind.SAFETENSORS:
            with open_safetensors(path) as (_, metadata):
                return METADATA_KEY in metadata
    return False


def _admit(model: Model, options: ModelOptions) -> Model:
    """The last checks of a model whose graph came with its file."""
    _check_input_size(options, model.card.input_size)
    check_values(model.tensors(), model.graph)
    with malformed("graph"):  # shapes alone do not show a wrong type or an index out of range
        outputs(model, examples(model.card, 2))
    given = [name for name in ("architecture", "weights_key") if getattr(options, name)]
    notes = [f"Ignored `{name}`, since the file holds a whole model." for name in given]
    model.card = model.card.with_notes(notes)
    return model


def _build(options: ModelOptions, checkpoint: Checkpoint | None) -> Model:
    if options.architecture is None:
        raise InvalidModelError(
            "it holds weights but no graph; give its `architecture` (such as cifar_resnet56, "
            "torchvision:resnet50 or timm:NAME), or for a class of your own send the file that "
            "secateur.capture(module, example).save('model.safetensors') writes"
        )
    if options.architecture.startswith(huggingface.PREFIX):
        return _capture(*huggingface.from_hub(options, checkpoint), free_size=options.free_size)
    architecture = detectors.find(options.architecture) or catalog.find(options.architecture)
    stock = architecture.card
    variant = catalog.Variant(
        input_size=options.input_size or stock.input_size,
        num_classes=options.num_classes or stock.num_classes or 0,
        pretrained=options.pretrained,
    )
    card = stock.model_copy(update={"input_size": variant.input_size})
    with _seeded():
        if checkpoint is not None:
            module, notes = fill(architecture, variant, checkpoint, options)
            notes += [architecture.doubt] if architecture.doubt and not options.mean else []
        else:
            module, notes = architecture.build(variant), []
        example = torch.randn(2, *variant.input_size)
    if options.pretrained and variant.num_classes != stock.num_classes:
        notes.append(f"The head for {variant.num_classes} classes is new; train it before use.")
    if checkpoint is None and not options.pretrained:  # the data will supply these
        blank = {"weights": "random", "mean": None, "std": None, "classes": None}
        card = card.model_copy(update=blank)
    call = Example.of(module, example)
    return _capture(module, call, card.with_notes(notes), free_size=options.free_size)


def _capture(module: nn.Module, example: Example, card: Card, *, free_size: bool = False) -> Model:
    traced = trace(module, example, card, free_size=free_size)
    card = traced.card
    check_graph(traced.graph)
    check_values(traced.tensors, traced.graph)
    if dropped := traced.origin.dropped:
        unused = listing(dict.fromkeys(key.rpartition(".")[0] or key for key in dropped))
        card = card.with_notes([f"Dropped what does not run in eval mode: {unused}."])
    masks = module.masks if isinstance(module, Model) else None
    model = Model(traced.graph, traced.tensors, card, masks, traced.origin)
    reference = evaluation_copy(module)

    def call(*inputs: Tensor) -> Any:
        args, kwargs = example.call_with(inputs)
        return reference(*args, **kwargs)

    with _within_memory(card):
        check_activations(model.graph, model.shapes)
        if free_size:
            model.card = with_size_step(model, call)
        _check_capture(call, model, example)
    return model


@contextmanager
def _within_memory(card: Card) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InvalidRequestError(
            f"input_size: memory ran out while the model was tried on three inputs of "
            f"{list(card.input_size)}; use a smaller size, with `free_size` if the files must "
            "take larger images"
        ) from error


def _check_capture(call: Callable[..., Any], model: Model, example: Example) -> None:
    # Tracing saw a batch of two, at one length.
    checks = [
        with_batch(tuple(example.tensors.values()), 3),
        *trials(model.card)[1:] * bool(model.card.dims),
    ]
    try:
        problems = (difference(outputs(call, inputs), outputs(model, inputs)) for inputs in checks)
        problem = next(filter(None, problems), None)
    except Exception as error:  # the user's forward may raise anything
        if is_out_of_memory(error):
            raise
        try:
            call(*example.tensors.values())
        except Exception:
            raise InvalidRequestError(
                f"example: the module does not run on it ({error!s:.200}); give its real inputs"
            ) from error
        problem = f"a batch of three raises {error!r:.200}"
    if problem:
        raise InvalidModelError(
            f"the captured graph is not the module: {problem}; keep the forward free of state, "
            "of Python's random numbers and of a fixed or tested batch size"
        )


def _finish(model: Model, options: ModelOptions) -> Model:
    if options.free_size and not free_sides(model.card):
        raise cannot_free(
            "this model's graph holds its one size; capture the module with free_size=True, or "
            "export it with a dynamic height or width"
        )
    model.card = cards.complete(model, options)
    return keep_classes(model, options.keep_classes) if options.keep_classes else model


@contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _check_input_size(options: ModelOptions, actual: tuple[int, ...]) -> None:
    if options.input_size not in (None, actual):
        raise InvalidRequestError(
            f"input_size: the model's graph is made for {list(actual)}; leave it out, or capture "
            "the module with an example of the size that you want"
        )
