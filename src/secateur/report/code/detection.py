"""Deployment code for a detector: from its ONNX outputs to the boxes that it was scored by."""

from secateur.spec.detection import CONFIDENT, MOST_BOXES, SUPPRESSION_IOU, UNDER_EVERY_CLASS
from secateur.spec.models import Card

_CORNERS = "boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])"
_QUERIES = "logits, boxes = outputs[0][0], outputs[1][0] * (x.shape[:0:-1] * 2)"
_DECODING = {
    "yolov5": [
        "rows = outputs[0][0]",
        "boxes, scores = rows[:, :4], rows[:, 4:5] * rows[:, 5:]",
        _CORNERS,
    ],
    "yolov8": ["rows = outputs[0][0].T", "boxes, scores = rows[:, :4], rows[:, 4:]", _CORNERS],
    "yolo_end2end": [
        "rows = outputs[0][0]",
        "boxes, scores = rows[:, :4], rows[:, 4:5] * (rows[:, 5:].round() == np.arange({classes}))",
    ],
    "detr_sigmoid": [_QUERIES, "scores = 1 / (1 + np.exp(-logits))", _CORNERS],
    "xyxy": ["boxes, scores = outputs[0][0], outputs[1][0]"],
    "detr": [
        _QUERIES,
        "odds = np.exp(logits - logits.max(1, keepdims=True))",
        'scores = (odds / odds.sum(1, keepdims=True))[:, :-1]  # the last is "no object"',
        _CORNERS,
    ],
}
_BEST_CLASS = ["labels, scores = scores.argmax(1), scores.max(1)"]
_EVERY_CLASS = [
    "rows, labels = np.indices(scores.shape).reshape(2, -1)  # a box may have several classes",
    "boxes, scores = boxes[rows], scores.ravel()",
]
_SUPPRESSION = """\
areas, rest, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), kept, []
while len(rest):  # non-maximum suppression, within each class
    best, rest = rest[0], rest[1:]
    kept.append(best)
    near = np.maximum(boxes[best, :2], boxes[rest, :2])
    far = np.minimum(boxes[best, 2:], boxes[rest, 2:])
    shared = (far - near).clip(0).prod(1)
    covered = shared > {overlap} * (areas[best] + areas[rest] - shared)
    rest = rest[~covered | (labels[rest] != labels[best])]"""


def detection_code(card: Card) -> list[str]:
    """Lines that follow `outputs`, given the model's input `x` and the image's original `size`."""
    assert card.detections is not None
    frame = f"np.array({card.input_size[:0:-1]})"
    lines = [line.format(classes=card.num_classes) for line in _DECODING[card.detections]]
    lines += [f"scores[:, :{card.class_offset}] = 0  # the background"] * bool(card.class_offset)
    lines += _EVERY_CLASS if card.detections in UNDER_EVERY_CLASS else _BEST_CLASS
    lines.append(f'kept = np.argsort(-scores, kind="stable")[: (scores >= {CONFIDENT}).sum()]')
    if overlap := SUPPRESSION_IOU.get(card.detections):
        lines.append(_SUPPRESSION.format(overlap=overlap))
    lines += ["", "# Back to the pixels of the original image."]
    if card.resize == "letterbox" and "height" not in card.dims:
        lines += [
            f"fitted = (size * ({frame} / size).min()).round()",
            f"boxes = (boxes - np.tile(({frame} - fitted) // 2, 2)) * np.tile(size / fitted, 2)",
        ]
    else:
        lines.append("boxes = boxes * np.tile(size / x.shape[:0:-1], 2)")
    return [
        *lines,
        f"detections = [(labels[i], scores[i], boxes[i]) for i in kept[:{MOST_BOXES}]]",
        "for label, score, (left, top, right, bottom) in detections:",
        "    print(label, score, left, top, right, bottom)",
    ]
