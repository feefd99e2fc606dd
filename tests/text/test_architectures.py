"""The common families of text encoders, from a folder to a pruned ONNX file."""

import pytest
import torch

import secateur
from secateur.runtimes.onnx_export import serialise, translate_onnx
from secateur.runtimes.ort import load_onnx
from secateur.runtimes.translation.unread import without_unread_positions
from tests.text import kit

pytestmark = pytest.mark.slow

FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 64},
    "mpnet": {},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "share_att_key": True,
    },
    "electra": {"embedding_size": 16},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_pruned_and_exported_and_padding_changes_nothing(tmp_path, family):
    source = kit.encoder(family, **FAMILIES[family])
    dense = secateur.load_model(kit.save(source, tmp_path))
    inputs = kit.encoded(dense)
    torch.testing.assert_close(dense(**inputs).logits, source(**inputs).logits)

    texts = [text for text, _ in kit.reviews(40, 0)]
    data = secateur.load_dataset({k: v.numpy() for k, v in kit.encoded(dense, texts).items()})
    result = secateur.run([{"type": "prune", "budget": {"macs": 0.6}}], model=dense, dataset=data)
    assert result.after.macs <= 0.6 * result.before.macs

    file = load_onnx(serialise(translate_onnx(result.model), result.model))
    alone = [result.model(**kit.encoded(dense, [text])).logits for text in kit.TEXTS]
    torch.testing.assert_close(file(*inputs.values())[0], torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_a_classifiers_last_layer_computes_only_the_token_that_is_read(tmp_path):
    model = secateur.load_model(kit.save(kit.encoder(), tmp_path))
    lean = without_unread_positions(model)
    tokens = {
        lean.layer_of(node).removeprefix("bert.encoder.layer."): lean.shapes[node.operand].shape[1]
        for node in lean.graph.nodes
        if node.kind == "linear" and ".layer.1." in lean.layer_of(node)
    }
    assert {name for name, count in tokens.items() if count > 1} == {
        "1.attention.self.key",
        "1.attention.self.value",
    }
    torch.testing.assert_close(lean(**kit.encoded(model)), model(**kit.encoded(model)))
