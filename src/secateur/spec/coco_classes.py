"""COCO's class names, which most detectors have without saying so."""

from collections.abc import Sequence

# By category id. COCO never used the ids that have a dash.
_BY_ID = """-, person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
    fire hydrant, -, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant,
    bear, zebra, giraffe, -, backpack, umbrella, -, -, handbag, tie, suitcase, frisbee, skis,
    snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
    tennis racket, bottle, -, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich,
    orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, -,
    dining table, -, -, toilet, -, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
    toaster, sink, refrigerator, -, book, clock, vase, scissors, teddy bear, hair drier,
    toothbrush"""
_SLOTS = tuple(name.strip().replace("-", "N/A") for name in _BY_ID.split(","))
_BY_WIDTH = {80: tuple(name for name in _SLOTS if name != "N/A"), 90: _SLOTS[1:], 91: _SLOTS}

# As Pascal VOC and Darknet spell them.
_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def coco_names(width: int) -> tuple[str, ...] | None:
    """For a detector with as many classes as COCO has, or as it has ids."""
    return _BY_WIDTH.get(width)


def respelt(names: Sequence[str]) -> list[str]:
    return [_SPELLINGS.get(name.lower(), name) for name in names]
