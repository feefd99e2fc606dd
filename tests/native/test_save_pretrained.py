"""A result, back in transformers, sentence-transformers and the layout of Optimum."""

import json
import re
import warnings
import zipfile
from contextlib import chdir
from copy import deepcopy

import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import secateur
from secateur.native.hub_folder import deliver_archive, deliver_layout
from secateur.prune.resolution import lower_resolution
from secateur.spec.errors import ExportError, InvalidRequestError
from tests.native.kit import ROOT, advised, pruned, run_without_secateur, without_blocks
from tests.text import kit
from tests.text.kit import TEXTS, encoded

MLPS = ["*intermediate.dense"]
GUIDE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/huggingface.md").read_text(), re.DOTALL)
PAIRS = [(TEXTS[0], TEXTS[1]), (TEXTS[2], TEXTS[0])]

IN_THE_REAL_LIBRARIES = """
import torch
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.testing import assert_close
from transformers import AutoModel, pipeline

texts, pairs, expected = torch.load("expected.pt")

def scores(answers):
    by_label = (sorted(each, key=lambda answer: answer["label"]) for each in answers)
    return torch.tensor([[answer["score"] for answer in each] for each in by_label])

answers = pipeline("text-classification", "classifier", top_k=None)(texts)
assert {each["label"] for each in answers[0]} == {"bad", "gut <ü>"}
assert_close(scores(answers), expected["classifier"].softmax(1))
ranks = CrossEncoder("reranker").predict(pairs, convert_to_tensor=True)
assert_close(ranks, expected["reranker"][:, 0].sigmoid())
for folder in ("embedder", "result"):
    vectors = SentenceTransformer(folder).encode(texts, prompt_name="query", convert_to_tensor=True)
    assert_close(vectors, expected["embedder"])
    assert not AutoModel.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]
answers = pipeline("image-classification", "vit")([Image.open("image.png")])
assert_close(scores(answers), expected["vit"].softmax(1), atol=1e-3, rtol=0)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def classifier(home):
    folder = kit.save(kit.encoder(), home / "source-classifier")
    return secateur.load_model(folder, classes=["bad", "gut <ü>"])


@pytest.fixture(scope="module")
def embedder(home):
    """With a pooling by the first token, a Dense layer, and a prompt."""
    folder = home / "my-embedder"
    pooling = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True}
    kit.save_embedder(folder, pooling, ("Dense", "Normalize"))
    kit.write(folder / "2_Dense/config.json", {"in_features": 32, "out_features": 8, "bias": False})
    save_file({"linear.weight": torch.randn(8, 32) / 6}, folder / "2_Dense/model.safetensors")
    kit.write(folder / "config_sentence_transformers.json", {"prompts": {"query": "the plot "}})


@pytest.fixture(scope="module")
def vit(home):
    config = transformers.ViTConfig(**kit.SIZES | {"image_size": 16, "patch_size": 4})
    network = kit.seeded(transformers.ViTForImageClassification, config)
    network.save_pretrained(folder := home / "source-vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return network, secateur.load_model(folder, mean=[0.2], std=[0.4])


@pytest.fixture(scope="module")
def quantized(embedder, home):
    """An embedder with narrower MLPs, in int8."""
    (home / "texts.txt").write_text("\n".join(text for text, _ in kit.reviews(40, 0)))
    with chdir(home), warnings.catch_warnings(action="ignore"):  # its widths may need padding
        model, data = secateur.load_model("my-embedder"), secateur.load_dataset("texts.txt")
        steps = [{"type": "prune", "budget": {"macs": 0.8}, "include": MLPS}]
        pruned = secateur.run(steps, model=model, dataset=data).model
        pruned.save_pretrained("small-embedder")
    result = secateur.run([{"type": "quantize"}], model=pruned, dataset=data)
    result.save(home / "result")
    return result


def saved(model, folder):
    """Its config, and what it warned of."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.save_pretrained(folder)
    said = " ".join(str(each.message) for each in caught if each.filename == __file__)
    return json.loads((folder / "config.json").read_text()), said


