"""Bringing images to the size and the normalisation that a model takes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from secateur.data.image_processors import frame_batch, frame_image
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card

Floats = npt.NDArray[np.float64]

SMALL = 96 * 96
"""Up to this many pixels, decoding an image costs more than changing it."""
LUMA = (0.299, 0.587, 0.114)
LETTERBOX_GREY = 114  # as YOLO pads
_TORCH_FILTERS = {"nearest": "nearest-exact", "lanczos": "bicubic"}


@dataclass(frozen=True)
class ImageShape:
    """The shape that images are brought to, and how."""

    channels: int
    height: int
    width: int
    crop: float | None = None
    """The share of the resized side that the centre crop keeps. None stretches the whole image."""
    interpolation: str = "bilinear"
    resize: str = "crop"
    """Before that crop, the image covers the frame, is stretched to it, or fits inside it."""
    processor: str | None = None
    """The settings of an image processor that frames each image first."""

    @classmethod
    def of(cls, card: Card, *, crop: bool) -> Self:
        channels, height, width = card.input_size
        share, processor = (card.crop, card.processor) if crop else (None, None)
        resize = card.resize or "crop"
        return cls(channels, height, width, share, card.interpolation, resize, processor)

    @property
    def small(self) -> bool:
        return self.height * self.width <= SMALL

    def cover(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The size to resize to, then the top and left of the crop, rounded as torchvision does.

        Where they are negative, the frame is padded.
        """
        if self.crop is None:
            return self.height, self.width, 0, 0
        tall, wide = (int(side / self.crop + 1e-6) for side in (self.height, self.width))
        if self.resize == "letterbox":
            scale = min(tall / height, wide / width)
            tall, wide = max(1, round(height * scale)), max(1, round(width * scale))
            return tall, wide, -((self.height - tall) // 2), -((self.width - wide) // 2)
        if self.resize == "crop" and tall * width >= wide * height:
            wide = tall * width // height
        elif self.resize == "crop":
            tall = wide * height // width
        return tall, wide, round((tall - self.height) / 2), round((wide - self.width) / 2)

    def boxes(self, height: int, width: int, crops: Floats) -> Floats:
        """(..., 4) area, aspect, x and y of random crops -> left, top, right, bottom in pixels."""
        area, aspect, x, y = crops.T
        aspect = aspect * (width / height if self.crop is None else self.width / self.height)
        wide = np.minimum(np.sqrt(area * height * width * aspect), width)
        tall = np.minimum(np.sqrt(area * height * width / aspect), height)
        left, top = x * (width - wide), y * (height - tall)
        return np.stack([left, top, left + wide, top + tall], axis=-1)

    def fit_image(
        self, image: Image.Image, crop: Floats | None = None, *, mask: bool = False
    ) -> Image.Image:
        """One decoded image or mask: its centre, or a random `crop` of it."""
        resample = Image.Resampling["NEAREST" if mask else self.interpolation.upper()]
        size = self.width, self.height
        if crop is not None:
            left, top, right, bottom = self.boxes(image.height, image.width, crop)
            box = left, top, min(right, image.width), min(bottom, image.height)
            return image.resize(size, resample, box)
        if self.processor and not mask:
            image = frame_image(self.processor, image)
        tall, wide, top, left = self.cover(image.height, image.width)
        if (wide, tall) == size:
            return image if image.size == size else image.resize(size, resample)
        if wide < self.width or tall < self.height:
            padded = Image.new(image.mode, size, (LETTERBOX_GREY,) * len(image.getbands()))
            padded.paste(image.resize((wide, tall), resample), (-left, -top))
            return padded
        # Resizing only the part that stays: a long thin image would otherwise become enormous.
        x, y = image.width / wide, image.height / tall
        right, bottom = (left + self.width) * x, (top + self.height) * y
        box = left * x, top * y, min(right, image.width), min(bottom, image.height)
        return image.resize(size, resample, box)

    def fit_batch(self, images: Tensor) -> Tensor:
        """Float (N, C, h, w) -> (N, channels, height, width)."""
        images = _with_channels(images, self.channels)
        if self.processor:
            images = frame_batch(self.processor, images)
        tall, wide, top, left = self.cover(*images.shape[2:])
        if images.shape[2:] != (tall, wide):
            mode = _TORCH_FILTERS.get(self.interpolation, self.interpolation)
            images = F.interpolate(images, (tall, wide), mode=mode, antialias=mode.startswith("bi"))
        if (tall, wide) == (self.height, self.width):
            return images
        margins = -left, left + self.width - wide, -top, top + self.height - tall
        return F.pad(images, margins, value=LETTERBOX_GREY / 255)  # a negative margin crops

    def fit_masks(self, masks: Tensor) -> Tensor:
        """(N, h, w) -> (N, height, width), by the nearest neighbour."""
        size = self.height, self.width
        return F.interpolate(masks[:, None].float(), size, mode="nearest-exact")[:, 0].long()

    def enlarge(self, images: Tensor, crops: Floats, *, mask: bool = False) -> Tensor:
        """Random crops of a batch that is already in this frame: (N, C, H, W), or (N, H, W)."""
        if mask:
            return self._sample(images[:, None].float(), crops, "nearest")[:, 0].long()
        return self._sample(as_float(images), crops, "bilinear")

    def _sample(self, images: Tensor, crops: Floats, mode: str) -> Tensor:
        boxes = self.boxes(self.height, self.width, crops) / ([self.width, self.height] * 2)
        near, far = torch.from_numpy(boxes).float().to(images.device, non_blocking=True).chunk(2, 1)
        theta = torch.cat([torch.diag_embed(far - near), (near + far - 1)[..., None]], dim=2)
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def as_float(images: Tensor) -> Tensor:
    """Bytes become pixels in 0..1; other numbers stay as they are."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def normalize(images: Tensor, card: Card) -> Tensor:
    """RGB pixels in 0..1 as the model takes them. `mean` and `std` are in the model's order."""
    if card.channel_order == "bgr":
        images = images.flip(1)
    if card.mean is not None:
        images = images - _per_channel(card.mean, images)
    if card.std is not None:
        images = images / _per_channel(card.std, images)
    return images


def convert(images: Tensor, source: Card, target: Card) -> Tensor:
    """A batch that was prepared for one model, in the size and normalisation of another."""
    fields = "input_size", "mean", "std", "channel_order"
    if all(getattr(source, name) == getattr(target, name) for name in fields):
        return images
    if source.std is not None:
        images = images * _per_channel(source.std, images)
    if source.mean is not None:
        images = images + _per_channel(source.mean, images)
    if source.channel_order == "bgr":
        images = images.flip(1)
    if source.takes_images and target.takes_images:
        return normalize(ImageShape.of(target, crop=False).fit_batch(images), target)
    check_reshape(source.input_size, target.input_size)
    return normalize(images.reshape(len(images), *target.input_size), target)


def check_reshape(shape: tuple[int, ...] | None, input_size: tuple[int, ...]) -> None:
    """Samples may be flattened, or gain and lose axes of one, but their values never move."""
    if shape is None:
        raise MismatchError(
            f"the model takes inputs of shape {input_size}, and the images have mixed sizes; "
            "bring them to one size"
        )
    have, want = ([side for side in sides if side != 1] for sides in (shape, input_size))
    flat = min(len(have), len(want)) <= 1
    if have != want and not (flat and np.prod(have) == np.prod(want)):
        fix = "move the channel axis first" if sorted(have) == sorted(want) else "check input_size"
        raise MismatchError(
            f"the model takes inputs of shape {input_size}, and the samples have shape {shape}; "
            + fix
        )


def check_channels(have: int, want: int) -> None:
    if have != want and {have, want} != {1, 3}:
        raise MismatchError(
            f"the model takes {want} channels, and the images have {have}; "
            "only grey and RGB convert into each other, so give arrays with the model's channels"
        )


def _with_channels(images: Tensor, channels: int) -> Tensor:
    check_channels(images.shape[1], channels)
    if images.shape[1] > channels:
        return (images * _per_channel(LUMA, images)).sum(dim=1, keepdim=True)
    return images.expand(-1, channels, -1, -1)


def _per_channel(values: tuple[float, ...], images: Tensor) -> Tensor:
    return images.new_tensor(values).view(-1, *[1] * (images.ndim - 2))
