"""The lines of the deployment code that turn texts into a text model's inputs."""

from secateur.spec.models import Card
from secateur.spec.text import ENCODING_FIELDS, TOKENIZER_FILE


def tokenizing(card: Card) -> tuple[list[str], dict[str, str]]:
    """The lines, and an expression for each input."""
    assert card.text
    pair = '; a pair is ("one text", "another")' * card.text.joins_pairs
    lines = [
        "from tokenizers import Tokenizer",
        "",
        f'tokenizer = Tokenizer.from_file("{TOKENIZER_FILE}")  # it cuts and pads as it should',
        f'batch = tokenizer.encode_batch(["A fine film."])  # any number{pair}',
    ]
    for each in card.signature:
        field = ENCODING_FIELDS.get(each.name, "ids")
        lines.append(f"{each.name} = np.array([text.{field} for text in batch], np.{each.dtype})")
    return lines, {each.name: each.name for each in card.signature}
