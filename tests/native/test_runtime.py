"""The runtime `transformers`: only what a stock config can state is offered."""

import json
import warnings

import pytest
import torch
import transformers
from torch.testing import assert_close

import secateur
from secateur.runtimes import runtime_of
from secateur.spec.errors import InvalidRequestError
from secateur.spec.speed import Target
from tests.text import kit

TARGET = {"runtime": "transformers"}


def reloaded(model, kind, folder):
    """In the stock class, which must have just the model's own parameters."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.save_pretrained(folder)
    network = kind.from_pretrained(folder).eval()
    used = (each for name, each in network.named_parameters() if "mask_token" not in name)
    assert sum(map(torch.numel, used)) == sum(map(torch.numel, model.parameters()))
    return network


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    network = kit.encoder(num_hidden_layers=4)
    return network, secateur.load_model(kit.save(network, tmp_path_factory.mktemp("bert")))


def test_a_search_gives_a_model_that_the_stock_class_loads_unpadded(bert, tmp_path):
    texts, _ = zip(*kit.reviews(120, 0), strict=True)
    (tmp_path / "train.txt").write_text("\n".join(texts))
    step = {"type": "compress", "budget": {"params": 0.4}, "minutes": 0.1, "epochs": 0}
    data = secateur.load_dataset(tmp_path / "train.txt")
    result = secateur.run([step], model=bert[1], dataset=data, target=TARGET)

    network = reloaded(result.model, type(bert[0]), tmp_path / "small")
    inputs = kit.encoded(result.model)
    assert_close(network(**inputs).logits, result.model.logits(inputs))
    assert {each["type"] for each in result.plan} <= {"prune", "drop_blocks"}


@pytest.mark.parametrize("places", [(0,), (1, 2), (3,)])
def test_a_post_norm_layer_goes_with_its_norms(bert, places, tmp_path):
    step = {"type": "drop_blocks", "blocks": [f"bert.encoder.layer.{place}" for place in places]}
    model = secateur.run([step], model=bert[1]).model
    inputs = kit.encoded(model)

    network = reloaded(model, type(bert[0]), tmp_path)
    assert len(network.bert.encoder.layer) == 4 - len(places)
    assert_close(network(**inputs).logits, model.logits(inputs))
    assert_close(model.apply_to(bert[0])(**inputs).logits, model.logits(inputs))


def test_the_norm_that_stays_gives_what_the_last_one_gave(tmp_path):
    network = kit.encoder()
    last = network.bert.encoder.layer[1]
    with torch.no_grad():  # a layer that does nothing but rescale
        for dense in (last.attention.output.dense, last.output.dense):
            dense.weight.zero_(), dense.bias.zero_()
        last.output.LayerNorm.weight.uniform_(0.2, 3), last.output.LayerNorm.bias.normal_()
    dense = secateur.load_model(kit.save(network, tmp_path))
    step = {"type": "drop_blocks", "blocks": ["bert.encoder.layer.1"]}
    inputs = kit.encoded(dense)
    logits = secateur.run([step], model=dense).model.logits(inputs)
    assert_close(logits, network(**inputs).logits, atol=1e-4, rtol=0)


IMAGE_MODELS = {
    "vit": (kit.SIZES | {"image_size": 16, "patch_size": 4}, ["vit.layers.0", "vit.layers.1"]),
    "dinov2": (
        kit.SIZES | {"image_size": 16, "patch_size": 4},
        ["dinov2.encoder.layer.0", "dinov2.encoder.layer.1"],
    ),
    "resnet": (
        {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [2, 2]},
        [f"resnet.encoder.stages.{stage}.layers.1" for stage in (0, 1)],
    ),
}


@pytest.mark.parametrize("family", IMAGE_MODELS)
def test_an_image_model_loses_layers_and_widths(family, tmp_path):
    sizes, spare = IMAGE_MODELS[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    network = kit.seeded(transformers.AutoModelForImageClassification, config)
    network.save_pretrained(tmp_path)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 16}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    dense = secateur.load_model(tmp_path)
    assert runtime_of(Target(**TARGET)).whole_layers(dense) == spare

    steps = [
        {"type": "drop_blocks", "blocks": spare[:1]},
        {"type": "prune", "budget": {"macs": 0.5}},
    ]
    model = secateur.run(steps, model=dense, target=TARGET).model
    images = model.example()
    assert_close(
        reloaded(model, type(network), tmp_path / "a")(images).logits, model.logits(images)
    )


def test_heads_that_a_table_of_positions_also_counts_go_with_the_stream(tmp_path):
    network = kit.encoder("mpnet")
    step = {"type": "prune", "widths": {"*attn.[qo]": 24, "classifier.dense": 24}}
    model = secateur.run([step], model=secateur.load_model(kit.save(network, tmp_path))).model
    assert reloaded(model, type(network), tmp_path / "small").config.num_attention_heads == 3


def test_a_module_of_the_users_own_is_refused_at_once():
    model = secateur.capture(torch.nn.Linear(2, 2), torch.zeros(1, 2))
    with pytest.raises(InvalidRequestError, match="loads only its own models"):
        secateur.run([{"type": "prune", "budget": {"macs": 0.5}}], model=model, target=TARGET)
