"""A tokenizer in GGUF's terms.

llama.cpp has its own code for each kind, chosen by name. The kind is told from the tokenizer's
rules, and never from the model's name.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter, TokenType

from secateur.language.decoder import Decoder
from secateur.language.families import EMBEDDING
from secateur.spec.errors import ExportError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LETTERS = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (rf"{_CONTRACTIONS}|{_LETTERS}\p{{L}}+|\p{{N}}|{_OTHERS}",): "qwen2",
    (rf"{_CONTRACTIONS}|{_LETTERS}\p{{L}}+|\p{{N}}{{1,3}}|{_OTHERS}",): "llama-bpe",
    (
        rf"{_LETTERS}{_UPPER}*{_LOWER}+|{_LETTERS}{_UPPER}+{_LOWER}*|\p{{N}}|"
        + _OTHERS.replace(r"[\r\n]*", r"[\r\n/]*"),
    ): "tekken",
}
"""llama.cpp's name for each way of splitting a text into words, by the steps that it takes."""
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def add_vocabulary(writer: GGUFWriter, model: Decoder) -> None:
    tokenizer = model.tokenizer
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    if (kind := rules["model"]["type"]) != "BPE":
        raise _unknown(f"is of the kind {kind}")
    merges, bytewise = rules["model"]["merges"], not rules["model"].get("byte_fallback")
    known = {place: token for token, place in tokenizer.get_vocab().items()}
    tokens = [known.get(n, f"[PAD{n}]") for n in range(len(model.weights[EMBEDDING]))]
    added = {each["id"]: each["special"] for each in rules["added_tokens"]}

    def type_of(place: int) -> TokenType:
        if not bytewise and _BYTE.fullmatch(tokens[place]):
            return TokenType.BYTE
        if place in added:
            return TokenType.CONTROL if added[place] else TokenType.USER_DEFINED
        return TokenType.NORMAL if place in known else TokenType.UNUSED

    types = [type_of(place) for place in range(len(tokens))]
    if bytewise:
        if (splitter := _SPLITTERS.get(tuple(_splits(rules["pre_tokenizer"])))) is None:
            raise _unknown("splits words by rules of its own")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:  # SentencePiece, which merges the pair with the best score first
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
        for place in added.keys() & range(
            len(tokens)
        ):  # these are matched in the text as it is given
            tokens[place] = tokens[place].replace(_SPACE, " ")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, model)


def _add_special_tokens(writer: GGUFWriter, model: Decoder) -> None:
    tokenizer = model.tokenizer
    others = [each for each in endings(model) if each != tokenizer.eos_token_id]
    for add, token in (
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_eos_token_id, tokenizer.eos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        *zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False),
    ):
        if token is not None and token < model.tokens:
            add(token)
    writer.add_add_bos_token(bool(model.opening))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def endings(model: Decoder) -> list[int]:
    """The tokens at which it stops writing."""
    stated = model.generation.get("eos_token_id")
    tokens = [model.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    return [each for each in tokens if isinstance(each, int) and 0 <= each < model.tokens]


def _splits(step: Any) -> Iterator[str]:
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            for each in steps:
                yield from _splits(each)
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            yield pattern
        case {"type": "ByteLevel", "add_prefix_space": True}:
            yield "a leading space"
        case {"type": "ByteLevel", "use_regex": False}:
            pass
        case {"type": kind}:
            yield kind


def _unknown(why: str) -> ExportError:
    return ExportError(
        f"the model's tokenizer {why}, which llama.cpp cannot follow; take the target "
        '{"runtime": "transformers"}'
    )
