"""The code that frames a picture as it was framed for the scores."""

import json
from collections.abc import Iterator

from secateur.report.code.array import normalising
from secateur.report.code.parts import Preparation, Slot
from secateur.spec.models import Card
from secateur.spec.previews import Wiring

_PADDING_GREY = 114


def prepare(card: Card, wiring: Wiring, slot: Slot) -> Preparation | None:
    """With no data, the input's shape tells whether the model takes pictures."""
    likely = wiring.samples is None and card.takes_images and card.input_size[0] in (1, 3)
    if not (frame := card.input_size if likely else wiring.frame):
        return None
    imports = ["import transformers"] * bool(card.processor) + ["from PIL import Image, ImageOps"]
    return Preparation.of_x(imports, [*_picture(card, frame, wiring, slot)], card, wiring)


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
    yield from normalising(card)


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
