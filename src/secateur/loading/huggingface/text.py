"""A Hugging Face text encoder's tokenizer, inputs and outputs."""

import inspect
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import normalizers
from torch import Tensor, nn

from secateur.loading.huggingface.networks import Blueprint, keep_outputs
from secateur.loading.huggingface.pooling import (
    attach_pooling,
    last_token,
    read_embedder,
    read_encoder_settings,
)
from secateur.loading.huggingface.repository import Repository
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import Card, ModelOptions
from secateur.spec.text import TOKENIZER_FILE, TextCard

REFERENCE_LENGTH = 32
"""The tokens that MACs and latency are for, until a dataset or a target says otherwise."""
_USUAL_LIMIT = 8192
"""For a model that states no limit of its own."""
_MOST_TOKENS = 65_536

_OLD_VOCABULARIES = (
    "vocab.txt",
    "vocab.json",
    "spm.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_COMPANIONS = ("merges.txt", "added_tokens.json")


class TextModel:
    def __init__(self, repository: Repository, blueprint: Blueprint, options: ModelOptions) -> None:
        if len(options.input_size or [0]) != 1:
            raise InvalidRequestError("input_size: a text model's is [tokens]; or leave it out")
        self.repository, self.blueprint, self.options = repository, blueprint, options
        self.tokenizer = read_tokenizer(repository, blueprint.config)
        self.embedder = None if blueprint.head else read_embedder(repository)
        self.settings = read_encoder_settings(repository, decisive=self.embedder is not None)

    def attach(self, network: Any) -> tuple[dict[str, Tensor], Card]:
        """Give the network its final outputs. Returns an example of its inputs, and its card."""
        if self.blueprint.head:
            keep_outputs(network, self.blueprint.outputs)
            _read_last_real_token(network)
            notes = []
        else:
            notes = attach_pooling(network, self.embedder, self.repository)
        longest = self._longest(network)
        (length,) = self.options.input_size or (min(REFERENCE_LENGTH, longest),)
        if not 4 <= length <= longest:
            raise InvalidRequestError(f"input_size: give a length from 4 to {longest} tokens")
        card = Card(
            input_size=(length,),
            text=TextCard(
                max_length=longest,
                joins_pairs=bool(self.blueprint.head),
                **(self.embedder.reading if self.embedder else {}),
            ),
            tokenizer=self._tokenizer_file(longest),
            notes=notes,
        )
        return self._example(network, length), card

    def _longest(self, network: Any) -> int:
        """sentence-transformers' own limit overrides the others, but for a table of positions."""
        limits = [self.settings.get("max_seq_length")]
        if not limits[0]:
            positions = getattr(network.config, "max_position_embeddings", None)
            limits = [self.tokenizer.model_max_length, positions]
        # "No limit" is written as -1 or as 10^30.
        stated = [n for n in (*limits, _table_of_positions(network)) if n and 0 < n < 2**31]
        return min(int(min(stated, default=_USUAL_LIMIT)), _MOST_TOKENS)

    def _tokenizer_file(self, longest: int) -> str:
        """It cuts and pads by itself, so that deploying it takes no further settings."""
        backend = self.tokenizer.backend_tokenizer
        if self.settings.get("do_lower_case"):
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        backend.enable_truncation(longest, direction=self.tokenizer.truncation_side)
        pad_id = self.tokenizer.pad_token_id
        if pad_id is None:
            pad_id = getattr(self.blueprint.config, "pad_token_id", None) or 0
        backend.enable_padding(pad_id=pad_id, pad_token=backend.id_to_token(pad_id))
        return backend.to_str()

    def _example(self, network: Any, length: int) -> dict[str, Tensor]:
        words = self.tokenizer.backend_tokenizer.get_vocab_size()
        if words > (rows := len(network.get_input_embeddings().weight)):
            raise InvalidModelError(
                f"its tokenizer has {words:,} tokens and its embeddings {rows:,}; save the model "
                "with its own tokenizer"
            )
        mask = torch.ones(2, length, dtype=torch.int64)
        mask[1, length // 2 :] = 0
        example = {"input_ids": torch.randint(words, (2, length)), "attention_mask": mask}
        # XLNet only compares the segments, so it has no table of them.
        segments = getattr(network.config, "type_vocab_size", 2)
        takes = inspect.signature(network.forward).parameters
        if segments and "token_type_ids" in {*self.tokenizer.model_input_names} & {*takes}:
            example["token_type_ids"] = (1 - mask) * min(segments - 1, 1)
        return example


def read_tokenizer(repository: Repository, config: Any) -> Any:
    """Read from a copy of its files, whose settings name no other file and no code."""
    from transformers import AutoTokenizer

    vocabulary = next(filter(repository.find, (TOKENIZER_FILE, *_OLD_VOCABULARIES)), None)
    if vocabulary is None:
        raise InvalidModelError(
            f"it has no tokenizer ({TOKENIZER_FILE} or vocab.txt); add one with "
            "tokenizer.save_pretrained(folder)"
        )
    given = {
        **(repository.json("special_tokens_map.json") or {}),
        **(repository.json("tokenizer_config.json") or {}),
    }
    settings = {key: value for key, value in given.items() if _is_plain_setting(key, value)}
    with TemporaryDirectory() as folder:
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        for name in (vocabulary, *_COMPANIONS * (vocabulary != TOKENIZER_FILE)):
            if path := repository.find(name):
                shutil.copyfile(path, Path(folder, name))
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _is_plain_setting(key: str, value: Any) -> bool:
    names = ("tokenizer_class", "added_tokens_decoder", "model_input_names", "truncation_side")
    return isinstance(value, bool | int | float) or key in names or key.endswith("_token")


def _table_of_positions(network: nn.Module) -> int | None:
    """How many tokens its position embeddings allow. RoBERTa's start behind the padding index."""
    for name, module in network.named_modules():
        if name.endswith(("position_embeddings", "wpe")) and isinstance(module, nn.Embedding):
            return module.num_embeddings - (module.padding_idx or -1) - 1
    return None


def _read_last_real_token(network: Any) -> None:
    """XLNet's head reads the last position, expecting padding on the left. Ours is on the right."""

    def keep_last(_encoder: nn.Module, _args: Any, inputs: Any, output: Any) -> Any:
        mask = inputs["attention_mask"].unsqueeze(-1).float()
        output["last_hidden_state"] = last_token(output["last_hidden_state"], mask)[:, None]
        return output

    if getattr(getattr(network, "sequence_summary", None), "summary_type", None) == "last":
        network.base_model.register_forward_hook(keep_last, with_kwargs=True)
