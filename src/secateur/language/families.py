"""The families of decoders that are read, and what sets each apart.

Tensors go by GGUF's names here, which are the same in every family: `blk.3.ffn_up.weight`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from secateur.spec.errors import InvalidModelError

EMBEDDING, POSITIONS, OUTPUT = "token_embd.weight", "position_embd.weight", "output.weight"
SLIDING, FULL = "sliding_attention", "full_attention"

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_GEMMA_2 = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT_2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "blk": "transformer.h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


@dataclass(frozen=True)
class Family:
    architecture: str
    """GGUF's name for it."""
    modules: Mapping[str, str] = field(default_factory=lambda: _LLAMA)
    """The path in `transformers` for each of GGUF's names."""
    activations: tuple[str, ...] = ("silu",)
    ropes: tuple[str, ...] = ("default", "linear")
    """The kinds of rotary positions that llama.cpp has for it. Empty for a table of positions."""
    interleaved: bool = False
    """Whether llama.cpp rotates neighbouring channels, where `transformers` pairs two halves."""
    gemma: bool = False
    """Whether embeddings are scaled by the root of the width, and norms' weights lack their 1."""
    windowed: bool = False
    """Whether llama.cpp lets its layers take turns at a sliding window and the whole text."""
    transposed: bool = False
    """Whether `transformers` keeps a layer's matrices as (inputs, outputs)."""
    cuts_heads: bool = True
    """False where llama.cpp takes the attention to be as wide as the model."""

    def path(self, name: str) -> str:
        """A tensor's key in `transformers`."""
        return ".".join(self.modules.get(part, part) for part in name.split("."))

    def layer_name(self, name: str) -> str:
        """What a user calls the layer that has this tensor."""
        return self.path(name).rpartition(".")[0]


_llama = Family("llama", ropes=("default", "linear", "llama3"), interleaved=True)
_gemma = Family("gemma", activations=_TANH_GELU, gemma=True)
FAMILIES = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": Family("qwen2", cuts_heads=False),
    "qwen3": Family("qwen3"),
    "gemma": _gemma,
    "gemma2": replace(_gemma, architecture="gemma2", modules=_GEMMA_2, windowed=True),
    "gemma3_text": replace(_gemma, architecture="gemma3", modules=_GEMMA_2, windowed=True),
    "gpt2": Family("gpt2", _GPT_2, _TANH_GELU, ropes=(), transposed=True, cuts_heads=False),
}
"""By the `model_type` of a config."""


@dataclass(frozen=True)
class DecoderShape:
    """A config of `transformers`, read alike for every family."""

    config: Any

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @property
    def layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def width(self) -> int:
        return self.config.hidden_size

    @property
    def mlp_width(self) -> int:
        return self._first("intermediate_size", "n_inner") or 4 * self.width

    @property
    def heads(self) -> int:
        return self.config.num_attention_heads

    @property
    def groups(self) -> int:
        """Heads of keys and values, each with the heads of queries that share it."""
        return self._first("num_key_value_heads") or self.heads

    @property
    def head_size(self) -> int:
        return self._first("head_dim") or self.width // self.heads

    @property
    def activation(self) -> str:
        return self._first("hidden_activation", "hidden_act", "activation_function")

    @property
    def epsilon(self) -> float:
        return self._first("rms_norm_eps", "layer_norm_epsilon")

    @property
    def window(self) -> int | None:
        return self._first("sliding_window")

    @property
    def kinds(self) -> list[str]:
        """Each layer's kind of attention."""
        return self._first("layer_types") or [SLIDING if self.window else FULL] * self.layers

    @property
    def period(self) -> int:
        """The layers up to the first that sees the whole text."""
        return [*self.kinds, FULL].index(FULL) + 1

    @property
    def context(self) -> int:
        """The most tokens. Where llama.cpp lacks the family's window, only those within it."""
        unmatched = SLIDING in self.kinds and not self.family.windowed
        return min(self.config.max_position_embeddings, (unmatched and self.window) or 2**31)

    @property
    def attention_cap(self) -> float | None:
        """Gemma 3 keeps the setting, and does not use it."""
        return self.config.attn_logit_softcapping if self.config.model_type == "gemma2" else None

    @property
    def logit_cap(self) -> float | None:
        return self._first("final_logit_softcapping") if self.family.gemma else None

    def rope(self, kind: str) -> Mapping[str, Any]:
        settings = self.config.rope_parameters
        return settings.get(kind, settings)

    def resized(self, kept: list[int], mlp_width: int, groups: int) -> "DecoderShape":
        """With only the `kept` layers, and these widths in each."""
        sizes = {
            "num_hidden_layers": len(kept),
            "n_layer": len(kept),
            "layer_types": [self.kinds[index] for index in kept],
            "intermediate_size": mlp_width,
            "n_inner": mlp_width,
            "num_key_value_heads": groups,
            "num_attention_heads": groups * self.heads // self.groups,
        }
        given = self.config.to_dict()
        given |= {key: size for key, size in sizes.items() if key in given}
        return DecoderShape(type(self.config).from_dict(given))

    def check(self) -> None:
        """Refuse a setting under which llama.cpp would compute something else."""
        config, family = self.config, self.family
        ropes = [self.rope(kind) for kind in set(self.kinds)] if family.ropes else []
        turns = [SLIDING if (n + 1) % self.period else FULL for n in range(self.layers)]
        odd = {
            "activation": self.activation not in family.activations,
            "rope_type": any(rope["rope_type"] not in family.ropes for rope in ropes),
            "partial_rotary_factor": any(r.get("partial_rotary_factor", 1) != 1 for r in ropes),
            "layer_types": family.windowed and self.kinds != turns,
            "attention_bias": family.architecture != "llama" and self._first("attention_bias"),
            "scale_attn_weights": not getattr(config, "scale_attn_weights", True),
        }
        flags = "scale_attn_by_inverse_layer_idx", "add_cross_attention"
        odd |= {name: self._first(name) for name in (*flags, "use_bidirectional_attention")}
        if name := next((name for name, found in odd.items() if found), None):
            raise InvalidModelError(
                f"its config's `{name}` is not one that a {family.architecture} model can have in "
                "a GGUF file; give a model with the family's usual setting"
            )

    def _first(self, *names: str) -> Any:
        return next(filter(None, (getattr(self.config, name, None) for name in names)), None)
