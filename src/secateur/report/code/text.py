"""The code that makes tokens of a text."""

from collections.abc import Iterator

from secateur.report.code.parts import Preparation, Slot
from secateur.spec.models import Card
from secateur.spec.previews import Wiring
from secateur.spec.text import ENCODING_FIELDS, TOKENIZER_FILE, window_of


def prepare(card: Card, wiring: Wiring, slot: Slot) -> Preparation | None:
    if card.modality != "text" or wiring.samples == "arrays":
        return None
    opening = f"tokenizer = Tokenizer.from_file({slot('tokenizer', TOKENIZER_FILE)})"
    reading = _in_windows if card.task_info.windowed else _in_one_batch
    lines = [*reading(card, wiring, opening, slot)]
    fields = [ENCODING_FIELDS.get(each.name, "ids") for each in card.signature]
    for field, each in zip(fields, card.signature, strict=True):
        lines.append(f"{field} = np.array([row.{field} for row in batch], np.{each.dtype})")
    return Preparation(["from tokenizers import Tokenizer"], lines, dict(enumerate(fields)))


def _in_one_batch(card: Card, wiring: Wiring, opening: str, slot: Slot) -> Iterator[str]:
    text, sample = card.text, card.task_info.sample
    assert text
    pair = '; a pair is ("one text", "another")' * (text.joins_pairs and isinstance(sample, str))
    yield f"texts = [{slot('sample', sample)}]  # any number{pair}"
    yield f"{opening}  # it cuts and pads as it should"
    prompts = {"query": text.query_prompt, "document": text.document_prompt}
    if wiring.samples == "queries" and any(prompts.values()):
        yield f"prompts = {slot('prompts', prompts)}"
        yield f"texts = [prompts[{slot('role', 'query')}] + text for text in texts]"
    elif wiring.samples != "queries" and text.prompt:
        yield f"texts = [{slot('prompt', text.prompt)} + text for text in texts]"
    yield "batch = tokenizer.encode_batch(texts)"


def _in_windows(card: Card, wiring: Wiring, opening: str, slot: Slot) -> Iterator[str]:
    assert card.text
    pairs = not isinstance(sample := card.task_info.sample, str)
    names, (length, overlap) = (
        "question, context" if pairs else "text",
        window_of(card.text, pairs=pairs),
    )
    yield f"{names} = {slot('sample', sample)}"
    yield opening
    strategy = ', strategy="only_second"' * pairs
    yield f"tokenizer.enable_truncation({length}, stride={overlap}{strategy})"
    yield f"first = tokenizer.encode({names})"
    yield "batch = [first, *first.overflowing]  # windows over a long text"
