"""torchvision's one-stage detectors, up to where they filter boxes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from secateur.architectures.catalog import Architecture, Variant
from secateur.spec.base import suggest
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import Card

_SIDES = {
    "ssd300_vgg16": 300,
    "ssdlite320_mobilenet_v3_large": 320,
    "retinanet_resnet50_fpn": 800,
    "retinanet_resnet50_fpn_v2": 800,
    "fcos_resnet50_fpn": 800,
}
_PACKAGE = "torchvision.models.detection."


class Unfiltered(nn.Module):
    """SSD, RetinaNet or FCOS for a batch of one size, giving every box and its scores.

    It takes pixels from 0 to 1 and has the `state_dict` of the detector, whose layers it shares.
    """

    anchors: Tensor
    mean: Tensor
    std: Tensor
    to_input: Tensor

    def __init__(self, detector: Any, size: tuple[int, ...]) -> None:
        super().__init__()
        self.family = _family(detector)
        self.backbone, self.head, self.coder = detector.backbone, detector.head, detector.box_coder
        with torch.no_grad():
            images, _ = detector.transform([torch.zeros(size)])
            (anchors,) = detector.anchor_generator(images, self._features(images.tensors))
        self.resized, self.padded = tuple(images.image_sizes[0]), images.tensors.shape[2:]
        constants = {
            "anchors": anchors,
            "mean": torch.tensor(detector.transform.image_mean)[:, None, None],
            "std": torch.tensor(detector.transform.image_std)[:, None, None],
            "to_input": torch.tensor([size[2] / self.resized[1], size[1] / self.resized[0]] * 2),
        }
        for name, tensor in constants.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = (images - self.mean) / self.std
        if x.shape[2:] != self.resized:
            x = functional.interpolate(x, self.resized, mode="bilinear")
        if self.padded != self.resized:
            below, right = (a - b for a, b in zip(self.padded, self.resized, strict=True))
            x = functional.pad(x, (0, right, 0, below))
        head = self.head(self._features(x))
        logits = head["cls_logits"]
        scores = logits.softmax(-1) if self.family == "ssd" else logits.sigmoid()
        if self.family == "fcos":
            scores = scores.sqrt() * head["bbox_ctrness"].sigmoid().sqrt()
        limits = self.anchors.new_tensor(self.resized[::-1] * 2)
        boxes = self._decode(head["bbox_regression"]).clamp(min=0).minimum(limits)
        return {"boxes": boxes * self.to_input, "scores": scores}

    def _features(self, x: Tensor) -> list[Tensor]:
        features = self.backbone(x)
        return [features] if isinstance(features, Tensor) else list(features.values())

    def _decode(self, offsets: Tensor) -> Tensor:
        """(N, A, 4) corners. torchvision's coders take one image at a time."""
        sides = self.anchors[:, 2:] - self.anchors[:, :2]
        centres = self.anchors[:, :2] + sides / 2
        if self.family == "fcos":  # distances to the four edges
            near, far = (half * sides for half in offsets.chunk(2, -1))
            return torch.cat([centres - near, centres + far], -1)
        shift, growth = (offsets / offsets.new_tensor(self.coder.weights)).chunk(2, -1)
        centres = centres + shift * sides
        halves = growth.clamp(max=self.coder.bbox_xform_clip).exp() * sides / 2
        return torch.cat([centres - halves, centres + halves], -1)


def is_detector(module: nn.Module) -> bool:
    """Whether it is one of torchvision's, whose forward ends in filtering."""
    return hasattr(module, "transform") and _family(module) is not None


def unfiltered(detector: nn.Module, size: tuple[int, ...]) -> nn.Module:
    if _family(detector) not in ("ssd", "retinanet", "fcos"):
        raise InvalidModelError(
            "a two-stage detector chooses its regions in mid-network, so it is no fixed graph; "
            "compress its `backbone` alone, or use SSD, RetinaNet or FCOS"
        )
    return Unfiltered(detector, size)


def card_of(size: tuple[int, ...], **fields: Any) -> Card:
    """Class 0 is torchvision's background, and the graph normalises its own input."""
    plain = {"mean": (0.0,) * size[0], "std": (1.0,) * size[0], "class_offset": 1}
    return Card(input_size=size, task="detection", detections="xyxy", **plain | fields)


def find(name: str) -> Architecture | None:
    """For a name such as `torchvision:ssd300_vgg16`. None for all but these detectors."""
    family, _, detail = name.partition(":")
    base, _, tag = detail.partition(".")
    if family != "torchvision" or base not in _SIDES:
        return None
    from torchvision import models  # here, because it takes seconds

    choices = models.get_model_weights(base).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        hint = suggest(tag.upper(), choices)
        raise InvalidRequestError(f"architecture: {base} has no weights {tag!r}; {hint}")
    names = weights.meta["categories"]
    card = card_of(
        (3, _SIDES[base], _SIDES[base]),
        architecture=name,
        num_classes=len(names),
        classes=tuple(names[1:]),
        resize="stretch" if base.startswith("ssd") else "letterbox",
    )
    construct = partial(_construct, models.get_model_builder(base), weights)
    return Architecture(card, construct, published=True)


def _construct(builder: Any, weights: Any, variant: Variant) -> nn.Module:
    detector = builder(
        weights=weights if variant.pretrained else None,
        weights_backbone=None,
        num_classes=variant.num_classes,
        progress=False,
    ).eval()
    sides = variant.input_size[1:]  # SSD keeps its own fixed size
    detector.transform.min_size, detector.transform.max_size = (min(sides),), max(sides)
    return Unfiltered(detector, variant.input_size)


def _family(module: nn.Module) -> str | None:
    """The file of torchvision's that defines its class, or a base of that."""
    homes = (kind.__module__ for kind in type(module).__mro__)
    return next((home.removeprefix(_PACKAGE) for home in homes if home.startswith(_PACKAGE)), None)
