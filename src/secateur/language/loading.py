"""Reading a decoder: from the Hub, from a folder or an archive, or from Secateur's own file."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from secateur.architectures.catalog import limited_parameters
from secateur.formats.archives import StoredTensor
from secateur.formats.checkpoints import open_safetensors
from secateur.formats.sniffing import Kind, sniff
from secateur.formats.weights import listing
from secateur.language.families import EMBEDDING, FAMILIES, OUTPUT, DecoderShape, Family
from secateur.language.grids import GRIDS, Rounded, row_bytes
from secateur.language.model import LanguageModel
from secateur.language.probe import TOLERANCE, logit_error
from secateur.language.storage import BLOCKS, DECODER_KEY, GENERATION, TEMPLATE, DecoderHeader
from secateur.loading.huggingface import PREFIX, calling_transformers
from secateur.loading.huggingface.adapters import merge_adapter
from secateur.loading.huggingface.networks import parse_config
from secateur.loading.huggingface.repository import (
    ADAPTER_CONFIG,
    CONFIG,
    AdapterRepository,
    FolderRepository,
    HubRepository,
    Repository,
    is_saved_model,
    saved,
)
from secateur.loading.huggingface.text import read_tokenizer
from secateur.loading.huggingface.weights import has_weights, read_weights
from secateur.model.limits import MAX_DESCRIPTION_BYTES, MAX_TENSOR_BYTES, MAX_TENSORS, check_limit
from secateur.model.validation import malformed
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.language import LANGUAGE_MODELING
from secateur.spec.models import BATCH, Card, Input, ModelOptions
from secateur.spec.text import TextCard

_MOST_TOKENS = 65_536
_OPTIONS = ("architecture", "pretrained", "task")
# Keys of a generation config that make `transformers` fetch code, or say nothing of the model.
_NOT_SETTINGS = ("custom_generate", "transformers_version", "_from_model_config")


def load_decoder(path: Path | None, options: ModelOptions) -> LanguageModel | None:
    """None for any other kind of model, and for a decoder that is to get a head or to embed."""
    try:
        if path and (own := _read_own(path / "model.safetensors" if path.is_dir() else path)):
            _refuse_options(options)
            return own
        if options.task not in (None, LANGUAGE_MODELING) or options.num_classes or options.classes:
            return None
        with _repository(path, options) as repository:
            if repository is None:
                return None
            with calling_transformers():
                if not _generates(repository, options):
                    return None
                _refuse_options(options)
                return _read(repository, options, trained=path is not None or options.pretrained)
    except InvalidModelError as error:
        source = path.name if path else options.architecture
        raise InvalidModelError(f"{source}: {error}") from error.__cause__


@contextmanager
def _repository(path: Path | None, options: ModelOptions) -> Iterator[Repository | None]:
    name = options.architecture or ""
    hub = HubRepository(name.removeprefix(PREFIX)) if name.startswith(PREFIX) else None
    if path is None or not is_saved_model(path):
        yield None if path else hub
        return
    with saved(path) as repository:
        over_base = hub and repository.find(ADAPTER_CONFIG) and not has_weights(repository)
        yield AdapterRepository(repository, hub) if hub and over_base else repository


def _generates(repository: Repository, options: ModelOptions) -> bool:
    import transformers

    given = repository.json(CONFIG)
    if not isinstance(given, dict):
        return False
    names = given.get("architectures")
    saved_as = str(names[0]) if isinstance(names, list) and names else ""
    kind = getattr(transformers, saved_as, None) if saved_as.isidentifier() else None
    if not (options.task or getattr(kind, "can_generate", bool)()):
        return False
    # sentence-transformers makes embedders of decoders, and leaves their configs as they are.
    return bool(options.task) or len(repository.decisive_json("modules.json") or ()) <= 1


def _refuse_options(options: ModelOptions) -> None:
    if given := [n for n in options.model_dump(exclude_defaults=True) if n not in _OPTIONS]:
        raise InvalidRequestError(f"{given[0]}: a language model has no such option; leave it out")


def _read(repository: Repository, options: ModelOptions, *, trained: bool) -> LanguageModel:
    # The small files come first, so that a refusal never waits for the weights' download.
    architecture, tokenizer, generation = _read_settings(repository)
    kind, notes = _class_of(architecture), []
    if trained:
        network = _filled(kind, architecture.config, read_weights(repository))
        if repository.find(ADAPTER_CONFIG):
            network, _ = merge_adapter(network, repository)
            notes.append("Merged its PEFT adapter into the weights.")
    else:
        with limited_parameters():
            network = kind(architecture.config)
    limit = min(architecture.context, _MOST_TOKENS)
    card = Card(
        input_size=(1,),
        inputs=(Input(name="input_ids", dtype="int64", shape=(BATCH, "sequence")),),
        dims={"sequence": 1},
        task=LANGUAGE_MODELING,
        text=TextCard(max_length=limit, joins_pairs=False),
        architecture=options.architecture or PREFIX + kind.__name__,
        weights="given" if trained else "random",
        notes=notes,
    )
    weights = _weights_of(network.eval(), architecture.family)
    model = _with_usual_scale(LanguageModel(architecture, weights, tokenizer, generation, card))
    _check_values(model)
    # Some models overflow in float16, in `transformers` too.
    if (
        weights[EMBEDDING].dtype != torch.half
        and (error := logit_error(model, network)) > TOLERANCE
    ):
        raise InvalidModelError(
            f"its logits here are {error:.0%} off those of transformers, so its config has a "
            "setting that is not followed; give a model with its family's usual settings"
        )
    return model


def _read_settings(repository: Repository) -> tuple[DecoderShape, Any, dict[str, Any]]:
    given = repository.json(CONFIG)
    if (family := given.get("model_type")) not in FAMILIES:
        raise InvalidModelError(
            f"it is a generative model of the family {family!r:.60}, and only the decoders "
            f"{', '.join(FAMILIES)} can be compressed for generation; give one of those, or give "
            "`classes` to put a new head on it"
        )
    architecture = DecoderShape(parse_config(given))
    check_limit("layers", architecture.layers, MAX_TENSORS // 100)
    architecture.check()
    architecture.config.architectures = [_class_of(architecture).__name__]
    tokenizer = read_tokenizer(repository, architecture.config)
    tokenizer.chat_template = _chat_template(repository)
    generation = repository.json(GENERATION) or {}
    return architecture, tokenizer, {k: v for k, v in generation.items() if k not in _NOT_SETTINGS}


def _chat_template(repository: Repository) -> str | None:
    if path := repository.find(TEMPLATE):
        check_limit(f"bytes in {TEMPLATE}", path.stat().st_size, MAX_DESCRIPTION_BYTES)
        return path.read_text("utf-8")
    template = (repository.json("tokenizer_config.json") or {}).get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def _class_of(architecture: DecoderShape) -> Any:
    import transformers

    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(architecture.config)]


def _filled(kind: Any, config: Any, state: dict[str, Tensor]) -> Any:
    """It adopts the tensors, in their own precision."""
    with torch.device("meta"):
        check_limit("weights", kind(config).num_parameters(), MAX_TENSOR_BYTES // 2)
    network, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=max(state.values(), key=Tensor.numel).dtype,
        attn_implementation="eager",  # the others leave out Gemma 2's cap on attention
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if unfilled := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
        raise InvalidModelError(
            f"its weights lack {listing(sorted(unfilled))}, or have other shapes than its config "
            "says; save the whole model again with save_pretrained"
        )
    layers = f"{FAMILIES[config.model_type].modules['blk']}."
    if surplus := [k for k in report["unexpected_keys"] if k.startswith(layers) and "weight" in k]:
        raise InvalidModelError(
            f"its config has no place for {listing(sorted(surplus))}; save the whole model again "
            "with save_pretrained"
        )
    return network


def _weights_of(network: Any, family: Family) -> dict[str, Tensor]:
    """By GGUF's names. A tied output layer is left out."""
    parameters, weights = dict(network.named_parameters()), {}
    prefixes = ["", *(f"blk.{index}." for index in range(network.config.num_hidden_layers))]
    for name in (
        f"{prefix}{module}.{leaf}"
        for prefix in prefixes
        for module in family.modules
        for leaf in ("weight", "bias")
    ):
        if (tensor := parameters.get(family.path(name))) is not None:
            turned = family.transposed and name.startswith("blk.") and tensor.ndim == 2
            weights[name] = tensor.detach().T.contiguous() if turned else tensor.detach()
    return weights


