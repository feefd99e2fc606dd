"""The code that takes a user's sample through the ONNX file to an answer.

A report shows it, and every job runs it. So whatever a user's file supplies, such as a name, enters
only through a `Slot`, which spells it out for the report and refers to it for the run.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from secateur.report.code import array, image, text
from secateur.report.code.detection import detection_code
from secateur.report.code.parts import Placeholder, Slot, spelt_out
from secateur.spec.models import Card, Input
from secateur.spec.previews import Wiring
from secateur.spec.quantization import file_name
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.speed import Target

_MOST_NAMES = 20


@dataclass(frozen=True)
class LoadingCode:
    imports: str
    preparing: str
    """From one sample to the dict `inputs`."""
    loading: str
    answering: str
    """From `inputs` to `outputs`, and from those to the task's answer."""

    def __str__(self) -> str:
        return f"{self.imports}\n\n{self.preparing}\n\n{self.loading}\n{self.answering}"


def loading_code(
    file: str, card: Card, target: Target, wiring: Wiring, slot: Slot = spelt_out
) -> LoadingCode:
    """For the target's runtime if that reads ONNX, and otherwise for the default one."""
    runtime = RUNTIMES[target.runtime]
    runtime = runtime if runtime.loading else RUNTIMES[Target().runtime]
    needs = f"  # {runtime.for_int4}" if file == file_name("int4") and runtime.for_int4 else ""
    prepared = (
        text.prepare(card, wiring, slot)
        or image.prepare(card, wiring, slot)
        or array.prepare(card, wiring, slot)
    )
    imports = ["import numpy as np", f"import {runtime.package}{needs}", *prepared.imports]
    feeds = [
        prepared.feeds.get(place) or slot(f"input {place}", Placeholder(filler("np", card, each)))
        for place, each in enumerate(card.signature)
    ]
    names = card.onnx.input_names if card.onnx else [each.name for each in card.signature]
    pairs = enumerate(zip(names, feeds, strict=True))
    given = ", ".join(f"{slot(f'name {place}', name)}: {feed}" for place, (name, feed) in pairs)
    return LoadingCode(
        "\n".join(imports),
        "\n".join([*prepared.lines, f"inputs = {{{given}}}"]),
        runtime.loading[target.device].format(file=slot("file", file)),
        "\n".join(_answering(card, runtime.calling, wiring, slot)),
    )


def filler(library: str, card: Card, given: Input, options: str = "") -> str:
    """Code for a valid batch of one."""
    fill = "ones" if given.mask == "real" else "zeros"
    return f"{library}.{fill}({card.shape_of(given, 1)}, dtype={library}.{given.dtype}{options})"


def _answering(card: Card, call: str, wiring: Wiring, slot: Slot) -> Iterator[str]:
    if card.detections:  # which reads every output
        yield from (f"outputs = {call}", "", *detection_code(card))
        return
    info = card.task_info
    yield f"outputs = {call}" + f"[{wiring.output}]" * (not info.all_outputs)
    if info.windowed and wiring.samples == "arrays":  # token ids have no words to answer with
        return
    if wiring.channels_last and not wiring.decided:
        yield "outputs = outputs.transpose(0, 3, 1, 2)"
    decoding = info.decided if wiring.decided else info.decoding
    if card.text and card.text.similarity != "cosine":
        decoding = f"embedding = outputs[0]  # its similarity is {card.text.similarity}"
    if decoding:
        yield decoding.replace("THRESHOLD", "0.5" if card.activation == "sigmoid" else "0")
    if info.naming and card.classes and len(card.classes) <= _MOST_NAMES and not card.class_offset:
        yield f"classes = {slot('classes', list(card.classes))}"
        yield f"print({info.naming})"
    elif info.naming:
        yield f"print({info.answer})"
