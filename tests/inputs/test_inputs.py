"""Models with several inputs, token ids, masks and a free length."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import secateur
from secateur.model.inputs import real_positions
from secateur.spec.errors import InvalidRequestError, MismatchError
from tests.inputs.nets import (
    Fusion,
    bert,
    fused_arrays,
    sentences,
    tensors,
    text_data,
    trained_bert,
)

PRUNE = {"type": "prune", "budget": {"macs": 0.6}}
DISTILL = {"type": "distill", "epochs": 1}


def test_a_bert_is_captured_with_its_names_and_a_free_length():
    model, other = trained_bert(), tensors(sentences(3, 5, length=20)[0])
    assert [(i.name, i.dtype, i.shape, i.mask, i.vocabulary) for i in model.card.inputs] == [
        ("input_ids", "int64", ("batch", "sequence"), None, 30),
        ("attention_mask", "int64", ("batch", "sequence"), "real", None),
    ]
    (source := bert()).load_state_dict(model.state_dict())
    for output in (model(**other), model(other), model(*other.values())):
        torch.testing.assert_close(output.logits, source(**other).logits)


def test_a_bert_is_pruned_distilled_and_runs_from_its_files_at_other_lengths(tmp_path):
    result = secateur.run([PRUNE, DISTILL], model=trained_bert(), dataset=text_data())
    assert result.after.macs <= 0.6 * result.before.macs
    assert min(result.before.top1, result.after.top1) > 0.85
    result.save(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    program = torch.export.load(tmp_path / "model.pt2").module()
    again = [secateur.load_model(tmp_path / f"model.{kind}") for kind in ("safetensors", "pt2")]
    for batch, length in ((1, 5), (4, 33)):
        arrays, _ = sentences(batch, 7, length)
        expected = result.model(**tensors(arrays)).logits.detach()
        np.testing.assert_allclose(session.run(["logits"], arrays)[0], expected, atol=1e-4)
        for each in (program, *again):
            torch.testing.assert_close(each(**tensors(arrays))["logits"], expected)


@pytest.mark.parametrize(
    "step",
    [PRUNE, {"type": "decompose", "budget": {"macs": 0.7}}, DISTILL | {"teacher_weight": 1}],
    ids=lambda step: step["type"],
)
def test_what_stands_in_the_padding_changes_no_weight(step):
    steps = [PRUNE | {"method": "magnitude"}] * (step["type"] == "distill") + [step]
    one, other = (
        secateur.run(steps, model=trained_bert(), dataset=text_data(padding)).model.state_dict()
        for padding in (0, 17)
    )
    torch.testing.assert_close(one, other, atol=2e-4, rtol=1e-3)


def test_outputs_that_are_no_classes_are_pruned_and_distilled_without_labels():
    encoder = bert(transformers.BertModel, initializer_range=0.2)
    model = secateur.capture(encoder, tensors(sentences(2, 0)[0]))
    inputs = tensors(sentences(20, 9)[0])

    def error(steps):
        made = secateur.run(steps, model=model, dataset=text_data()).model
        gap = made(inputs).last_hidden_state - model(inputs).last_hidden_state
        return gap[inputs["attention_mask"].bool()].square().mean()

    blind = PRUNE | {"method": "magnitude"}
    assert model.card.task is None
    assert max(error([PRUNE]), error([blind, DISTILL | {"epochs": 4, "dropout": False}])) < error(
        [blind]
    )


def test_an_image_and_a_vector_go_through_every_kind_of_step(tmp_path):
    torch.manual_seed(0)
    model = secateur.capture(Fusion(), (torch.zeros(1, 5), torch.zeros(1, 3, 8, 8)))
    assert model.card.input_size == (3, 8, 8)
    np.savez(tmp_path / "data.npz", **(arrays := fused_arrays()))
    steps = [{"type": "train", "epochs": 12, "lr": 0.02}, PRUNE, DISTILL, {"type": "quantize"}]
    result = secateur.run(steps, model=model, dataset=secateur.load_dataset(tmp_path / "data.npz"))
    result.save(tmp_path)
    given = {
        "features": arrays["test_features"].astype(np.float32),
        "image": arrays["test_image"].transpose(0, 3, 1, 2).astype(np.float32) / 255,
    }
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.int8.onnx").run(None, given)
    assert result.after.top1 == np.mean(logits.argmax(1) == arrays["test_labels"]) > 0.9
    program = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(program(*tensors(given).values()), result.model(tensors(given)))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 8), nn.Linear(8, 2)

    def forward(self, ids, key_padding_mask, scale=1.0):
        words = self.words(ids).masked_fill(key_padding_mask[..., None], 0)
        return scale * self.head(words.sum(1))


def test_a_boolean_mask_may_mark_the_padding_and_other_arguments_are_fixed(tmp_path):
    net, ids = Bag(), torch.randint(30, (2, 6))
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    model = secateur.capture(net, (ids, padding, 3.0))
    assert [(i.dtype, i.mask) for i in model.card.inputs] == [("int64", None), ("bool", "padding")]
    torch.testing.assert_close(
        model(ids[:, :5], padding[:, :5]), net(ids[:, :5], padding[:, :5], 3)
    )
    torch.export.save(torch.export.export(net, (ids, padding)), tmp_path / "fixed.pt2")
    read = secateur.load_model(tmp_path / "fixed.pt2")
    torch.testing.assert_close(read(ids[:1], padding[:1]), net(ids[:1], padding[:1]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": np.ones((20, 6), int)}, "takes the inputs 'input_ids', 'attention_mask'"),
        ({"input_ids": np.full((20, 6), 99), "attention_mask": np.ones((20, 6))}, "knows 0 to 29"),
        ({"input_ids": np.ones((20, 6)), "attention_mask": np.ones((20, 5))}, "one length"),
        ({"input_ids": np.full((20, 6), 0.5), "attention_mask": np.ones((20, 6))}, "whole numbers"),
    ],
)
def test_data_that_does_not_fit_the_inputs_is_refused(inputs, message):
    with pytest.raises(MismatchError, match=message):
        secateur.run([PRUNE], model=trained_bert(), dataset=secateur.load_dataset(inputs))


def test_token_ids_are_not_blended():
    with pytest.raises(InvalidRequestError, match="mixup: token ids"):
        secateur.run([DISTILL | {"mixup": 1}], model=trained_bert(), dataset=text_data())


def test_a_mask_is_laid_over_every_usual_layout():
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0]]).bool()  # as many samples as tokens
    assert torch.equal(real_positions(mask, (3, 3, 8), (2, 3, 8))[..., 0], mask)
    assert torch.equal(real_positions(mask, (3, 3, 8), (3, 2, 8))[..., 0], mask.T)
    assert torch.equal(real_positions(mask, (9, 8), (6, 8))[:, 0], mask.flatten())
    assert torch.equal(real_positions(mask, (3, 8, 3), (2, 8, 3), channel_axis=1)[:, 0], mask)
    assert real_positions(mask, (3, 3), (2, 3)) is None  # pooled features, however wide