def _with_usual_scale(model: LanguageModel) -> LanguageModel:
    """Gemma's configs may scale the queries by any number, and GGUF's only by the head size."""
    shape, weights = model.architecture, dict(model.weights)
    stated = shape.family.windowed and shape.config.query_pre_attn_scalar
    if not stated or stated == shape.head_size:
        return model
    ratio = (shape.head_size / stated) ** 0.5
    for index in range(shape.layers):
        if (name := f"blk.{index}.attn_q_norm.weight") in weights:
            weights[name] = (weights[name].float() + 1) * ratio - 1
        else:
            name = f"blk.{index}.attn_q.weight"
            weights[name] = weights[name] * ratio
    config = shape.config.to_dict() | {"query_pre_attn_scalar": shape.head_size}
    return replace(
        model, architecture=DecoderShape(type(shape.config).from_dict(config)), weights=weights
    )


def _check_values(model: LanguageModel) -> None:
    # Added tokens may lie beyond it, as Gemma 3's for images does in a model of text alone.
    if (tokens := model.tokenizer.vocab_size) > len(model.weights[EMBEDDING]):
        raise InvalidModelError(
            f"its tokenizer has {tokens:,} tokens, and its embedding only "
            f"{len(model.weights[EMBEDDING]):,}; give the tokenizer that it was trained with"
        )
    for name, tensor in model.weights.items():
        if not tensor.is_floating_point() or not torch.stack(tensor.aminmax()).isfinite().all():
            raise InvalidModelError(
                f"{model.architecture.family.path(name)!r} holds NaN or infinite values, so the "
                "training that made it diverged or overflowed; use an earlier checkpoint"
            )


