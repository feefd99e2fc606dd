"""The code that takes a user's sample through the ONNX file to an answer.

A report shows it, and every job runs it. So whatever a user's file supplies, such as a name, enters
only through a `Slot`, which spells it out for the report and refers to it for the run.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from secateur.report.detection_code import detection_code
from secateur.spec.models import Card, Input
from secateur.spec.previews import Wiring
from secateur.spec.quantization import file_name
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.speed import Target
from secateur.spec.text import ENCODING_FIELDS, TOKENIZER_FILE, window_of

Slot = Callable[[str, Any], str]
"""Gives the source text for a value, from a key of our own and what the report shows there."""

_MOST_NAMES = 20
_PADDING_GREY = 114


class Placeholder(str):
    """An expression that stands for the user's own sample."""


def spelt_out(key: str, value: Any) -> str:
    if isinstance(value, Placeholder):
        return value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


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
    imports = ["import numpy as np", f"import {runtime.package}{needs}"]
    feeds = [
        slot(f"input {place}", Placeholder(filler("np", card, each)))
        for place, each in enumerate(card.signature)
    ]
    batch = "x[None]" + f".repeat({wiring.batch}, 0)" * (wiring.batch > 1) + ".astype(np.float32)"
    preparing: list[str] = []
    if card.text and wiring.samples != "arrays":
        imports.append("from tokenizers import Tokenizer")
        preparing, feeds = _tokenizing(card, wiring, slot)
    elif frame := _frame(card, wiring):
        imports += ["import transformers"] * bool(card.processor)
        imports.append("from PIL import Image, ImageOps")
        preparing = [*_picture(card, frame, wiring, slot)]
        feeds[card.main_input] = batch
    elif wiring.array or not card.inputs:
        preparing = [*_array(card, wiring, slot)]
        feeds[card.main_input] = batch
    names = card.onnx.input_names if card.onnx else [each.name for each in card.signature]
    pairs = enumerate(zip(names, feeds, strict=True))
    given = ", ".join(f"{slot(f'name {place}', name)}: {feed}" for place, (name, feed) in pairs)
    return LoadingCode(
        "\n".join(imports),
        "\n".join([*preparing, f"inputs = {{{given}}}"]),
        runtime.loading[target.device].format(file=slot("file", file)),
        "\n".join(_answering(card, runtime.calling, wiring, slot)),
    )


def filler(library: str, card: Card, given: Input, options: str = "") -> str:
    """Code for a valid batch of one."""
    fill = "ones" if given.mask == "real" else "zeros"
    return f"{library}.{fill}({card.shape_of(given, 1)}, dtype={library}.{given.dtype}{options})"


def _frame(card: Card, wiring: Wiring) -> tuple[int, ...] | None:
    """What pictures are brought to. With no data, it is judged by the input's shape."""
    if wiring.samples is None and len(card.input_size) == 3 and card.input_size[0] in (1, 3):
        return card.input_size
    return wiring.frame


def _tokenizing(card: Card, wiring: Wiring, slot: Slot) -> tuple[list[str], list[str]]:
    """The lines, and an expression for each input."""
    opening = f"tokenizer = Tokenizer.from_file({slot('tokenizer', TOKENIZER_FILE)})"
    reading = _in_windows if card.task_info.windowed else _in_one_batch
    lines = [*reading(card, wiring, opening, slot)]
    fields = [ENCODING_FIELDS.get(each.name, "ids") for each in card.signature]
    for field, each in zip(fields, card.signature, strict=True):
        lines.append(f"{field} = np.array([row.{field} for row in batch], np.{each.dtype})")
    return lines, fields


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


def _picture(card: Card, frame: tuple[int, ...], wiring: Wiring, slot: Slot) -> Iterator[str]:
    file = slot("sample", "image.jpg")
    yield f"image = ImageOps.exif_transpose(Image.open({file}))  # upright, as it was scored"
    if wiring.white:  # Pillow would clip its values at 255
        levels = f"np.asarray(image) * (255 / {wiring.white:g})"
        yield f"image = Image.fromarray(np.uint8(({levels}).round().clip(0, 255)))"
    yield f'image = image.convert("{"RGB" if frame[0] == 3 else "L"}")'
    if card.detections:
        yield "size = np.array(image.size)"
    if keeps_size(card):
        if card.size_step > 1:
            sides = f"{frame[2]} and {frame[1]}"
            yield f"# The sides may be {sides}, plus any multiple of {card.size_step}."
    elif wiring.fitted:
        yield f"if image.size != {frame[:0:-1]}:  # images of this size were scored as they are"
        yield from (f"    {line}" for line in _framing(card, frame, slot))
    elif frame == card.input_size:
        yield from _framing(card, frame, slot)
    yield "x = np.atleast_3d(image).transpose(2, 0, 1) / 255"
    if frame != card.input_size:
        yield f"x = x.reshape({card.input_size})"
    yield from _normalising(card)


def keeps_size(card: Card) -> bool:
    """Whether the code gives the model each image at its own size."""
    return "height" in card.dims and card.task_info.dense


def _framing(card: Card, frame: tuple[int, ...], slot: Slot) -> Iterator[str]:
    """What `data.image_shape.ImageShape` does, with the same rounding."""
    channels, height, width = frame
    if card.processor:
        settings = json.loads(card.processor)
        name = slot("processor", settings.pop("image_processor_type", ""))
        yield f"processor = getattr(transformers, {name})(**{slot('settings', settings)})"
        yield 'framed = processor(image, return_tensors="pt").pixel_values[0].float().round()'
        yield "framed = framed.clamp(0, 255).byte().permute(1, 2, 0).squeeze(2)"
        yield "image = Image.fromarray(framed.numpy())"
    mode = card.resize or ("stretch" if card.task_info.dense else "crop")
    share = 1 if card.task_info.dense and mode == "stretch" else card.crop
    wide, tall = (int(side / share + 1e-6) for side in (width, height))
    resample = f"Image.{card.interpolation.upper()}"
    if mode == "stretch":
        yield f"image = image.resize(({wide}, {tall}), {resample})"
        if (wide, tall) == (width, height):
            return
    elif mode == "crop":
        yield "w, h = image.size"
        size = f"max({wide}, {tall} * w // h), max({tall}, {wide} * h // w)"
        yield f"image = image.resize(({size}), {resample})"
    else:
        yield f"image = ImageOps.contain(image, ({wide}, {tall}), {resample})"
    half = "({}) // 2" if mode == "letterbox" else "round(({}) / 2)"
    corner = half.format(f"{width} - image.width"), half.format(f"{height} - image.height")
    yield f"frame = Image.new(image.mode, ({width}, {height}), {(_PADDING_GREY,) * channels})"
    yield f"frame.paste(image, ({', '.join(corner)}))  # its centre"
    yield "image = frame"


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
        yield from _normalising(card)


def _normalising(card: Card) -> Iterator[str]:
    if card.channel_order == "bgr":
        yield "x = x[::-1]  # blue first"
    axes = (-1, *[1] * (len(card.input_size) - 1))
    for sign, values in (("-", card.mean), ("/", card.std)):
        if values:
            yield f"x = x {sign} np.reshape({[float(f'{x:.6g}') for x in values]}, {axes})"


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
