"""Hugging Face models by name, from a folder and from an archive."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer

import secateur
from secateur.loading import huggingface
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.spec.models import ModelOptions
from secateur_app.cli.plan import sources
from secateur_app.cli.recipes import Inputs
from tests.text import kit
from tests.text.kit import built


def answers(network):
    return network(**kit.tokenizer()(kit.TEXTS, padding=True, return_tensors="pt"))


@pytest.fixture
def folder(tmp_path):
    return kit.save(kit.encoder(id2label=kit.MOODS), tmp_path / "model")


def test_a_folder_gives_the_model_with_its_task_classes_and_tokenizer(folder):
    source, model = kit.encoder(), secateur.load_model(folder)
    inputs = kit.encoded(model)
    assert [*inputs] == ["input_ids", "attention_mask", "token_type_ids"]
    torch.testing.assert_close(model(**inputs).logits, source(**inputs).logits)
    assert model.state_dict().keys() == source.state_dict().keys()
    model.save(folder / "model.safetensors")  # as in a result's folder, beside a config.json
    card = secateur.load_model(folder).card
    assert (card.task, card.classes) == ("classification", ("NEGATIVE", "POSITIVE"))
    tokenizer = Tokenizer.from_str(card.tokenizer)
    assert [e.ids for e in tokenizer.encode_batch(kit.TEXTS)] == inputs["input_ids"].tolist()
    assert len(tokenizer.encode("dull " * 99)) == card.text.max_length == 40


@pytest.mark.parametrize("form", ["zip", "gztar", "shards", "pickle", "vocab.txt", "checkpoints"])
def test_every_way_of_saving_gives_the_same_model(folder, tmp_path, form):
    path, source = folder, kit.encoder()
    if form in ("zip", "gztar"):
        path = tmp_path / shutil.make_archive(tmp_path / "packed", form, tmp_path, "model")
    elif form == "shards":
        path = kit.save(source, tmp_path / "shards", max_shard_size="20KB")
    elif form == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(source.state_dict(), folder / "pytorch_model.bin")
    elif form == "vocab.txt":
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.txt").write_text("\n".join(kit.WORDS))
    else:
        kit.save(kit.encoder(num_labels=3), folder / "checkpoint-500")
    network, card = built(path)
    torch.testing.assert_close(answers(network)["logits"], answers(source).logits)
    assert Tokenizer.from_str(card.tokenizer).encode("Superb film").ids == [2, 8, 14, 3]


@pytest.mark.parametrize(
    ("options", "task"),
    [
        ({"num_labels": 1}, "regression"),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "multilabel"),
        ({"kind": transformers.AutoModelForMaskedLM}, "embedding"),
        ({"kind": transformers.AutoModelForTokenClassification}, "token_classification"),
    ],
)
def test_the_task_comes_from_the_configuration(tmp_path, options, task):
    assert built(kit.save(kit.encoder(**options), tmp_path))[1].task == task


def test_a_bare_encoder_gets_a_new_head_for_the_given_classes(tmp_path):
    source = kit.encoder(kind=transformers.AutoModelForMaskedLM)
    network, card = built(kit.save(source, tmp_path), classes=["a", "b", "c"])
    assert answers(network)["logits"].shape == (3, 3)
    assert "is new; train it" in card.notes[-1]
    torch.testing.assert_close(network.bert.encoder.state_dict(), source.bert.encoder.state_dict())


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda tokens: tokens.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda tokens: tokens[0]),
        ({"pooling_mode": "max"}, lambda tokens: tokens.amax(0)),
        ({"pooling_mode_lasttoken": True}, lambda tokens: tokens[-1]),
    ],
)
def test_a_sentence_embedder_pools_real_tokens_as_its_modules_say(tmp_path, pooling, pool):
    source = kit.save_embedder(tmp_path, pooling, ("Dense", "Normalize"))
    kit.write(tmp_path / "2_Dense/config.json", {"activation_function": "torch.nn.Tanh"})
    save_file(
        {"linear.weight": (dense := torch.eye(5, 32))}, tmp_path / "2_Dense/model.safetensors"
    )
    network, card = built(tmp_path)
    assert (card.task, card.text.max_length) == ("embedding", 24)
    for text, actual in zip(kit.TEXTS, answers(network)["sentence_embedding"], strict=True):
        alone = source(**kit.tokenizer()(text, return_tensors="pt")).last_hidden_state[0]
        expected = (dense @ pool(alone)).tanh()
        torch.testing.assert_close(actual, expected / expected.norm())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoModel": "mine.Net"}}, "needs remote code"),
        ({"architectures": ["MyBert"], "auto_map": {"AutoModel": "a.B"}}, "needs remote code"),
        ({"model_type": "opt", "architectures": ["OPTForCausalLM"]}, "generative model"),
        ({"architectures": ["BertForMultipleChoice"]}, "head of .* not read.*task='embedding'"),
        ({"model_type": None}, "write timm:NAME"),
        ({"backbone": "local-dir:elsewhere"}, "from elsewhere"),
        ({"num_hidden_layers": 3}, "weights lack 'bert.encoder.layer.2"),
        ({"intermediate_size": 48}, "in other shapes"),
        ({"intermediate_size": 10**9}, "more than the limit"),
        ({"num_attention_heads": 5}, "transformers cannot build it"),
        ({"quantization_config": {"bits": 4}}, "give the float model"),
    ],
)
def test_a_configuration_that_cannot_be_built_gets_one_line(folder, config, message):
    kit.amend(folder / "config.json", **config)
    with pytest.raises(InvalidModelError, match=f"^model: [^\n]*{message}[^\n]*$"):
        secateur.load_model(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "no tokenizer .* tokenizer.save_pretrained"),
        ("model.safetensors", None, "no model.safetensors or pytorch_model.bin"),
        ("model.safetensors", "version https://git-lfs", "model.safetensors: it is a Git LFS"),
        ("config.json", None, "folder with no config.json"),
        ("config.json", "{", "not valid JSON"),
    ],
)
def test_a_missing_or_broken_file_is_named(folder, name, content, message):
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(InvalidModelError, match=message):
        secateur.load_model(folder)


def test_files_name_neither_code_nor_files_outside_their_folder(folder, tmp_path):
    (tmp_path / "private.txt").write_text("[UNK]\n[PAD]\n[CLS]\n[SEP]\nprivate")
    (folder / "mine.py").write_text("raise SystemExit")
    code = {"auto_map": {"AutoModel": "mine.Net", "AutoTokenizer": ["mine.Words", None]}}
    kit.amend(folder / "config.json", _attn_implementation="mine", **code)
    kit.amend(folder / "tokenizer_config.json", vocab=str(tmp_path / "private.txt"), **code)
    network, card = built(folder)
    assert network.config._attn_implementation == "sdpa"
    assert [*json.loads(card.tokenizer)["model"]["vocab"]] == kit.WORDS
    (folder / "model.safetensors").rename(tmp_path / "outside")
    kit.write(folder / "model.safetensors.index.json", {"weight_map": {"x": "../outside"}})
    with pytest.raises(InvalidModelError, match="not in its folder"):
        built(folder)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A server that speaks the Hub's protocol for files, with one model and three failures."""
    done = threading.Event()

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, name, _, _, file = [*self.path.split("/", 5), *["?"] * 5][:6]
            if name == "slow":
                done.wait()
            exists = name == "moods" and (folder / file).exists()
            errors = {"moods": (404, "EntryNotFound"), "gated": (401, "GatedRepo")}
            status, code = (200, "") if exists else errors.get(name, (401, "RepoNotFound"))
            body = (folder / file).read_bytes() if exists else b""
            self.send_response(status)
            tag = hashlib.sha256(body).hexdigest()
            headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": tag}
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield
        done.set()
        server.shutdown()


