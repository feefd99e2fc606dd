"""A Hugging Face image model gets the pixels that its own processor gives it."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import secateur
from secateur.data.feed import Feed
from secateur.loading import huggingface
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import ModelOptions
from tests.text import kit

SQUARE, EDGE = {"height": 64, "width": 64}, {"shortest_edge": 64}
BLOTS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
IMAGE = Image.fromarray(BLOTS).resize((192, 128), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def card_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    kit.seeded(transformers.ResNetModel, config).save_pretrained(folder)

    def card_for(name, settings, **options):
        given = {"image_processor_type": f"{name}ImageProcessor", **settings}
        kit.write(folder / "preprocessor_config.json", given)
        return huggingface.from_saved(folder, ModelOptions.parse(options))[2]

    return card_for


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("images") / "test").mkdir()
    IMAGE.save(folder / "image.png")
    return secateur.load_dataset(folder.parent)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("EfficientNet", {"size": SQUARE, "include_top": True}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("PoolFormer", {"size": EDGE, "crop_size": SQUARE, "crop_pct": 0.8}),
        ("Levit", {"size": EDGE, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 80, "width": 80}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 72, "width": 112}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 48}, "crop_size": SQUARE}),
        ("CLIP", {"size": {"shortest_edge": 72}, "crop_size": {"height": 48, "width": 64}}),
        ("CLIP", {"do_resize": False, "crop_size": SQUARE}),
        ("Donut", {"size": {"height": 96, "width": 64}}),
        ("Perceiver", {"size": SQUARE, "crop_size": {"height": 80, "width": 80}}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "do_normalize": False}),
    ],
)
def test_a_dataset_gives_the_processors_pixels(card_for, data, name, settings):
    (batch,) = Feed(data, card_for(name, settings)).report.batches(1)
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    theirs = processor(IMAGE, return_tensors="pt").pixel_values.float()
    assert (batch.inputs[0] - theirs).std() < 0.02 * theirs.std()
    torch.testing.assert_close(batch.inputs[0].mean(), theirs.mean(), atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("name", "settings", "framing"),
    [
        ("ConvNext", {"size": 224, "crop_pct": 0.875}, (224, None, 0.875)),
        ("ConvNext", {"size": 384, "crop_pct": 0.875}, (384, "stretch", 1)),
        ("Bit", {"size": 256, "crop_size": 224}, (224, None, 0.875)),
        ("DeiT", {}, (224, "stretch", 0.875)),
        ("Levit", {}, (224, None, 0.875)),
        ("ViT", {"size": 32}, (32, "stretch", 1)),
    ],
)
def test_the_usual_processors_become_plain_options(card_for, name, settings, framing):
    card = card_for(name, settings)
    assert (card.input_size[1], card.resize, card.crop) == framing
    assert (card.processor, card.notes) == (None, ())
    processor = getattr(transformers, f"{name}ImageProcessor")()
    stated = [*processor.image_mean, *processor.image_std]
    assert [*card.mean, *card.std] == pytest.approx(stated, abs=1e-6)


def test_a_processor_of_no_fixed_size_is_noted(card_for):
    card = card_for("TextNet", {"size": EDGE})
    assert (card.input_size, card.resize) == ((3, 64, 64), "stretch")
    assert "stretched to 64x64" in card.notes[0]


def test_a_processor_that_cannot_be_followed_is_refused_with_options_that_work(card_for):
    with pytest.raises(InvalidModelError, match=r"Siglip2.* cannot be followed.*`std`"):
        card_for("Siglip2", {})
    card = card_for("Siglip2", {}, input_size=[3, 32, 32], resize="crop", mean=[0.5], std=[0.5])
    assert card.input_size == (3, 32, 32)
    with pytest.raises(InvalidModelError, match="pixels a side"):
        card_for("ViT", {"size": 10**6})
