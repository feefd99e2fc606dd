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
    if fitting == ["yolo_end2end"]:  # its outputs do not show how many there are
        fields["num_classes"] = _stated_width(card, options) or card.num_classes
    yolo, channels = fitting[0].startswith("yolo"), card.input_size[0]
    if card.resize in (None, "crop"):
        fields["resize"] = "letterbox" if yolo else "stretch"
    if yolo and card.mean is None:
        fields |= {"mean": (0.0,) * channels, "std": (1.0,) * channels}
    return card.model_copy(update=fields)


def _problems(model: Model, names: list[Any], options: ModelOptions) -> dict[str, str | None]:
    """Why each layout does not fit: by the shapes, and then by the values for an image of noise."""
    card, shapes = model.card, tensors_of(model.shapes[model.graph.output])
    shaped = [n for n in names if card.takes_images and LAYOUTS[n].decode(shapes, card)]
    problems: dict[str, str | None] = {name: f"is {LAYOUTS[name].expects}" for name in names}
    if not shaped:
        return problems
    with malformed("graph"):
        inputs = [x.sigmoid() if x.is_floating_point() else x for x in examples(card, 1)]
        values = outputs(model, tuple(inputs))
    card = card.model_copy(update={"num_classes": _stated_width(card, options)})
    problems |= {name: _misfit(name, values, card) for name in shaped}
    if len(fitting := [name for name in shaped if problems[name] is None]) > 1:
        doubts = {name: _doubt(name, values, card) for name in fitting}
        if not all(doubts.values()):
            problems |= doubts
    if problems.get("yolo_end2end", "") is None and card.num_classes is None:
        problems["yolo_end2end"] = "fits, but only with `classes` or `num_classes` to count them"
    return problems


def _stated_width(card: Card, options: ModelOptions) -> int | None:
    """How many classes the user or the source says that there are."""
    offset = card.class_offset if options.class_offset is None else options.class_offset
    return options.num_classes or (None if offset else len(card.classes or ()) or None)


def _misfit(name: str, values: list[Tensor], card: Card) -> str | None:
    decoded = LAYOUTS[name].decode(values, card)
    assert decoded is not None
    if not _are_shares(values[0][..., 4] if name == "yolo_end2end" else decoded.scores):
        return "has scores from 0 to 1, where this model has other numbers"
    if name.startswith("detr") and not _are_shares(values[1]):
        return "has boxes as shares of the image, where this model has other numbers"
    if decoded.boxes.abs().max() <= _LEAST_EXTENT:
        return "has boxes in input pixels, where this model's seem to be shares of the image"
    if name == "yolo_end2end":
        return _misfit_of_rows(values[0], card)
    if card.num_classes not in (None, count := decoded.scores.shape[2]):
        return f"would have {count} classes, and the model has {card.num_classes}"
    return None


def _misfit_of_rows(rows: Tensor, card: Card) -> str | None:
    classes = rows[..., 5]
    if (classes != classes.round().abs()).any():
        return "ends each row in a class's number, where this model has other numbers"
    if card.num_classes and classes.max() >= card.num_classes:
        return f"would have a class {classes.max():.0f}, and the model has {card.num_classes}"
    return None


def _doubt(name: str, values: list[Tensor], card: Card) -> str | None:
    """What speaks against one of two layouts that fit. A trained model sees little in noise."""
    first = values[0]
    if name == "yolov5" and first.shape[2] == 6 and (first[..., 5] != 1).any():
        return "ends each row in a probability, where this model has whole numbers"
    if name == "yolo_end2end" and not _mostly(first[..., 2:4] >= first[..., :2], share=0.9):
        return "has corners, where this model seems to have centres and sizes"
    if name == "detr" and not _mostly(first.argmax(2) == first.shape[2] - 1):
        return 'ends in "no object", which this model seldom chooses'
    if name == "detr_sigmoid" and not _mostly(first.amax(2) < 0):
        return "would find objects everywhere"
    return None


def _mostly(truths: Tensor, share: float = 0.5) -> bool:
    return bool(truths.float().mean() > share)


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
