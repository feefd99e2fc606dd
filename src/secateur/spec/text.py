"""What a text model's card says of how it reads texts."""

from typing import Annotated, Literal

from pydantic import Field

from secateur.spec.base import Record

TOKENIZER_FILE = "tokenizer.json"
ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
"""For each input that a text model may take, its field in a `tokenizers.Encoding`."""
LONGEST_ANSWER = 30
"""In tokens. This, and the two below, are what BERT's authors used on SQuAD."""
_QUESTION_WINDOW, _OVERLAP = 384, 128

Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
Prompt = Annotated[str, Field(max_length=2**16)]


class TextCard(Record):
    max_length: int = Field(ge=2, le=65_536)
    """Longer texts are cut to this many tokens."""
    joins_pairs: bool = True
    """Whether it reads a pair as one input, as a reranker does. An embedder reads each alone."""
    prompt: Prompt = ""
    """What goes before a text that is neither a query nor a passage."""
    query_prompt: Prompt = ""
    document_prompt: Prompt = ""
    pools_prompts: bool = True
    """False where its source leaves a prompt's tokens out of the pooling."""
    similarity: Similarity = "cosine"
    """What an embedder's vectors are compared by."""


def window_of(text: TextCard, *, pairs: bool) -> tuple[int, int]:
    """The tokens of a window over a long text, and those that it shares with the next."""
    length = min(text.max_length, _QUESTION_WINDOW) if pairs else text.max_length
    return length, min(_OVERLAP, length // 3)
