from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torchvision import transforms

from secateur.data.images import decode, probe
from secateur.data.loading import load_dataset
from secateur.settings import Settings
from secateur.spec.errors import InvalidDatasetError
from tests.data.saving import as_bytes, encode, feed_of, flat, noise, whole, zipped

# Smooth, so that lossy formats stay close, and with no symmetry, so that a wrong turn shows.
ROWS, COLUMNS = np.mgrid[:16, :24]
GREY = (40 + 3 * ROWS + 5 * COLUMNS).astype(np.uint8)
COLOR = np.stack([GREY, GREY + 20, GREY - 20], axis=-1)
GREY_AS_COLOR = np.stack([GREY] * 3, axis=-1)


def turned(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode(
        np.rot90(COLOR).copy(), kind, exif=exif, **({} if kind == "TIFF" else {"quality": 98})
    )


FILES = {
    "plain.png": (encode(COLOR), COLOR),
    "upper.JPG": (encode(COLOR, "JPEG", quality=98), COLOR),
    "progressive.jpeg": (encode(COLOR, "JPEG", quality=98, progressive=True), COLOR),
    "trailer.jpg": (encode(COLOR, "JPEG", quality=98) + b"\xff\xda a phone's own data", COLOR),
    "really_png.jpg": (encode(COLOR), COLOR),
    "a.bmp": (encode(COLOR, "BMP"), COLOR),
    "a.tiff": (encode(COLOR, "TIFF"), COLOR),
    "a.webp": (encode(COLOR, "WEBP", lossless=True), COLOR),
    "a.ppm": (encode(COLOR, "PPM"), COLOR),
    "a.gif": (encode(COLOR, "GIF"), COLOR),
    "grey.png": (encode(GREY), GREY_AS_COLOR),
    "grey_alpha.png": (encode(Image.fromarray(GREY).convert("LA")), GREY_AS_COLOR),
    "rgba.png": (encode(Image.fromarray(COLOR).convert("RGBA")), COLOR),
    "cmyk.jpg": (encode(Image.fromarray(COLOR).convert("CMYK"), "JPEG", quality=98), COLOR),
    "sixteen.png": (encode(GREY.astype(np.uint16) * 257), GREY_AS_COLOR),
    "sixteen.tif": (encode(GREY.astype(np.uint16) * 257, "TIFF"), GREY_AS_COLOR),
    "float.tif": (encode(GREY.astype(np.float32) / 255, "TIFF"), GREY_AS_COLOR),
    "turned.jpg": (turned("JPEG"), COLOR),
    "turned.png": (turned("PNG"), COLOR),
    "turned.tif": (turned("TIFF"), COLOR),
    "turned.webp": (turned("WEBP"), COLOR),
}


@pytest.mark.parametrize("name", FILES)
def test_formats_are_converted(tmp_path, name):
    data, expected = FILES[name]
    dataset = load_dataset(zipped(tmp_path, {f"test/{name}": data}))
    assert dataset.summary.shape[1:] == (16, 24)
    images = whole(feed_of(dataset, (3, 16, 24)).report).main_input
    np.testing.assert_allclose(as_bytes(images)[0].astype(int), expected, atol=5)


def test_colour_becomes_grey_for_a_model_with_one_channel(tmp_path):
    feed = feed_of(load_dataset(zipped(tmp_path, {"a.png": encode(COLOR)})), (1, 16, 24))
    grey = as_bytes(whole(feed.report).main_input)[0, ..., 0]
    np.testing.assert_allclose(grey, COLOR @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "resize"), [(28, 32), (112, 128)])
def test_mixed_sizes_are_scored_as_torchvision_prepares_them(tmp_path, size, resize, interpolation):
    photos = [noise(*sides, 3) for sides in [(200, 301), (333, 140), (20, 25), (size, size)]]
    dataset = load_dataset(
        zipped(tmp_path, {f"test/{i}.png": encode(p) for i, p in enumerate(photos)})
    )
    mean, std = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
    feed = feed_of(
        dataset, (3, size, size), crop=0.875, interpolation=interpolation, mean=mean, std=std
    )
    prepare = transforms.Compose([
        transforms.Resize(resize, transforms.InterpolationMode(interpolation)),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(mean, std),
    ])  # fmt: skip
    expected = torch.stack([prepare(Image.fromarray(photo)) for photo in photos])
    images = whole(feed.report).main_input
    torch.testing.assert_close(images, expected, rtol=0, atol=2.01 / 255 / min(std))
    assert (images - expected).abs().mean() < 1e-3


def test_images_that_all_have_the_models_size_are_not_cropped(tmp_path):
    dataset = load_dataset(zipped(tmp_path, {"a.png": encode(COLOR)}))
    images = whole(feed_of(dataset, (3, 16, 24), crop=0.875).report).main_input
    np.testing.assert_array_equal(as_bytes(images)[0], COLOR)


BROKEN = {
    "empty.png": b"",
    "short.png": encode(noise(32, 32, 3))[:1000],
    "short.jpg": encode(noise(32, 32, 3), "JPEG")[:900],
    "short.bmp": encode(noise(32, 32, 3), "BMP")[:1000],
    "page.jpg": b"<html>Not found</html>",
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_image_is_named_and_skipped_up_to_one_percent(tmp_path, name):
    files = {f"{'ab'[i % 2]}/{i}.png": flat(i) for i in range(99)} | {f"a/{name}": BROKEN[name]}
    summary = load_dataset(zipped(tmp_path, files)).summary
    assert sum(summary.splits.values()) == 99
    assert summary.skipped == {"unreadable images": 1}
    assert summary.unreadable[0].startswith(f"a/{name} cannot be read")
    del files["a/0.png"]
    with pytest.raises(InvalidDatasetError, match=f"more than 1% .* a/{name}"):
        load_dataset(zipped(tmp_path, files))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(sorted(FILES)), st.integers(0, 999), st.integers(1, 255))
def test_a_damaged_image_that_passes_the_check_can_be_decoded(name, place, change):
    data = bytearray(FILES[name][0])
    data[len(data) * place // 1000] ^= change
    limits = Settings(max_image_pixels=10_000)
    tree = SimpleNamespace(names=[name], settings=limits, read=lambda file: bytes(data))
    try:
        _, height, width = probe(tree, 0)
    except InvalidDatasetError as error:
        assert name in str(error)
    else:
        assert decode(tree, 0, 3, enough=10_000).size == (width, height)


def test_the_limit_on_pixels(tmp_path, monkeypatch):
    monkeypatch.setenv("SECATEUR_MAX_IMAGE_PIXELS", "63")
    with pytest.raises(InvalidDatasetError, match="SECATEUR_MAX_IMAGE_PIXELS"):
        load_dataset(zipped(tmp_path, {"a.png": flat(0, size=8)}))


@pytest.mark.parametrize("values", [[0.5, 4.75], [-900, 40], [0, 3000]])
def test_a_float_map_that_is_no_picture_is_not_squeezed_into_bytes(tmp_path, values):
    files = {"depth.tif": encode(np.array([values], np.float32), "TIFF")}
    with pytest.raises(InvalidDatasetError, match="save such maps as arrays"):
        load_dataset(zipped(tmp_path, files))
