"""One embedding for a text: the modules that sentence-transformers puts behind an encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from secateur.loading.huggingface.networks import replace_outputs
from secateur.loading.huggingface.repository import CONFIG, Repository
from secateur.loading.huggingface.weights import read_weights
from secateur.spec.errors import InvalidModelError

OUTPUT = "sentence_embedding"


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _last(tokens: Tensor, mask: Tensor) -> Tensor:
    return (tokens * mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))).sum(1)


# From tokens (N, L, D) and a float mask (N, L, 1), in the order in which several are concatenated.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, _: tokens[:, 0],
    "max": lambda tokens, mask: (tokens + (mask - 1) * 1e9).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _weighted_mean(tokens, mask * mask.cumsum(1)),
    "lasttoken": _last,
}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU)}


@dataclass(frozen=True)
class Module:
    """An entry of modules.json."""

    kind: str
    folder: str
    config: dict[str, Any]


class Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return functional.normalize(embedding, dim=1)


def read_modules(repository: Repository) -> list[Module] | None:
    """The modules behind the encoder, pooling first. None for a model that lists none."""
    entries = repository.json("modules.json") or []
    kinds = [entry["type"].rpartition(".")[2] for entry in entries]
    if len(kinds) < 2:
        return None
    if kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {"Dense", "Normalize"}:
        raise InvalidModelError(
            f"its modules are {', '.join(kinds):.200}, and only a Transformer with Pooling, Dense "
            "and Normalize is read; capture it with secateur.capture(module, example)"
        )
    modules = []
    for kind, entry in zip(kinds[1:], entries[1:], strict=True):
        folder = f"{entry['path']}/"
        config = {} if kind == "Normalize" else repository.json(folder + CONFIG)
        if config is None:
            raise InvalidModelError(f"it lacks {folder}{CONFIG}; copy the whole folder again")
        modules.append(Module(kind, folder, config))
    return modules


def attach_pooling(
    network: nn.Module, modules: list[Module] | None, repository: Repository
) -> list[str]:
    """Make the encoder return one embedding for each text. Returns what to note of that."""
    pooling, *rest = modules or [Module("Pooling", "", {"pooling_mode": "mean"})]
    layers = (_dense(each, repository) if each.kind == "Dense" else Normalize() for each in rest)
    network.sentence_head = nn.Sequential(*layers)
    replace_outputs(network, partial(_embed, _modes(pooling.config)))
    if modules is None:
        return [
            "It has no head and states no pooling, so its embedding is the mean of its tokens. "
            "For a classifier, give `classes`."
        ]
    settings = repository.json("config_sentence_transformers.json") or {}
    if prompt := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        return [f"Its texts are meant to start with {prompt!r}, which is not added here."]
    return []


def _embed(modes: list[str], network: Any, inputs: Any, output: Any) -> dict[str, Tensor]:
    mask = inputs["attention_mask"].unsqueeze(-1).float()
    parts = [_POOLINGS[mode](output.last_hidden_state, mask) for mode in modes]
    return {OUTPUT: network.sentence_head(torch.cat(parts, 1) if parts[1:] else parts[0])}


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


def _dense(module: Module, repository: Repository) -> nn.Module:
    name = module.config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise InvalidModelError(f"its activation {name!r:.60} is none of {', '.join(_ACTIVATIONS)}")
    state = read_weights(repository, module.folder)
    outputs, inputs = state["linear.weight"].shape
    dense = nn.Sequential()
    dense.linear = nn.Linear(inputs, outputs, bias="linear.bias" in state)
    dense.activation = _ACTIVATIONS[name]()
    dense.load_state_dict(state)
    return dense
