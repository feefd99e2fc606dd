"""Finding and checking the layout of a detector's outputs."""

from typing import Any

from torch import Tensor

from secateur.model.comparison import outputs
from secateur.model.inputs import examples
from secateur.model.module import Model
from secateur.model.validation import malformed
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card, ModelOptions
from secateur.tasks.detection.layouts import LAYOUTS, tensors_of

_YOLOS = ("yolov5", "yolov8")
_ROUNDING = 1e-3
_LEAST_EXTENT = 2.0  # boxes that never pass this are shares of the image, not pixels
_WRAP = "wrap the model in a module that returns corners and scores, with detections='xyxy'"


def with_layout(model: Model, options: ModelOptions) -> Card:
    """The model's card with its layout, if it is said to be a detector or is plainly one."""
    card = model.card
    task = options.task or ("detection" if options.detections else card.task)
    if task not in ("detection", None):
        return card.model_copy(update={"detections": None})
    stated = options.detections or card.detections
    problems: dict[str, str | None]
    if stated and card.num_classes and not options.detections:  # checked when it was first loaded
        problems = {stated: None}
    else:
        problems = _problems(model, [stated] if stated else list(LAYOUTS), options)
    fitting = [name for name, problem in problems.items() if problem is None]
    if len(fitting) != 1:
        if task is None:
            return card
        raise _refusal(model, problems, fitting)
    _check_options(options)

    fields: dict[str, Any] = {"task": "detection", "detections": fitting[0], "crop": 1.0}
    fields["task_guessed"] = task is None or (card.task_guessed and not options.detections)
    yolo, channels = fitting[0] in _YOLOS, card.input_size[0]
    if card.resize in (None, "crop"):
        fields["resize"] = "letterbox" if yolo else "stretch"
    if yolo and card.mean is None:
        fields |= {"mean": (0.0,) * channels, "std": (1.0,) * channels}
    return card.model_copy(update=fields)


def _problems(model: Model, names: list[Any], options: ModelOptions) -> dict[str, str | None]:
    """Why each layout does not fit: by the shapes, and then by the values for an image of noise."""
    card = model.card
    shapes = tensors_of(model.shapes[model.graph.output])
    shaped = [
        name
        for name in names
        if len(card.input_size) == 3 and LAYOUTS[name].decode(shapes, card.input_size[1:])
    ]
    problems: dict[str, str | None] = {name: f"is {LAYOUTS[name].expects}" for name in names}
    if shaped:
        with malformed("graph"):
            inputs = [x.sigmoid() if x.is_floating_point() else x for x in examples(card, 1)]
            values = outputs(model, tuple(inputs))
        offset = card.class_offset if options.class_offset is None else options.class_offset
        named = 0 if offset else len(card.classes or ())
        problems |= {name: _misfit(name, values, card.input_size[1:], named) for name in shaped}
    return problems


def _misfit(name: str, values: list[Tensor], sides: tuple[int, ...], named: int) -> str | None:
    decoded = LAYOUTS[name].decode(values, sides)
    assert decoded is not None
    if not _are_shares(decoded.scores):
        return "has scores from 0 to 1, where this model has other numbers"
    if name == "detr" and not _are_shares(values[1]):
        return "has boxes as shares of the image, where this model has other numbers"
    if decoded.boxes.abs().max() <= _LEAST_EXTENT:
        return "has boxes in input pixels, where this model's seem to be shares of the image"
    if named not in (0, count := decoded.scores.shape[2]):
        return f"would have {count} classes, and the model names {named}"
    return None


def _are_shares(values: Tensor) -> bool:
    return bool(((values >= -_ROUNDING) & (values <= 1 + _ROUNDING)).all())


def _refusal(model: Model, problems: dict[str, str | None], fitting: list[str]) -> Exception:
    shapes = ", ".join(
        f"({', '.join(['N', *map(str, x.shape[1:])])})"
        for x in tensors_of(model.shapes[model.graph.output])[:6]
    )
    if fitting:
        return InvalidRequestError(
            f"detections: the outputs {shapes} could be {' or '.join(fitting)}; state which"
        )
    reasons = "; ".join(f"{name} {problem}" for name, problem in problems.items())
    fix = f"leave `detections` out to have it inferred, or {_WRAP}" if len(problems) == 1 else _WRAP
    return InvalidRequestError(f"detections: the outputs {shapes} do not fit ({reasons}); {fix}")


def _check_options(options: ModelOptions) -> None:
    if options.resize == "crop" or options.crop not in (None, 1):
        raise InvalidRequestError(
            "resize: a crop would hide objects from a detector; write letterbox or stretch, and "
            "leave `crop` out"
        )
    if options.keep_classes:
        raise InvalidRequestError(
            f"keep_classes: a detector's head is not cut by class; {_WRAP}, and pick the classes' "
            "scores there"
        )
