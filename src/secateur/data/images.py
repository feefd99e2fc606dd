"""Checking and decoding one image file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from secateur.data.tree import Tree
from secateur.spec.errors import InvalidDatasetError

SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
# Allowed formats, told by content. Pillow's full list has some that start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_JPEG = ("JPEG", "MPO")
_QUARTER_TURNS = (5, 6, 7, 8)


def probe(tree: Tree, file: int) -> tuple[int, int, int]:
    """The (channels, height, width) of an image, after a cheap check that it is not truncated."""
    with _opened(tree, file) as (image, data):
        channels = 1 if Image.getmodebase(image.mode) == "L" else 3
        width, height = image.size
        if image.format == "PNG" and b"eXIf" not in data:
            image.verify()
            return channels, height, width
        image.draft(None, (1, 1))  # A JPEG is read to its end, at an eighth of its size.
        image.load()
        if image.mode in ("I", "F"):
            _to_eight_bits(image)
        if image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            return channels, width, height
        return channels, height, width


def decode(tree: Tree, file: int, channels: int, enough: int) -> Image.Image:
    """Decode to upright 8-bit grey or RGB. A large JPEG may shrink, to `enough` pixels a side."""
    with _opened(tree, file) as (image, _):
        image.draft(None, (enough, enough))
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = _to_eight_bits(image)
        elif image.mode == "P":  # Straight to RGB, Pillow warns about transparent entries.
            image = image.convert("RGBA")
        return image.convert("L" if channels == 1 else "RGB")


def decode_mask(tree: Tree, file: int) -> npt.NDArray[np.uint16]:
    """(H, W) values: a palette's indices, or grey levels."""
    with _opened(tree, file) as (image, _):
        lossy = image.format in _JPEG
        values = np.asarray(ImageOps.exif_transpose(image))
    name = tree.names[file]
    if lossy:
        raise InvalidDatasetError(
            f"the mask {name} is a JPEG, whose compression changes labels; "
            "export the masks again as PNG"
        )
    if values.ndim == 3:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise InvalidDatasetError(
                f"the mask {name} holds colours, not labels; save it as a palette or grey PNG"
            )
        values = values[..., 0]
    labels = values.astype(np.uint16)
    if not np.can_cast(values.dtype, np.uint16) and (labels != values).any():
        raise InvalidDatasetError(f"the mask {name} must hold whole numbers from 0 to 65,535")
    return labels


@contextmanager
def _opened(tree: Tree, file: int) -> Iterator[tuple[Image.Image, bytes]]:
    name, limit = tree.names[file], tree.settings.max_image_pixels
    too_large = f"it is past the limit of {limit:,} pixels (SECATEUR_MAX_IMAGE_PIXELS)"
    data = tree.read(file)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > limit:
            raise ValueError(too_large)
        yield image, data
    except Image.DecompressionBombError:
        raise InvalidDatasetError(f"{name} cannot be read: {too_large}") from None
    except UnidentifiedImageError:
        reason = "it is not an image" if data else "it is empty"
        raise InvalidDatasetError(f"{name} cannot be read: {reason}") from None
    except Exception as error:  # Pillow's decoders share no base class of errors.
        raise InvalidDatasetError(f"{name} cannot be read: {error}") from None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescale a 16-bit or float image. Pillow would clip at 255, which turns it white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if image.mode != "F" else 255 if values.max() > 1.25 else 1
    if (
        values.min() < -white / 4
        or values.max() > 1.25 * white
        or (white > 1 and (values % 1).any())
    ):
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and are no pixels; save "
            "such maps as arrays in an .npz, which keeps them as they are"
        )
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
