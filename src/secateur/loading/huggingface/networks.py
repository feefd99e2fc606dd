"""From config.json to a network of `transformers`: its class, its task and its weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from secateur.architectures.catalog import limited_parameters
from secateur.formats.weights import listing
from secateur.loading.huggingface.adapters import merge_adapter
from secateur.loading.huggingface.repository import CONFIG, Repository
from secateur.loading.huggingface.weights import State
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import ModelOptions
from secateur.spec.tasks import TASKS


class Head(NamedTuple):
    task: str
    outputs: tuple[str, ...] = ("logits",)
    """Those that are kept."""
    dense: bool = False
    """Whether they keep the image's frame."""


# By what ends a class's name. The task of the first two is refined by their `problem_type`.
_HEADS = {
    "SequenceClassification": Head("classification"),
    "ImageClassification": Head("classification"),
    "SemanticSegmentation": Head("segmentation", dense=True),
    "ObjectDetection": Head("detection", ("logits", "pred_boxes"), dense=True),
    "TokenClassification": Head("token_classification"),
    "QuestionAnswering": Head("question_answering", ("start_logits", "end_logits")),
    "DepthEstimation": Head("outputs", ("predicted_depth",), dense=True),
    None: Head("embedding", ()),
}
# Heads that only served pretraining. Without them, the encoder is what people use.
_PRETRAINING = re.compile(r"For(PreTraining|Masked\w+|NextSentencePrediction)$")
_POOLED_HEADS = {"input_ids": "SequenceClassification", "pixel_values": "ImageClassification"}
_PROBLEM_TYPES = {  # the task of one output, and that of several
    "multi_label_classification": ("binary", "multilabel"),
    "regression": ("regression", "regression"),
}
_DEFAULT_WIDTHS = {"binary": 1, "regression": 1, "reranking": 1, "question_answering": 2}
_TOKEN_HEADS = {
    "token_classification": "TokenClassification",
    "question_answering": "QuestionAnswering",
}
# Keys that make `transformers` fetch or import something, or return more than the outputs.
_DROPPED = re.compile(
    r"_.*|auto_map|custom_pipelines|.*_implementation|transformers_weights|use_pretrained_backbone"
    r"|output_(attentions|hidden_states|loading_info)|return_dict|torchscript|(torch_)?dtype"
)
_COUNTER = "num_batches_tracked"
_LIVE = "load it yourself, and send what secateur.capture(module, example).save(path) writes"


@dataclass(frozen=True)
class Blueprint:
    """What is known of a network before its weights are read."""

    config: Any
    kind: Any
    """Its class."""
    head: str | None
    """A key of `_HEADS`, or None for a bare encoder."""
    new_head: bool
    """Whether the user asked for a head that the weights do not have."""

    @property
    def takes_text(self) -> bool:
        return self.kind.main_input_name == "input_ids"

    @property
    def outputs(self) -> tuple[str, ...]:
        return _HEADS[self.head].outputs

    @property
    def dense(self) -> bool:
        return _HEADS[self.head].dense

    @property
    def task(self) -> str:
        task = _HEADS[self.head].task
        if self.head not in _POOLED_HEADS.values():
            return task
        of_one, of_several = _PROBLEM_TYPES.get(self.config.problem_type, ("regression", task))
        return of_one if self.config.num_labels == 1 else of_several

    @property
    def classes(self) -> tuple[str, ...] | None:
        names = tuple(str(name) for _, name in sorted((self.config.id2label or {}).items()))
        return names if self.head and names and names[0] != "LABEL_0" else None


def read_blueprint(repository: Repository, options: ModelOptions) -> Blueprint:
    import transformers

    given = repository.json(CONFIG)
    config = parse_config(given)
    saved_as = str((config.architectures or [""])[0])
    saved_kind = getattr(transformers, saved_as, None) if saved_as.isidentifier() else None
    embeds = len(repository.json("modules.json") or ()) > 1
    width = options.num_classes or len(options.classes or ()) + (options.class_offset or 0)
    width = width or _DEFAULT_WIDTHS.get(options.task or "", 0)
    if not (embeds or width) and getattr(saved_kind, "can_generate", bool)():
        repository.decisive_json("modules.json")
        raise InvalidModelError(
            f"it is a generative model ({saved_as}), which is read only by its Hub name or as a "
            "whole folder; give one of those, or `classes` to put a new head on it"
        )
    if saved_kind is None and given.get("auto_map"):
        raise InvalidModelError(f"{saved_as} needs remote code, which is never run here; {_LIVE}")
    head = next((head for head in _HEADS if f"For{head}" in saved_as and not embeds), None)
    unknown_head = (
        not head and re.search(r"For[A-Z]", saved_as) and not _PRETRAINING.search(saved_as)
    )
    if unknown_head and not (embeds or width or options.task == _HEADS[None].task):
        raise InvalidModelError(
            f"the head of {saved_as} is not read; for its encoder alone give task='embedding', "
            f"and for the whole model {_LIVE}"
        )
    kind = saved_kind if head and saved_kind else _auto_class(config, head)
    if kind.main_input_name not in _POOLED_HEADS or hasattr(config, "text_config"):
        raise InvalidModelError(f"{kind.__name__} takes other inputs than text or images; {_LIVE}")

    if head is None and (width or (options.task and TASKS[options.task].learns)):
        if not width:
            raise InvalidRequestError(
                f"task: {kind.__name__} has no head; give `classes` or `num_classes` for a new one"
            )
        head = _TOKEN_HEADS.get(options.task or "", _POOLED_HEADS[kind.main_input_name])
        kind = _auto_class(config, head)
    elif head is None or options.num_classes in (None, config.num_labels):
        return Blueprint(config, kind, head, new_head=False)
    config.id2label = {index: f"LABEL_{index}" for index in range(width)}
    config.problem_type = None
    return Blueprint(config, kind, head, new_head=True)


