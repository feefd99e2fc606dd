"""What a text model's card says of how it reads texts."""

from pydantic import Field

from secateur.spec.base import Record

TOKENIZER_FILE = "tokenizer.json"
ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
"""For each input that a text model may take, its field in a `tokenizers.Encoding`."""


class TextCard(Record):
    max_length: int = Field(ge=2, le=65_536)
    """Longer texts are cut to this many tokens."""
    joins_pairs: bool = True
    """Whether it reads a pair as one input, as a reranker does. An embedder reads each alone."""
    prompt: str = Field(default="", max_length=2**16)
    """What its source puts before every text, such as "query: "."""