def _read_own(path: Path) -> LanguageModel | None:
    with ExitStack() as stack:
        metadata: Mapping[str, str] = {}
        with suppress(InvalidModelError):  # the other readers say what is wrong with it
            if path.is_file() and sniff(path) is Kind.SAFETENSORS:
                stored, metadata = stack.enter_context(open_safetensors(path))
        if DECODER_KEY not in metadata:
            return None
        check_limit(
            "bytes of tensors", sum(t.nbytes for t in stored.values()), 2 * MAX_TENSOR_BYTES
        )
        with malformed("header"):
            return _restored(DecoderHeader.model_validate_json(metadata[DECODER_KEY]), stored)


def _restored(header: DecoderHeader, stored: Mapping[str, StoredTensor]) -> LanguageModel:
    """Trusts none of it."""
    with TemporaryDirectory() as folder, calling_transformers():
        for file, text in header.files.items():
            Path(folder, file).write_text(text, "utf-8")
        architecture, tokenizer, generation = _read_settings(FolderRepository(Path(folder)))
        architecture.config.tie_word_embeddings = OUTPUT not in stored
        with torch.device("meta"):
            wanted = _weights_of(_class_of(architecture)(architecture.config), architecture.family)
    shapes = {name: tuple(tensor.shape) for name, tensor in wanted.items()}
    for name, kind in header.types.items():
        rows, columns = shapes[name]
        whole = columns % GRIDS[kind].group == 0 and stored[BLOCKS + name].dtype == torch.uint8
        shapes[BLOCKS + name] = rows, row_bytes(kind, columns) * whole
    if shapes != {name: tensor.shape for name, tensor in stored.items()}:
        raise InvalidModelError("its tensors are not those of its config; save the model again")
    model = LanguageModel(
        architecture,
        {name: stored[name].read() for name in wanted},
        tokenizer,
        generation,
        header.card,
        {name: Rounded(kind, stored[BLOCKS + name].read()) for name, kind in header.types.items()},
        header.runtime,
    )
    _check_values(model)
    return model