def build_network(
    blueprint: Blueprint, state: State | None, adapter: Repository | None
) -> tuple[Any, list[str]]:
    """The network in eval mode, with these weights or random ones, and what to note of it."""
    with limited_parameters(), torch.device("cpu" if state is None else "meta"):
        network = blueprint.kind(blueprint.config)
    if state is None:
        return network.eval(), []
    if any(".lora_" in key for key in state):
        raise InvalidModelError(
            "its weights hold an adapter that is not merged; give the adapter's whole folder, or "
            "merge it with peft's merge_and_unload() and save that with save_pretrained"
        )
    base = f"{network.base_model_prefix}."
    network, report = blueprint.kind.from_pretrained(
        None,
        config=blueprint.config,
        state_dict=_unwrapped(state, base),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unfilled = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if blueprint.head is None and any(key.startswith("pooler.") for key in unfilled):
        network.pooler = None  # it was saved from under a head, which has no use for one
        unfilled = {key for key in unfilled if not key.startswith("pooler.")}
    notes = []
    if adapter:
        network, replaced = merge_adapter(network, adapter)
        unfilled -= replaced
        notes.append("Merged its PEFT adapter into the weights.")
    if blueprint.new_head and unfilled:
        notes.append(
            f"The head for {blueprint.config.num_labels} outputs is new; train it before use."
        )
        unfilled = {key for key in unfilled if key.startswith(base) and ".pooler." not in key}
    if unfilled:
        raise InvalidModelError(
            f"its weights lack {listing(sorted(unfilled))}, or have them in other shapes than "
            f"{CONFIG} gives; save both together with save_pretrained"
        )
    if surplus := sorted(key for key in report["unexpected_keys"] if not key.endswith(_COUNTER)):
        notes.insert(0, f"Ignored weights that {type(network).__name__} lacks: {listing(surplus)}.")
    return network.eval(), notes


def replace_outputs(network: nn.Module, outputs: Callable[..., dict[str, Tensor]]) -> None:
    """Make the network return `outputs(network, its inputs, its outputs)`.

    A hook, unlike a wrapper, leaves the keys of the `state_dict` as the source has them.
    """
    network.register_forward_hook(
        lambda module, _args, inputs, output: outputs(module, inputs, output), with_kwargs=True
    )


def keep_outputs(network: nn.Module, names: tuple[str, ...]) -> None:
    replace_outputs(network, lambda _network, _inputs, all_: {name: all_[name] for name in names})


def parse_config(given: Any) -> Any:
    import transformers

    family = given.get("model_type") if isinstance(given, dict) else None
    if family in (None, "timm_wrapper"):
        raise InvalidModelError(
            f"its {CONFIG} describes no model of transformers; for one of timm's write timm:NAME, "
            "and for another give the file of weights with its `architecture`"
        )
    if family not in transformers.CONFIG_MAPPING:
        cause = "needs remote code, which is never run here"
        if "auto_map" not in given:
            cause = f"is unknown to transformers {transformers.__version__}"
        raise InvalidModelError(f"its architecture {family!r:.60} {cause}; {_LIVE}")
    if given.get("quantization_config"):
        raise InvalidModelError("its weights are quantised; give the float model")
    return transformers.CONFIG_MAPPING[family].from_dict(_inert(given))


def _inert(config: Any) -> Any:
    """A configuration, and those inside it, without what would reach beyond the model's files."""
    if not isinstance(config, dict):
        return config
    if isinstance(backbone := config.get("backbone"), str) and not config.get("backbone_config"):
        import timm

        if not re.fullmatch(r"[\w.-]+", backbone) or not timm.is_model(backbone):
            raise InvalidModelError(
                f"its {CONFIG} takes the backbone {backbone!r:.80} from elsewhere; load it in "
                "transformers, and save it again with save_pretrained"
            )
    if config.get("model_type") == "timm_wrapper":  # its arguments may name files to unpickle
        raise InvalidModelError(f"it wraps one of timm's models; {_LIVE}")
    return {key: _inert(value) for key, value in config.items() if not _DROPPED.fullmatch(key)}


def _auto_class(config: Any, head: str | None) -> Any:
    import transformers

    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    encoders = transformers.AutoModelForTextEncoding
    if head is None and type(config) in encoders._model_mapping:  # T5 without its decoder
        auto = encoders
    if type(config) not in auto._model_mapping:
        raise InvalidModelError(f"transformers has no {auto.__name__} for {config.model_type}")
    found = auto._model_mapping[type(config)]
    return found[0] if isinstance(found, tuple | list) else found


def _unwrapped(state: State, base: str) -> State:
    """Without the prefix that a wrapper, such as DDP or Lightning, puts before the base model."""
    found = (re.match(rf"(|.*?\.){re.escape(base)}", key) for key in state)
    prefix = min((match[1] for match in found if match), key=len, default="")
    if not all(key.startswith(prefix) for key in state):
        return state
    return {key.removeprefix(prefix): tensor for key, tensor in state.items()}