def test_each_folder_gives_our_outputs_in_its_own_library(classifier, quantized, vit, home):
    torch.manual_seed(0)
    reranker = secateur.load_model(kit.save(kit.encoder(num_labels=1), home / "source-reranker"))
    pixels = torch.randint(256, (16, 16, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(home / "image.png")
    prompted = [f"the plot {text}" for text in TEXTS]
    cases = {
        "classifier": (pruned(classifier, 0.6, exclude=["*embeddings*"]), encoded(classifier)),
        "reranker": (without_blocks(reranker, "bert.encoder.layer.0"), encoded(reranker, PAIRS)),
        "embedder": (quantized.model, encoded(quantized.model, prompted)),
        "vit": (pruned(vit[1], 0.3), (pixels.permute(2, 0, 1)[None] / 255 - 0.2) / 0.4),
    }
    expected = {}
    for name, (model, inputs) in cases.items():
        downloaded = secateur.load_model(model.save(home / f"{name}.safetensors"))
        saved(downloaded, home / name)
        expected[name] = model.logits(inputs).detach()
    torch.save((TEXTS, PAIRS, expected), home / "expected.pt")
    run_without_secateur(f"{GUIDE[1]}assert vectors.shape == (1, 8){IN_THE_REAL_LIBRARIES}", home)


def test_one_width_for_all_layers_needs_no_padding(classifier, tmp_path):
    model = deepcopy(classifier)
    for layer in range(2):
        model.tensor(f"bert.encoder.layer.{layer}.output.dense.weight").data[:, ::4] = 0
    narrow = secateur.run([{"type": "prune", "method": "dead"}], model=model).model
    config, said = saved(narrow, tmp_path)
    assert (config["intermediate_size"], config["num_attention_heads"], said) == (48, 4, "")
    assert "head_dim" not in config


def test_a_layer_that_is_wholly_gone_leaves_the_config(vit, tmp_path):
    config, said = saved(without_blocks(vit[1], "vit.layers.0"), tmp_path)
    assert (config["num_hidden_layers"], said) == (1, "")


def test_padding_is_said_in_a_warning_and_in_the_card(classifier, tmp_path):
    _, said = saved(without_blocks(classifier, "bert.encoder.layer.1.intermediate"), tmp_path)
    assert f"padded with {2 * 32 * 64 + 64 + 32:,} zeros" in said
    assert said in (tmp_path / "README.md").read_text()


def test_a_narrower_stream_is_refused_with_an_option_that_works(classifier, tmp_path):
    narrow = pruned(classifier, 0.9, exclude=[*MLPS, "*query"])
    with pytest.raises(ExportError, match="a norm averages over") as error:
        narrow.save_pretrained(tmp_path)
    assert not [*tmp_path.iterdir()]
    assert saved(pruned(classifier, 0.9, exclude=advised(error)), tmp_path)[0]["hidden_size"] == 32


def test_what_no_config_states_is_refused_and_delivered_as_onnx(vit, tmp_path):
    resized = lower_resolution(vit[1], (12, 12))
    with pytest.raises(ExportError, match="leave out the step `resize`"):
        resized.save_pretrained(tmp_path)
    step = {"type": "decompose", "ranks": {"*fc1": 4}}
    with pytest.raises(ExportError, match="leave out the step `decompose`"):
        secateur.run([step], model=vit[1]).model.save_pretrained(tmp_path)
    (tmp_path / "transformers.safetensors").write_text("of an earlier result")
    delivery = deliver_layout(resized, tmp_path)
    assert "Only the ONNX files" in delivery.notes[0]
    assert not [*tmp_path.glob("*.safetensors")]
    session, images = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx"), resized.example()
    (logits,) = session.run(["logits"], {"pixel_values": images.numpy()})
    assert_close(torch.from_numpy(logits), resized.logits(images), atol=1e-4, rtol=0)


def test_a_results_onnx_files_give_the_tokens_that_optimum_asks_for(quantized, home):
    def run(name, output):
        feeds = {name: x.numpy() for name, x in encoded(quantized.model).items()}
        session = onnxruntime.InferenceSession(home / "result" / name)
        return torch.from_numpy(session.run([output], feeds)[0])

    dense = quantized.model.tensor("sentence_head.0.linear.weight")
    exact, rounded = (
        run(f"onnx/{name}.onnx", "last_hidden_state") for name in ("model", "model_quantized")
    )
    pooled = torch.nn.functional.normalize((exact[:, 0] @ dense.T).tanh())
    assert_close(pooled, run("model.onnx", "sentence_embedding"))
    assert 0.99 < torch.cosine_similarity(exact.flatten(), rounded.flatten(), 0) < 1 - 1e-6
    scored = run("model.int8.onnx", "sentence_embedding")
    assert_close(run("onnx/model_quantized.onnx", "sentence_embedding"), scored)


def test_the_card_has_evidence_only_of_the_weights_that_were_measured(quantized, tmp_path):
    with zipfile.ZipFile(
        deliver_archive(quantized.model, tmp_path).files["pretrained.zip"]
    ) as file:
        assert {"model.safetensors", "onnx/model_quantized.onnx"} < {*file.namelist()}
        card = file.read("README.md").decode()
    assert quantized.verdict in card and f"{quantized.after.macs:,}" in card
    trained = deepcopy(quantized.model)
    next(trained.parameters()).data += 0.1
    saved(trained, tmp_path)
    assert "No job has measured these weights" in (tmp_path / "README.md").read_text()
    assert not (tmp_path / "onnx/model_quantized.onnx").exists()


def test_a_results_own_file_is_not_overwritten(quantized, home):
    with pytest.raises(InvalidRequestError, match="would be lost"):
        quantized.model.save_pretrained(home / "result")


def test_a_captured_module_is_written_if_it_is_of_transformers(vit, tmp_path):
    config, said = saved(secateur.capture(vit[0], torch.zeros(1, 3, 16, 16)), tmp_path)
    assert config["architectures"] == ["ViTForImageClassification"]
    assert "without an image processor" in said
    with pytest.raises(InvalidRequestError, match="does not come from transformers"):
        secateur.capture(torch.nn.Linear(2, 2), torch.zeros(1, 2)).save_pretrained(tmp_path)


def test_apply_to_takes_the_classes_of_transformers(vit, home):
    model = lower_resolution(pruned(without_blocks(vit[1], "vit.layers.0.attention")), (12, 12))
    images = model.example(3)
    assert_close(model.apply_to(vit[0])(images).logits, model.logits(images))

    network = kit.save_embedder(folder := home / "source-plain")
    model = pruned(without_blocks(secateur.load_model(folder), "encoder.layer.0.attention"), 0.3)
    tokens = model.apply_to(network)(**encoded(model, TEXTS[:1])).last_hidden_state
    mean = torch.nn.functional.normalize(tokens.mean(1))
    assert_close(mean, model.logits(encoded(model, TEXTS[:1])))
