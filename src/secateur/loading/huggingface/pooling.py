"""One embedding for a text: the modules that sentence-transformers puts behind an encoder."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from secateur.loading.huggingface.networks import replace_outputs
from secateur.loading.huggingface.repository import CONFIG, Repository
from secateur.loading.huggingface.weights import State, read_weights
from secateur.loading.prompts import named_prompts
from secateur.spec.errors import InvalidModelError
from secateur.spec.pretrained import ENCODER_FILES

OUTPUT = "sentence_embedding"


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def last_token(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))).sum(1)


# From tokens (N, L, D) and a float mask (N, L, 1), in the order in which several are concatenated.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, _: tokens[:, 0],
    "max": lambda tokens, mask: (tokens + (mask - 1) * 1e9).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _weighted_mean(tokens, mask * mask.cumsum(1)),
    "lasttoken": last_token,
}
_ACTIVATIONS = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
_PLAIN_TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}
_CAPTURE = "capture it with secateur.capture(module, example)"


@dataclass(frozen=True)
class ListedModule:
    """An entry of modules.json."""

    kind: str
    folder: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Embedder:
    """What sentence-transformers does to a text, besides running its encoder."""

    stages: list[ListedModule]
    """The pooling, and what follows it."""
    reading: dict[str, Any] = field(default_factory=dict)
    """Its prompts and its similarity, as fields of `TextCard`."""
    truncate_dim: int | None = None


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any], state: State) -> None:
        super().__init__()
        name = config.get("activation_function", "Tanh").rpartition(".")[2]
        if name not in _ACTIVATIONS:
            raise InvalidModelError(
                f"its activation_function {name!r:.60} is none of {', '.join(_ACTIVATIONS)}"
            )
        outputs, inputs = state["linear.weight"].shape
        self.linear = nn.Linear(inputs, outputs, bias="linear.bias" in state)
        self.activation = _ACTIVATIONS[name]()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            same = inputs == outputs
            self.residual = nn.Identity() if same else nn.Linear(inputs, outputs, bias=False)
        self.load_state_dict(state)

    def forward(self, embedding: Tensor) -> Tensor:
        projected = self.activation(self.linear(embedding))
        return projected if self.residual is None else projected + self.residual(embedding)


class LayerNorm(nn.Module):
    def __init__(self, state: State) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(len(state["norm.weight"]))
        self.load_state_dict(state)

    def forward(self, embedding: Tensor) -> Tensor:
        return self.norm(embedding)


class Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return functional.normalize(embedding, dim=1)


# From a stage's settings, and a function that reads its weights.
_LAYERS: dict[str, Callable[[dict[str, Any], Callable[[], State]], nn.Module]] = {
    "Dense": lambda config, weights: Dense(config, weights()),
    "LayerNorm": lambda _, weights: LayerNorm(weights()),
    "Normalize": lambda *_: Normalize(),
    "Dropout": lambda *_: nn.Identity(),
}


def read_embedder(repository: Repository) -> Embedder | None:
    """None for a model that lists no modules behind its encoder."""
    entries = repository.decisive_json("modules.json") or []
    kinds = [re.sub(r"^sentence_transformers\.(\w+\.)*", "", each["type"]) for each in entries]
    if len(kinds) < 2:
        return None
    if kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {*_LAYERS}:
        raise InvalidModelError(
            f"its modules are {', '.join(kinds):.200}, and only a Transformer with Pooling, "
            f"{', '.join(_LAYERS)} is read; {_CAPTURE}"
        )
    stages = [
        _stage(repository, kind, each["path"])
        for kind, each in zip(kinds[1:], entries[1:], strict=True)
    ]
    settings = repository.decisive_json("config_sentence_transformers.json") or {}
    prompts, similarity = settings.get("prompts") or {}, settings.get("similarity_fn_name")
    reading = named_prompts(prompts) | {
        "prompt": prompts.get(settings.get("default_prompt_name")) or "",
        "pools_prompts": stages[0].config.get("include_prompt", True),
        "similarity": str(similarity or "cosine").removesuffix("_product"),
    }
    if reading["prompt"] and not reading["pools_prompts"]:
        raise _unfollowed("include_prompt", False)
    return Embedder(stages, reading, settings.get("truncate_dim"))


def read_encoder_settings(repository: Repository, *, decisive: bool) -> dict[str, Any]:
    """What sentence-transformers says of the encoder, under the name of any of its releases."""
    if not decisive:
        return repository.json(ENCODER_FILES[0]) or {}
    found = filter(None, map(repository.decisive_json, ENCODER_FILES))
    settings: dict[str, Any] = next(found, {})
    for name, value in settings.items():
        if value and name.endswith(("_args", "_kwargs")):
            raise _unfollowed(name, value)
    ways = settings.get("modality_config") or {"text": _PLAIN_TEXT}
    if ways != {"text": _PLAIN_TEXT}:
        raise _unfollowed("modality_config", ways)
    return settings


def attach_pooling(
    network: nn.Module, embedder: Embedder | None, repository: Repository
) -> list[str]:
    """Make the encoder return one embedding for each text. Returns what to note of that."""
    stated = embedder or Embedder([ListedModule("Pooling", "", {"pooling_mode": "mean"})])
    pooling, *rest = stated.stages
    network.sentence_head = nn.Sequential(
        *(_LAYERS[s.kind](s.config, partial(read_weights, repository, s.folder)) for s in rest)
    )
    replace_outputs(network, partial(_embed, _modes(pooling.config), stated.truncate_dim))
    if embedder:
        return []
    return [
        "It has no head and states no pooling, so its embedding is the mean of its tokens. "
        "For a classifier, give `classes`."
    ]


def _stage(repository: Repository, kind: str, path: str) -> ListedModule:
    config = repository.json(f"{path}/{CONFIG}")
    if config is None and kind != "Normalize":
        raise InvalidModelError(f"it lacks {path}/{CONFIG}; copy the whole folder again")
    for name in ("module_input_name", "module_output_name"):
        if (value := (config or {}).get(name)) not in (None, OUTPUT):
            raise _unfollowed(name, value)
    return ListedModule(kind, f"{path}/", config or {})


def _unfollowed(setting: str, value: Any) -> InvalidModelError:
    return InvalidModelError(
        f"its `{setting}` is {value!r:.100}, which is not followed; {_CAPTURE}"
    )


def _embed(
    modes: list[str], width: int | None, network: Any, inputs: Any, output: Any
) -> dict[str, Tensor]:
    mask = inputs["attention_mask"].unsqueeze(-1).float()
    parts = [_POOLINGS[mode](output.last_hidden_state, mask) for mode in modes]
    embedding = network.sentence_head(torch.cat(parts, 1) if parts[1:] else parts[0])
    return {OUTPUT: embedding[:, :width] if width else embedding}


def _modes(config: dict[str, Any]) -> list[str]:
    """Newer files name the modes, and older ones have a flag for each."""
    named = config.get("pooling_mode") or [
        mode
        for mode in _POOLINGS
        if any(config.get(f"pooling_mode_{mode}{end}") for end in ("", "_token", "_tokens"))
    ]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not {*modes} <= {*_POOLINGS}:
        raise InvalidModelError(f"its pooling is none of {', '.join(_POOLINGS)}; choose one")
    return modes
