"""How a job's samples were given and its outputs read, for the code that must do the same."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from secateur.data.batch import Batch
from secateur.data.image_shape import as_float
from secateur.data.retrieval import EmbedderRows
from secateur.data.samples import Array, Arrays, Files
from secateur.data.split import Split
from secateur.data.texts import Texts, Tokens
from secateur.formats.onnx.metadata import fixed_batch
from secateur.model.graph import leaves
from secateur.model.module import Model
from secateur.model.readout import find_readout
from secateur.report.code.image import keeps_size
from secateur.spec.previews import Wiring
from secateur.tasks import task_of


def wiring_of(model: Model, split: Split | None) -> Wiring:
    """`model` is as it is delivered, and not `with_scores`."""
    samples = _of_samples(split) if split else {}
    return Wiring(batch=fixed_batch(model.card) or 1, **_of_outputs(model), **samples)


def given_samples(split: Split, wiring: Wiring) -> Iterator[tuple[Batch, dict[str, Any]]]:
    """Each sample as a batch, and as the user gave it, under the keys of its slots."""
    samples = split.samples
    firsts = split.indices
    if isinstance(samples, Tokens):  # a text's windows make one batch
        firsts = np.unique([samples.as_given(index)[0][0] for index in firsts])
    for index in firsts:
        rows, slots = samples.as_given(index) if isinstance(samples, Tokens) else ([index], {})
        batch = next(replace(split, indices=np.array(rows)).batches(len(rows)))
        given: dict[str, Any] = {f"input {n}": x.numpy() for n, x in enumerate(batch.inputs)}
        if slots:
            given |= slots
        elif wiring.frame:
            given["sample"] = _picture(split, index)
        elif wiring.array:
            given["sample"] = _array(split, index)
        else:
            given["sample"] = given[f"input {split.card.main_input}"][0]
        yield batch, given


def _of_outputs(model: Model) -> dict[str, Any]:
    readout, values = find_readout(model), model.graph.outputs
    if readout.decision or readout.channels_last:
        decided = readout.scores not in values
        place = 0 if decided else values.index(readout.scores)
        return {"output": place, "decided": decided, "channels_last": readout.channels_last}
    shapes = model.shapes[model.graph.output]
    main, tensors = task_of(model.card).main(shapes), (x for x in leaves(shapes) if x is not None)
    return {"output": next((place for place, x in enumerate(tensors) if x is main), 0)}


def _of_samples(split: Split) -> dict[str, Any]:
    samples, frame = split.samples, split.frame
    if isinstance(samples, Texts):
        return {"samples": "queries" if isinstance(samples, EmbedderRows) else "texts"}
    if frame and _are_pictures(split):
        with Image.open(_picture(split, split.indices[0])) as image:
            deep = image.mode.startswith(("I", "F"))
            top = np.asarray(image).max() if image.mode == "F" else None
        return {
            "samples": "pictures",
            "frame": (frame.channels, frame.height, frame.width),
            "fitted": split.has_images and frame.crop is None and not split.card.task_info.dense,
            "white": (2**16 - 1 if top is None else 1 if top <= 1 else 255) if deep else None,
        }
    if not isinstance(samples, Arrays) or split.card.main_input in split.arrays:
        return {"samples": "arrays", "normalized": True}  # they are the model's very inputs
    given, stored = _array(split, split.indices[0]), samples.inputs[split.indices[0]]
    moves = [(2, 0, 1), (1, 2, 0)] if given.ndim == 3 and given.shape != stored.shape else []
    return {
        "samples": "arrays",
        "array": given.shape,
        "fitted": _is_resized(split),
        "axes": next((axes for axes in moves if given.transpose(axes).shape == stored.shape), None),
        "white": None if _is_resized(split) else _white(split),
        "normalized": samples.normalized,
    }


def _are_pictures(split: Split) -> bool:
    samples, frame = split.samples, split.frame
    if frame is None or frame.channels not in (1, 3) or samples.normalized:
        return False
    return isinstance(samples, Files) or (
        samples.inputs.dtype == np.uint8 and samples.inputs.shape[1] in (1, 3)
    )


def _picture(split: Split, index: int) -> io.BytesIO:
    """An image file. Code that takes any size is given one of the size that was scored."""
    samples = split.samples
    if keeps_size(split.card):
        images, _ = samples.read(np.array([index]), split.frame)
        pixels = (255 * as_float(images[0])).round().clamp(0, 255).byte().numpy()
    elif isinstance(samples, Files):
        return io.BytesIO(samples.tree.read(samples.inputs[index]))
    else:
        pixels = samples.inputs[index]
    Image.fromarray(np.moveaxis(pixels, 0, -1) if len(pixels) > 1 else pixels[0]).save(
        file := io.BytesIO(), "PNG", compress_level=0
    )
    return file


def _is_resized(split: Split) -> bool:
    """Whether arrays are images of another size than the model's, which NumPy cannot mend."""
    frame = split.frame
    return frame is not None and split.samples.shape != (frame.channels, frame.height, frame.width)


def _array(split: Split, index: int) -> Array:
    samples = split.samples
    if _is_resized(split):
        return as_float(samples.read(np.array([index]), split.frame)[0][0]).numpy()
    return samples.named.get(samples.name, samples.inputs)[index]


def _white(split: Split) -> float | None:
    """What the arrays were divided by, if anything."""
    samples, some = split.samples, split.indices[:64]
    given = np.abs(samples.named.get(samples.name, samples.inputs)[some].astype(float)).max()
    read = float(as_float(torch.from_numpy(samples.inputs[some])).abs().max())
    return white if read and (white := float(f"{given / read:.5g}")) != 1 else None
