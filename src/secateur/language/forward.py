"""A decoder's arithmetic, in float32 and for one layer at a time.

The layers of `transformers` run only whole. A repair has to stop before each matrix, change it and
go on, so the few lines that the families share are spelt out here. Loading compares the two.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from secateur.language.decoder import Decoder
from secateur.language.families import EMBEDDING, POSITIONS, SLIDING, DecoderShape
from secateur.model.products import linear
from secateur.spec.events import Reporter


class Sublayer(NamedTuple):
    """Half of a layer: a norm, the matrices that read it, and one that writes the result back."""

    norm: str
    readers: tuple[str, ...]
    writer: str
    closing_norm: str
    """Of what is written, where the family has one."""


ATTENTION = Sublayer(
    "attn_norm", ("attn_q", "attn_k", "attn_v", "attn_qkv"), "attn_output", "post_attention_norm"
)
MLP = Sublayer("ffn_norm", ("ffn_gate", "ffn_up"), "ffn_down", "post_ffw_norm")
BRANCHES = ATTENTION, MLP


@dataclass
class KeyValueCache:
    """One layer's keys and values, as (2, batch, groups, most tokens, head size)."""

    store: Tensor
    length: int = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        self.store[:, :, :, start : self.length] = torch.stack([keys, values])
        return self.store[0, :, :, : self.length], self.store[1, :, :, : self.length]


class _Part:
    """The tensors under one prefix, on a device. The matrices of a `rough` one are in bfloat16."""

    def __init__(
        self, model: Decoder, names: dict[str, str], device: torch.device, *, rough: bool = False
    ) -> None:
        def tensor(name: str) -> Tensor:
            stored = model.weights[name]
            return stored.bfloat16() if rough and stored.ndim == 2 else model.tensor(name)

        self.architecture = model.architecture
        self.weights = {own: tensor(name).to(device) for own, name in names.items()}
        self.tap: Callable[[str, Tensor, Tensor], Tensor] | None = None
        """Is given each matrix's name, input and output, and gives the output to go on with."""

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.weights

    def linear(self, module: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias")
        y = linear(x.to(weight), weight, None if bias is None else bias.to(weight)).float()
        return self.tap(f"{module}.weight", x, y) if self.tap else y

    def norm(self, module: str, x: Tensor) -> Tensor:
        """Leaves `x` as it is, if the family has no such norm."""
        if not self.has(module):
            return x
        weight, epsilon = self.weights[f"{module}.weight"], self.architecture.epsilon
        if (bias := self.weights.get(f"{module}.bias")) is not None:
            return F.layer_norm(x, weight.shape, weight, bias, epsilon)
        return F.rms_norm(x, weight.shape, weight + self.architecture.family.gemma, epsilon)


class DecoderLayer(_Part):
    """Maps hidden states, (batch, tokens, width), to the next."""

    def __init__(
        self, model: Decoder, index: int, device: torch.device, *, rough: bool = False
    ) -> None:
        self.prefix = f"blk.{index}."
        names = {n.removeprefix(self.prefix): n for n in model.weights if n.startswith(self.prefix)}
        super().__init__(model, names, device, rough=rough)
        kind = self.architecture.kinds[index]
        self.window = self.architecture.window if kind == SLIDING else None
        rotary = self.architecture.family.ropes
        self.frequencies = frequencies(self.architecture, kind).to(device) if rotary else None
        self.cache: KeyValueCache | None = None

    def __call__(self, x: Tensor) -> Tensor:
        for branch in BRANCHES:
            x = x + self.write(branch, self.mix(branch, self.norm(branch.norm, x)))
        return x

    def mix(self, branch: Sublayer, normed: Tensor) -> Tensor:
        """The input of the branch's writer."""
        read = [self.linear(module, normed) for module in branch.readers if self.has(module)]
        if branch is ATTENTION:
            return self._attend(*(read if len(read) == 3 else read[0].chunk(3, -1)))
        silu = self.architecture.activation == "silu"
        active = F.silu(read[0]) if silu else F.gelu(read[0], approximate="tanh")
        return active * read[1] if len(read) == 2 else active

    def write(self, branch: Sublayer, mixed: Tensor) -> Tensor:
        return self.norm(branch.closing_norm, self.linear(branch.writer, mixed))

    def _attend(self, *projected: Tensor) -> Tensor:
        size, cap = self.architecture.head_size, self.architecture.attention_cap
        q, k, v = (each.unflatten(2, (-1, size)).transpose(1, 2) for each in projected)
        start = self.cache.length if self.cache else 0
        places = torch.arange(start + q.shape[2], device=q.device)
        q, k = self.norm("attn_q_norm", q), self.norm("attn_k_norm", k)
        if self.frequencies is not None:
            q, k = (_rotated(each, places[start:, None] * self.frequencies) for each in (q, k))
        if self.cache:
            k, v = self.cache.extend(k, v)
        if not (start or cap) and len(places) <= (self.window or len(places)):
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return mixed.transpose(1, 2).flatten(2)
        # Each group's queries are stacked, as (batch, groups, heads * tokens, head size).
        scores = q.reshape(*k.shape[:2], -1, size) @ k.mT * size**-0.5
        back = (places[start:, None] - places).repeat(q.shape[1] // k.shape[1], 1)
        hidden = (back < 0) | (back >= (self.window or len(places)))
        mixed = _capped(scores, cap).masked_fill(hidden, -torch.inf).softmax(-1) @ v
        return mixed.view(q.shape).transpose(1, 2).flatten(2)


class OutputLayer(_Part):
    """Maps final states to logits."""

    def __init__(self, model: Decoder, device: torch.device) -> None:
        super().__init__(model, {"output.weight": model.head}, device)

    def __call__(self, states: Tensor) -> Tensor:
        return _capped(self.linear("output", states), self.architecture.logit_cap)


class FinalNorm(_Part):
    def __init__(self, model: Decoder, device: torch.device) -> None:
        super().__init__(model, {n: n for n in model.weights if "output_norm" in n}, device)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm("output_norm", x)


def embed(model: Decoder, ids: Tensor, device: torch.device, start: int = 0) -> Tensor:
    """From (batch, tokens), the first of which has the position `start`."""
    x = model.tensor(EMBEDDING, ids.flatten().cpu()).unflatten(0, ids.shape)
    if POSITIONS in model.weights:
        x = x + model.tensor(POSITIONS, torch.arange(start, start + ids.shape[1]))
    return x.to(device) * embedding_scale(model.architecture)


def embedding_scale(architecture: DecoderShape) -> float:
    return architecture.width**0.5 if architecture.family.gemma else 1.0


@torch.no_grad()
def final_states(
    model: Decoder, texts: Sequence[Tensor], device: torch.device, reporter: Reporter | None = None
) -> list[Tensor]:
    """For each text's ids, the (tokens, width) that the output layer reads."""
    states, layers = [embed(model, ids[None], device) for ids in texts], model.architecture.layers
    for index in range(layers):
        layer = DecoderLayer(model, index, device)
        states = [layer(x) for x in states]
        if reporter:
            reporter.progress("scoring", (index + 1) / layers)
    norm = FinalNorm(model, device)
    return [norm(x[0]) for x in states]


def frequencies(architecture: DecoderShape, kind: str, *, scaled: bool = True) -> Tensor:
    """The angle that each pair of a head's channels turns by from one token to the next."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, size = architecture.rope(kind), architecture.head_size
    if scaled and rope["rope_type"] != "default":
        named = kind if kind in architecture.config.rope_parameters else None
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](architecture.config, layer_type=named)[0]
    return 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x
