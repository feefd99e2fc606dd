"""Running a model at a lower resolution, behind the inputs and outputs that it had.

A resize goes in front of the graph, and outputs that have a value for each position are resized
back. Objects then look smaller than they did in training, which a tighter crop partly undoes
(Touvron et al., "Fixing the train-test resolution discrepancy", 2019). Unlike there, the crop is
taken inside the model, from the image that the source was given.
"""

from math import log2, prod

from secateur.model.graph import Value
from secateur.model.layers import CONVOLUTIONS
from secateur.model.module import Model
from secateur.prune.resizing import InapplicableError, Resizer

Sides = tuple[int, int]
"""Height and width."""

_RUNGS = 24  # at least so many steps make up the shorter side
_SMALLEST = 0.3  # of each side


def image_size(model: Model) -> Sides:
    return tuple(model.shapes[_images(model)[0]].shape[2:])


def smaller_sizes(model: Model) -> list[Sides]:
    """The sizes worth trying that the graph can follow, the largest first."""
    full, patch = image_size(model), _patch_size(model)
    step = patch * 2 ** max(0, int(log2(min(full) / _RUNGS / patch)))
    sizes, refusal = [], InapplicableError("the input is too small already")
    for side in range((min(full) - 1) // step * step, int(_SMALLEST * min(full)), -step):
        height, width = (round(length * side / min(full) / step) * step for length in full)
        try:
            _follow(model, (height, width), full)
            sizes.append((height, width))
        except InapplicableError as error:
            refusal = error
    if not sizes:
        raise refusal
    return sizes


def may_crop(model: Model) -> bool:
    """Outputs that say where something is must keep their frame."""
    flat = all(model.shapes[output].ndim <= 2 for output in model.graph.outputs)
    return flat and not model.card.task_info.dense


def lower_resolution(model: Model, size: Sides, crop: Sides | None = None) -> Model:
    """The model on the central `crop` of its images, resized to `size`. It shares its tensors."""
    return _follow(model, size, crop or image_size(model)).finish()


def _follow(model: Model, size: Sides, crop: Sides) -> Resizer:
    editor, full = Resizer(model), image_size(model)
    for image in _images(model):
        value = image
        for axis, length, kept in zip((2, 3), full, crop, strict=True):
            if kept < length:
                start = (length - kept) // 2
                value = editor.call("slice.Tensor", value, axis, start, start + kept)
        editor.redirect(image, value if crop == size else _resize(editor, value, size))
    for node in model.graph.nodes:
        editor.follow(node)
    for output in model.graph.outputs:
        if editor.changed_axes(output):
            editor.redirect(output, _restored(editor, output))
    return editor


def _restored(editor: Resizer, output: Value) -> Value:
    """An output at its old size: a map, or a sequence of patches behind some other tokens."""
    (old, new), axes = editor.both_shapes(output), editor.changed_axes(output)
    value = editor.current(output)
    if editor.shapes[value].is_floating_point():
        if len(old) == 4 and min(axes) >= 2:
            return _resize(editor, value, (old[2], old[3]))
        if len(old) == 3 and axes == [1] and (grid := editor.grid_of(old[1], new[1])):
            prefix = old[1] - prod(grid.old)
            patches = editor.call("slice.Tensor", value, 1, prefix)
            patches = editor.call("transpose.int", patches, 1, 2)
            patches = editor.call("unflatten.int", patches, 2, grid.new)
            patches = editor.call("flatten.using_ints", _resize(editor, patches, grid.old), 2)
            patches = editor.call("transpose.int", patches, 1, 2)
            others = editor.call("slice.Tensor", value, 1, 0, prefix)
            return editor.call("cat.default", [others, patches], 1) if prefix else patches
    raise InapplicableError("an output's size follows the input's, and it cannot be resized back")


def _resize(editor: Resizer, value: Value, size: tuple[int, ...]) -> Value:
    return editor.call("upsample_bilinear2d.vec", value, list(size), False, None)


def _images(model: Model) -> list[Value]:
    """The first input that is an image, and any others of its size."""
    inputs = {Value(name): model.shapes[Value(name)] for name in model.graph.inputs}
    sizes = {v: x.shape[2:] for v, x in inputs.items() if x.ndim == 4 and x.is_floating_point()}
    if not sizes:
        raise InapplicableError("the model takes no image")
    if model.card.dims:
        raise InapplicableError("the input's size is free, so the caller chooses it")
    return [value for value, size in sizes.items() if size == next(iter(sizes.values()))]


def _patch_size(model: Model) -> int:
    """The side of the patches that the first convolution cuts the image into; otherwise 1."""
    first = next((node for node in model.graph.nodes if node.kind in CONVOLUTIONS), None)
    if first and model.shapes[first["weight"]].shape[-1] == first["stride"][-1]:
        return first["stride"][-1]
    return 1
