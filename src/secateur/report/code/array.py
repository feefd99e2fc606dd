"""The code that lays out and scales an array."""

from collections.abc import Iterator

from secateur.report.code.parts import Placeholder, Preparation, Slot
from secateur.spec.models import Card
from secateur.spec.previews import Wiring


def prepare(card: Card, wiring: Wiring, slot: Slot) -> Preparation:
    if card.inputs and not wiring.array:  # the samples are the model's very inputs
        return Preparation([], [], {})
    return Preparation.of_x([], [*_array(card, wiring, slot)], card, wiring)


def _array(card: Card, wiring: Wiring, slot: Slot) -> Iterator[str]:
    shape = wiring.array or card.input_size
    what = "as the dataset has it" if wiring.array else "prepared as in training"
    resized = ", but at the model's size" * wiring.fitted
    zeros = slot("sample", Placeholder(f"np.zeros({shape})"))
    yield f"x = {zeros}  # one sample, {what}{resized}"
    if wiring.axes:
        shape = tuple(shape[axis] for axis in wiring.axes)
        yield f"x = x.transpose{wiring.axes}"
    if shape != card.input_size:
        yield f"x = x.reshape({card.input_size})"
    if wiring.white:
        yield f"x = x / {wiring.white:g}"
    if not wiring.normalized:
        yield from normalising(card)


def normalising(card: Card) -> Iterator[str]:
    if card.channel_order == "bgr":
        yield "x = x[::-1]  # blue first"
    axes = (-1, *[1] * (len(card.input_size) - 1))
    for sign, values in (("-", card.mean), ("/", card.std)):
        if values:
            yield f"x = x {sign} np.reshape({[float(f'{x:.6g}') for x in values]}, {axes})"
