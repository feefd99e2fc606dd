"""What each delivered file is for, and the code that loads it."""

import json
from dataclasses import dataclass

from secateur.report.detection_code import detection_code
from secateur.report.text_usage import tokenizing
from secateur.spec.models import Card, Input
from secateur.spec.quantization import file_name
from secateur.spec.runtimes import RUNTIMES, RuntimeInfo
from secateur.spec.speed import Target
from secateur.spec.text import TOKENIZER_FILE

_MOST_NAMES = 20
_ONNX_FILES = {
    file_name("int8"): "In int8, for ONNX Runtime or OpenVINO on a CPU",
    file_name("fp16"): "In fp16: half the size",
    file_name("int4"): "With 4-bit weights: the smallest, and as fast as the float file",
    file_name(None): "For ONNX Runtime, or any runtime that reads ONNX",
}


@dataclass(frozen=True)
class Usage:
    file: str
    size: int
    purpose: str
    code: str


def usages(files: dict[str, int], card: Card | None, runtime: str | None = None) -> list[Usage]:
    """For files by name, with their sizes. The one that is best to deploy comes first."""
    known = _for_model(card, RUNTIMES.get(runtime or "")) if card else {}
    listed = [Usage(name, files[name], *known[name]) for name in known if name in files]
    return listed + [Usage(n, size, *_for_data(n)) for n, size in files.items() if n not in known]


def _for_model(card: Card, runtime: RuntimeInfo | None) -> dict[str, tuple[str, str]]:
    zeros = ", ".join(
        f"{each.name}=" * each.keyword + _filler("torch", card, each) for each in card.signature
    )
    return {
        **{name: (purpose, _onnx(name, card, runtime)) for name, purpose in _ONNX_FILES.items()},
        TOKENIZER_FILE: ("For `tokenizers`, to make the inputs as the code above does", ""),
        "model.pt2": (
            "For PyTorch, with no need of Secateur or of the model's class",
            'import torch\n\nmodel = torch.export.load("model.pt2").module()\n'
            f"outputs = model({zeros})  # any batch size",
        ),
        "model.safetensors": (
            "For Secateur: to train further, or to compress again",
            'import secateur\n\nmodel = secateur.load_model("model.safetensors")  # an nn.Module\n'
            "outputs = model(model.example())",
        ),
        "masked.pt": (
            "For the original class, with zeros for what was cut, and so no faster",
            'import torch\n\nstate = torch.load("masked.pt", weights_only=True)\n'
            "# your_model.load_state_dict(state)",
        ),
    }


def _for_data(name: str) -> tuple[str, str]:
    if name.endswith(".png"):
        return "A picture of the images, with a row for each class", ""
    if name == "splits.npz":
        return "With the real images for scoring; what a later job on this dataset reads", ""
    purpose = "As class folders" if name.endswith(".zip") else "As NumPy arrays"
    return purpose, f'import secateur\n\ndata = secateur.load_dataset("{name}")'


def _onnx(name: str, card: Card, runtime: RuntimeInfo | None = None) -> str:
    """For the target's runtime if that reads ONNX, and otherwise for the default one."""
    runtime = runtime if runtime and runtime.loading else RUNTIMES[Target().runtime]
    shows_images = len(card.input_size) == 3 and card.input_size[0] in (1, 3)
    lines = ["import numpy as np", f"import {runtime.package}"]
    feeds = {each.name: _filler("np", card, each) for each in card.signature}
    if shows_images:
        lines += _image(card)
    elif card.text:
        tokens, feeds = tokenizing(card)
        lines += tokens
    elif not card.inputs:
        lines += ["", f"x = np.zeros({card.input_size})  # one input, prepared as in training"]
    if shows_images or not card.inputs:
        feeds[card.signature[card.main_input].name] = "x[None].astype(np.float32)"
    pairs = zip(card.onnx.input_names if card.onnx else feeds, feeds.values(), strict=True)
    given = ", ".join(f"{json.dumps(key)}: {value}" for key, value in pairs)
    lines += ["", runtime.loading.format(file=name, inputs=f"{{{given}}}")]
    if card.detections:  # which reads every output, and not only the first
        return "\n".join([*lines[:-1], lines[-1].removesuffix("[0]"), "", *detection_code(card)])
    info, few = card.task_info, card.classes and len(card.classes) <= _MOST_NAMES
    decoding = info.decoding
    if few and info.named_decoding and not card.class_offset:
        decoding = f"classes = {list(card.classes or ())!r}\n{info.named_decoding}"
    threshold = "> 0.5" if card.activation == "sigmoid" else "> 0"
    lines += [decoding.replace("> THRESHOLD", threshold)] * bool(decoding)
    return "\n".join(lines)


def _filler(library: str, card: Card, given: Input) -> str:
    """Code for a valid batch of one."""
    fill = "ones" if given.mask == "real" else "zeros"
    return f"{library}.{fill}({card.shape_of(given, 1)}, dtype={library}.{given.dtype})"


def _image(card: Card) -> list[str]:
    """The preparation that the model was scored with, to within the rounding of a crop."""
    channels, height, width = card.input_size
    fit = f"({width}, {height}), Image.{card.interpolation.upper()}"
    bleed = f", bleed={(1 - card.crop) / 2:.4g}" * (card.crop < 1)
    mode = card.resize or ("stretch" if card.task_info.dense else "crop")
    if mode == "crop":
        resize = [f"image = ImageOps.fit(image, {fit}{bleed})"]
    else:
        share = 1 if card.task_info.dense and mode == "stretch" else card.crop
        size = f"({int(width / share + 1e-6)}, {int(height / share + 1e-6)})"
        scaled = "image.resize(" if mode == "stretch" else "ImageOps.contain(image, "
        resize = [f"image = {scaled}{size}, Image.{card.interpolation.upper()})"]
        if mode == "letterbox" or share != 1:
            resize += [
                f"frame = Image.new(image.mode, ({width}, {height}), {(114,) * channels})",
                f"corner = ({width} - image.width) // 2, ({height} - image.height) // 2",
                "frame.paste(image, corner)",
                "image = frame",
            ]
    if "height" in card.dims and card.task_info.dense:
        resize = [
            f"# The sides may be {width} and {height}, plus any multiple of {card.size_step}."
        ] * (card.size_step > 1)
    pixels = f"np.atleast_3d(image){'[..., ::-1]' * (card.channel_order == 'bgr')} / 255"
    if card.mean:
        pixels = f"({pixels} - {_rounded(card.mean)})"
    if card.std:
        pixels += f" / {_rounded(card.std)}"
    return [
        "from PIL import Image, ImageOps",
        "",
        'image = ImageOps.exif_transpose(Image.open("image.jpg"))  # upright, as it was scored',
        f'image = image.convert("{"RGB" if channels == 3 else "L"}")',
        *["size = np.array(image.size)"] * bool(card.detections),
        *resize,
        f"x = {pixels}",
        "x = x.transpose(2, 0, 1)",
    ]


def _rounded(values: tuple[float, ...]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
