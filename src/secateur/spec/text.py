"""What a text model's card says of its tokenizer."""

from secateur.spec.base import Record

TOKENIZER_FILE = "tokenizer.json"


class TextCard(Record):
    max_length: int
    """Longer texts are cut to this many tokens."""