@pytest.mark.usefixtures("hub")
def test_a_name_gives_its_published_weights_or_those_of_a_checkpoint(tmp_path):
    options = ModelOptions(architecture="hf:org/moods", pretrained=True)
    network, _, card = huggingface.from_hub(options, None)
    torch.testing.assert_close(answers(network)["logits"], answers(kit.encoder()).logits)
    assert (card.architecture, card.classes) == ("hf:org/moods", ("NEGATIVE", "POSITIVE"))

    tuned = kit.encoder(initializer_range=0.1).state_dict()
    torch.save({"state_dict": {f"model.{k}": v for k, v in tuned.items()}}, tmp_path / "last.ckpt")
    model = secateur.load_model(tmp_path / "last.ckpt", architecture="hf:org/moods")
    torch.testing.assert_close(model.state_dict(), tuned)


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "gated; accept"), ("absent", "no such model"), ("slow", "took over 2 seconds")],
)
def test_a_download_that_fails_says_why(monkeypatch, name, message):
    monkeypatch.setenv("SECATEUR_MAX_DOWNLOAD_SECONDS", "2" if name == "slow" else "60")
    with pytest.raises(InvalidModelError, match=f"^hf:org/{name}: .*{message}"):
        secateur.load_model(architecture=f"hf:org/{name}", pretrained=True)


@pytest.mark.usefixtures("hub")
def test_a_download_past_the_limit_is_never_started(monkeypatch, tmp_path):
    monkeypatch.setenv("SECATEUR_MAX_DOWNLOAD_BYTES", "20kB")
    with pytest.raises(InvalidModelError, match=r"model.safetensors.*SECATEUR_MAX_DOWNLOAD_BYTES"):
        secateur.load_model(architecture="hf:org/moods", pretrained=True)
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/*/blobs/*")) < 20_000


@pytest.mark.usefixtures("hub")
def test_offline_a_file_that_the_cache_knows_nothing_of_is_not_taken_as_absent(
    folder, tmp_path, monkeypatch
):
    kit.save(kit.encoder(kind=transformers.AutoModel), folder)
    options = ModelOptions(architecture="hf:org/moods", pretrained=True)
    online = huggingface.from_hub(options, None)[2]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert huggingface.from_hub(options, None)[2] == online
    next(tmp_path.glob("cache/*/.no_exist/*/modules.json")).unlink()
    with pytest.raises(InvalidModelError, match=r"offline, the cache .* modules.json"):
        huggingface.from_hub(options, None)


@pytest.mark.usefixtures("hub")
def test_an_adapter_alone_is_merged_into_the_base_that_the_user_names(folder, tmp_path):
    kit.save((source := kit.encoder(num_labels=3)).bert, folder)
    tuned = kit.adapted(source, peft.LoraConfig(task_type="SEQ_CLS"))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(InvalidModelError, match=r"only a PEFT adapter.*architecture='hf:ORG/NAME'"):
        built(adapter)
    with pytest.raises(InvalidModelError, match="`classes` if it brings a head"):
        built(adapter, architecture="hf:org/moods")
    network, card = built(adapter, architecture="hf:org/moods", classes=["a", "b", "c"])
    torch.testing.assert_close(answers(network)["logits"], answers(tuned).logits)
    assert card.notes == ("Merged its PEFT adapter into the weights.",)


def test_the_command_line_takes_a_hub_name_or_says_how_to():
    model, _ = sources("hf:org/name", None, Inputs())
    assert model.options == {"architecture": "hf:org/name", "pretrained": True}
    with pytest.raises(InvalidRequestError, match="write hf:org/name"):
        sources("org/name", None, Inputs())
