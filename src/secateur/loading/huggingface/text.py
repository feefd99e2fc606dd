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
from secateur.loading.huggingface.pooling import attach_pooling, read_modules
from secateur.loading.huggingface.repository import Repository
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import Card, ModelOptions
from secateur.spec.text import TOKENIZER_FILE, TextCard

REFERENCE_LENGTH = 32
"""The tokens that MACs and latency are for, until a dataset or a target says otherwise."""
_LONGEST = 8192

_OLD_VOCABULARIES = ("vocab.txt", "vocab.json", "spm.model", "sentencepiece.bpe.model")
_COMPANIONS = ("merges.txt", "added_tokens.json")


class TextModel:
    def __init__(self, repository: Repository, blueprint: Blueprint, options: ModelOptions) -> None:
        if len(options.input_size or [0]) != 1:
            raise InvalidRequestError("input_size: a text model's is [tokens]; or leave it out")
        self.repository, self.blueprint, self.options = repository, blueprint, options
        self.tokenizer = _read_tokenizer(repository, blueprint.config)
        self.modules = None if blueprint.head else read_modules(repository)
        self.settings = repository.json("sentence_bert_config.json") or {}

    def attach(self, network: Any) -> tuple[dict[str, Tensor], Card]:
        """Give the network its final outputs. Returns an example of its inputs, and its card."""
        if self.blueprint.head:
            keep_outputs(network, self.blueprint.outputs)
            notes = []
        else:
            notes = attach_pooling(network, self.modules, self.repository)
        limits = (self.settings.get("max_seq_length"), self.tokenizer.model_max_length)
        longest = min(filter(None, (*limits, _positions(network), _LONGEST)))
        (length,) = self.options.input_size or (min(REFERENCE_LENGTH, longest),)
        if not 4 <= length <= longest:
            raise InvalidRequestError(f"input_size: give a length from 4 to {longest} tokens")
        card = Card(
            input_size=(length,),
            text=TextCard(max_length=longest, joins_pairs=bool(self.blueprint.head)),
            tokenizer=self._tokenizer_file(longest),
            notes=notes,
        )
        return self._example(network, length), card

    def _tokenizer_file(self, longest: int) -> str:
        """It cuts and pads by itself, so that deploying it takes no further settings."""
        backend = self.tokenizer.backend_tokenizer
        if self.settings.get("do_lower_case"):
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        backend.enable_truncation(longest, direction=self.tokenizer.truncation_side)
        pad_id = self.tokenizer.pad_token_id or 0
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
        segments = getattr(network.config, "type_vocab_size", 0)
        takes = inspect.signature(network.forward).parameters
        if segments and "token_type_ids" in {*self.tokenizer.model_input_names} & {*takes}:
            example["token_type_ids"] = (1 - mask) * min(segments - 1, 1)
        return example


def _read_tokenizer(repository: Repository, config: Any) -> Any:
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


def _positions(network: nn.Module) -> int | None:
    """How many tokens its position embeddings allow. RoBERTa's start behind the padding index."""
    for name, module in network.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding):
            return module.num_embeddings - (module.padding_idx or -1) - 1
    return getattr(network.config, "max_position_embeddings", None)
