"""Every family against transformers, in memory and as files in stock llama.cpp."""

import json

import pytest
import torch
import transformers

import secateur
from secateur.language import sampling
from secateur.language.sampling import continued
from secateur.spec.errors import ExportError, InvalidModelError, InvalidRequestError, MismatchError
from secateur.spec.events import Reporter
from tests.language import kit

TEXT = "The owl in the barn hoots 1234 times.  It's  29\n\nThe café's 猫 purrs!"


def assert_near(found, expected, share):
    assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("variant", kit.VARIANTS)
@torch.no_grad()
def test_a_family_gives_the_tokens_and_logits_of_transformers(variant, tmp_path):
    network = kit.network(variant)
    model = secateur.load_model(kit.save(network, tmp_path / "source", variant))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(tmp_path / "source").encode(TEXT))
    expected = network(ids[None]).logits[0]
    assert_near(model(ids[None]).logits[0], expected, 1e-4)

    model = secateur.load_model(model.save(tmp_path / "model.safetensors"))
    tokens, logits = kit.in_llama_cpp(model.save(tmp_path / "model.gguf"), TEXT)
    assert tokens.tolist() == ids.tolist()
    assert_near(logits, expected, 0.01)

    again = transformers.AutoModelForCausalLM.from_pretrained(
        model.save_pretrained(tmp_path / "again"), attn_implementation="eager"
    )
    assert_near(again(ids[None]).logits[0], expected, 1e-4)
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "again").encode(TEXT) == ids.tolist()
    )

    written = continued(model, [ids[:5].tolist(), ids[:7].tolist()], 20, ids.device, Reporter())
    chosen = network(written).logits[..., : len(model.tokenizer)].argmax(2)
    assert torch.equal(written[:, 7:], chosen[:, 6:-1])
    assert torch.equal(written[1, :7], ids[:7])


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_model_too_large_for_float32_writes_as_a_small_one(has_bfloat16, tmp_path, monkeypatch):
    model = secateur.load_model(kit.save(kit.trained().bfloat16(), tmp_path))

    def written():
        prompts, random = [[n] for n in range(10, 90)], torch.Generator().manual_seed(0)
        return continued(model, prompts, 4, torch.device("cpu"), Reporter(), random)

    exact = written()
    monkeypatch.setattr(sampling, "_RESIDENT_BYTES", 0)
    monkeypatch.setattr(sampling, "cpu_has_bfloat16", lambda: has_bfloat16)
    assert (written() == exact).all(1).float().mean() >= (0.7 if has_bfloat16 else 1)


def test_weights_keep_their_precision_and_an_adapter_is_merged(tmp_path):
    import peft

    network = kit.network().bfloat16()
    kit.save(network, tmp_path)
    settings = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    peft.get_peft_model(network, settings).save_pretrained(tmp_path)
    model, ids = secateur.load_model(tmp_path), torch.arange(10, 30)[None]
    assert {tensor.dtype for tensor in model.weights.values()} == {torch.bfloat16}
    assert_near(model(ids).logits, network.float()(ids).logits, 0.02)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}, "family 'phi3'"),
        ({"hidden_act": "relu"}, "`activation`"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "`rope_type`"),
        ({"num_hidden_layers": 3}, "lack 'model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for 'model.layers.1"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_reason(changes, words, tmp_path):
    config = kit.save(kit.network(), tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InvalidModelError, match=words):
        secateur.load_model(tmp_path)


def test_a_tokenizer_that_llama_cpp_lacks_is_refused_before_any_work(tmp_path):
    file = kit.save(kit.network(), tmp_path) / "tokenizer.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"pre_tokenizer": {"type": "Whitespace"}})
    )
    model, events = secateur.load_model(tmp_path), []
    with pytest.raises(ExportError, match="rules of its own"):
        secateur.run(
            [{"type": "quantize", "precision": "int4"}], model=model, on_event=events.append
        )
    assert all(event.step is None for event in events)


def test_a_token_that_the_embedding_lacks_matters_only_in_a_text(tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(kit.save(kit.network(), tmp_path))
    tokens.add_tokens([f"<spare{n}>" for n in range(200)], special_tokens=True)
    tokens.save_pretrained(tmp_path)
    model = secateur.load_model(tmp_path)
    assert model.save(tmp_path / "model.gguf").exists()
    with pytest.raises(MismatchError, match="<spare199>"):
        secateur.run(
            [{"type": "evaluate"}], model=model, dataset=secateur.load_dataset(["A <spare199>"])
        )


def test_a_decoder_still_takes_a_head_and_no_option_of_images(folder):
    assert secateur.load_model(folder, classes=["a", "b"]).card.task == "classification"
    with pytest.raises(InvalidRequestError, match="mean: a language model has no such option"):
        secateur.load_model(folder, mean=[0.5])
