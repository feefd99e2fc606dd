"""Outputs are judged by what they are, however a graph spells or orders them."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import secateur
from tests.tasks.problems import Ending, mlp, problem, run_report_code

EVALUATE = [{"type": "evaluate"}]
PRUNE = {"type": "prune", "budget": {"macs": 0.3}, "passes": 0}


def softmax_by_hand(z):
    powers = (z - z.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("width", "ending", "task", "activation"),
    [
        (150, softmax_by_hand, "classification", "softmax"),
        (4, lambda z: (z - z.logsumexp(1, keepdim=True)).exp(), "classification", "softmax"),
        (150, lambda z: z - z.logsumexp(1, keepdim=True), "classification", None),
        (1, lambda z: 1 / (1 + (-z).exp()), "binary", "sigmoid"),
        (5, lambda z: 0.5 * (0.5 * z).tanh() + 0.5, "multilabel", "sigmoid"),
        (1, lambda z: 0.5 + 1e-1 * z, "binary", None),  # between 0 and 1 on any real input
        (150, lambda z: functional.normalize(z.relu()), "embedding", None),
    ],
)
def test_a_softmax_or_sigmoid_is_known_by_what_it_computes(width, ending, task, activation):
    torch.manual_seed(0)
    card = secateur.capture(Ending(mlp(width), ending), torch.zeros(2, 8)).card
    assert (card.task, card.activation) == (task, activation)


def segmenter():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 8, 1, bias=False)
    return nn.Sequential(*layers), torch.randn(40, 3, 8, 8)  # as many classes as rows


@pytest.mark.parametrize(
    ("ending", "mask"),
    [
        (lambda z: z.permute(0, 2, 3, 1), lambda out: out.argmax(3)),
        (lambda z: softmax_by_hand(z).transpose(1, 3).transpose(1, 2), lambda out: out.argmax(3)),
        (lambda z: z.argmax(1), lambda out: out),
        (lambda z: z.permute(0, 2, 3, 1).max(3, keepdim=True)[1].float(), lambda out: out[..., 0]),
    ],
    ids=["channels last", "and a softmax", "argmax", "all at once"],
)
def test_a_segmenter_is_cut_and_scored_alike_whatever_it_ends_in(ending, mask):
    body, x = segmenter()
    data = secateur.load_dataset({"x": x, "y": body(x).argmax(1)})
    plain, other = (
        secateur.run([PRUNE], model=secateur.capture(net, x[:2]), dataset=data)
        for net in (body, Ending(body, ending))
    )
    assert other.before.miou == 1 > other.after.miou == pytest.approx(plain.after.miou, abs=0.01)
    assert other.model(x).shape == ending(body(x)).shape
    assert (mask(other.model(x)) == plain.model(x).argmax(1)).float().mean() > 0.99


@pytest.mark.parametrize(
    ("ending", "label"),
    [
        (lambda z: (z.argmax(1), z.softmax(1)), lambda outputs: outputs[0]),
        (lambda z: (z.argmax(1) + 7, z), lambda outputs: outputs[0] - 7),
        (lambda z: z.topk(2)[1], lambda outputs: outputs[0][:, 0]),
    ],
    ids=["label first", "relabelled", "best two"],
)
def test_a_classifier_that_gives_its_label_is_trained_quantised_and_delivered_as_it_was(
    ending, label, tmp_path
):
    case = problem("embedding")
    net, x, y = Ending(case.net, ending), case.arrays["x_test"], case.arrays["y_test"]
    steps = [PRUNE, {"type": "distill", "epochs": 0.5}, {"type": "quantize"}]
    result = secateur.run(steps, model=secateur.capture(net, x[:2]), dataset=case.data())
    session = onnxruntime.InferenceSession(result.model.save(tmp_path / "model.int8.onnx"))
    outputs = session.run(None, {"input": x.numpy()})
    assert len(outputs) == (2 if isinstance(net(x), tuple) else 1)
    assert 0.9 < result.after.top1 == np.mean(label(outputs) == y.numpy())
    assert run_report_code(result, tmp_path, x[0])["label"] == label(outputs)[0]


@pytest.mark.parametrize(
    ("ending", "task"),
    [
        (lambda z: z.sigmoid() > 0.5, "multilabel"),
        (lambda z: z.sigmoid() > 0.3, None),
        (lambda z: z.argmin(1), None),
    ],
)
def test_a_decision_that_no_task_makes_is_kept_through_its_scores(ending, task):
    case = problem("multilabel")
    net, x = Ending(case.net, ending), case.arrays["x_test"]
    model = secateur.capture(net, x[:2])
    result = secateur.run([PRUNE], model=model, dataset=case.data(labelled=False))
    assert model.card.task == task
    assert 0 < result.after.output_error < 0.2
    assert (result.model(x) == net(x)).float().mean() > 0.9
