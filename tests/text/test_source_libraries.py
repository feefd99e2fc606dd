"""Embedders, adapters and unusual encoders give what their own libraries give."""

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer
from torch.testing import assert_close

import secateur
from secateur.spec.errors import InvalidModelError
from tests.text import kit

LONG = "a very dull film " * 8


def answers(network, card, texts):
    """As a dataset feeds it: by the card's tokenizer and prompt."""
    batch = Tokenizer.from_str(card.tokenizer).encode_batch([card.text.prompt + t for t in texts])
    inputs = {
        "input_ids": [e.ids for e in batch],
        "attention_mask": [e.attention_mask for e in batch],
    }
    return network(**{name: torch.tensor(rows) for name, rows in inputs.items()})


def embedder(folder, encoder=None, head=(), **options):
    encoder = encoder or kit.encoder(kind=transformers.AutoModel)
    stages = [modules.Transformer(str(kit.save(encoder, folder / "encoder"))), modules.Pooling(32)]
    SentenceTransformer(modules=[*stages, *head], **options).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def assert_as_sentence_transformers(folder):
    texts = [*kit.TEXTS, LONG]
    expected = SentenceTransformer(str(folder)).encode(texts, convert_to_tensor=True)
    assert_close(answers(*kit.built(folder), texts)["sentence_embedding"], expected.cpu())


@pytest.mark.parametrize(
    "options",
    [
        {"head": [modules.Dense(32, 32, use_residual=True), modules.LayerNorm(32)]},
        {"head": [modules.Dropout(), modules.Dense(32, 12, use_residual=True)]},
        {"head": [modules.Normalize()], "truncate_dim": 8},
        {"prompts": {"query": "the plot , "}, "default_prompt_name": "query"},
    ],
)
def test_an_embedder_follows_its_settings(tmp_path, options):
    assert_as_sentence_transformers(embedder(tmp_path, **options))


def test_max_seq_length_overrides_the_tokenizers_limit(tmp_path):
    folder = embedder(tmp_path)
    kit.amend(folder / "tokenizer_config.json", model_max_length=8)
    kit.amend(folder / "sentence_bert_config.json", max_seq_length=30)
    assert_as_sentence_transformers(folder)


def test_a_model_with_no_table_of_positions_keeps_a_long_limit(tmp_path):
    folder = embedder(tmp_path, kit.encoder("modernbert", transformers.AutoModel))
    kit.amend(folder / "sentence_bert_config.json", max_seq_length=32_768)
    assert kit.built(folder)[1].text.max_length == 32_768


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 5}}}),
        ("1_Pooling/config.json", {"include_prompt": False}),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}),
    ],
)
def test_a_setting_that_is_not_followed_is_named(tmp_path, file, setting):
    prompts = {"prompts": {"query": "a "}, "default_prompt_name": "query"}
    folder = embedder(tmp_path, head=[modules.Dense(32, 8)], **prompts)
    kit.amend(folder / file, **setting)
    with pytest.raises(InvalidModelError, match=f"its `{next(iter(setting))}` is"):
        kit.built(folder)


def test_a_t5_embedder_is_its_encoder(tmp_path):
    config = transformers.T5Config(
        vocab_size=len(kit.WORDS), d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    folder = embedder(tmp_path, kit.seeded(transformers.T5EncoderModel, config))
    model = secateur.load_model(folder)
    expected = SentenceTransformer(str(folder)).encode(kit.TEXTS, convert_to_tensor=True)
    assert_close(answers(model, model.card, kit.TEXTS)["sentence_embedding"], expected.cpu())


def test_xlnet_reads_each_texts_last_token_wherever_the_padding_is(tmp_path):
    config = transformers.XLNetConfig(
        vocab_size=len(kit.WORDS),
        d_model=16,
        d_inner=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.3,
    )
    source = kit.seeded(transformers.XLNetForSequenceClassification, config)
    model = secateur.load_model(kit.save(source, tmp_path))
    alone = [source(**kit.encoded(model, [text])).logits for text in kit.TEXTS]
    assert_close(model(**kit.encoded(model)).logits, torch.cat(alone))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="SEQ_CLS"),
        peft.LoraConfig(use_dora=True, use_rslora=True, rank_pattern={"query": 2}, bias="all"),
        peft.IA3Config(),
    ],
)
def test_an_adapter_beside_the_weights_is_merged(tmp_path, config):
    tuned = kit.adapted(kit.encoder(), config)
    tuned.save_pretrained(kit.save(kit.encoder(), tmp_path))
    network, card = kit.built(tmp_path)
    assert_close(
        answers(network, card, kit.TEXTS)["logits"], answers(tuned, card, kit.TEXTS).logits
    )
    assert network.state_dict().keys() == kit.encoder().state_dict().keys()
    assert all(parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "peft_type is 'PROMPT_TUNING'"),
        ({"init_lora_weights": "pissa"}, "changed the base's weights"),
        ({"r": 3}, "does not fit BertForSequenceClassification"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, setting, message):
    kit.adapted(kit.encoder(), peft.LoraConfig()).save_pretrained(kit.save(kit.encoder(), tmp_path))
    kit.amend(tmp_path / "adapter_config.json", **setting)
    with pytest.raises(InvalidModelError, match=message):
        kit.built(tmp_path)
