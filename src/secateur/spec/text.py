"""What a text model's card says of its tokenizer."""

from secateur.spec.base import Record


class TextCard(Record):
    max_length: int
    """Longer texts are cut to this many tokens."""
