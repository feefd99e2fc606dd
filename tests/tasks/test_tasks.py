"""Every task, from its guess to a delivered file."""

import html
import re
from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import stats
from sklearn import metrics, neighbors
from torch import nn

import secateur
from secateur.spec.errors import InvalidRequestError, MismatchError
from tests.tasks.problems import drop_in_a_search, mlp, problem

TASKS = ["binary", "multilabel", "regression", "embedding", "image", "outputs"]
EVALUATE = [{"type": "evaluate"}]
PRUNE = {"type": "prune", "budget": {"macs": 0.5}}


def scores(net, x, y, **options):
    model = secateur.capture(net, x[:2], **options)
    return secateur.run(
        EVALUATE, model=model, dataset=secateur.load_dataset({"x_test": x, "y_test": y})
    ).after


@pytest.mark.parametrize("task", TASKS)
def test_compress_reports_what_its_file_scores(task, tmp_path):
    case = problem(task)
    step = {"type": "compress", "max_drop": 0.05, "minutes": 0.02}
    result = secateur.run([step], model=case.model(task=task), dataset=case.data())
    report = result.save(tmp_path).read_text()
    file = min(tmp_path.glob("*.onnx"), key=lambda path: "int8" not in path.name)
    x, y = case.arrays["x_test"], case.arrays.get("y_test", torch.zeros(0))
    (got,) = onnxruntime.InferenceSession(file).run(None, {"input": x.numpy()})
    dense = case.net(x).numpy()
    assert result.after.score == pytest.approx(case.score(got, dense, y.numpy()), abs=1e-4)
    assert result.after.output_error == pytest.approx(
        (got - dense).std(mean=0) / dense.std(), abs=1e-4
    )
    assert result.steps[0].chosen.drop <= 0.05
    text = html.unescape(re.sub("</?code>", "`", report))
    for sentence in result.verdict.rstrip(".").split(". "):
        assert sentence in text


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_every_step_works_and_a_ruined_model_never_passes(task, labelled):
    case = problem(task)
    model, data = case.model(task=task), case.data(labelled)
    steps = [
        PRUNE,
        {"type": "decompose", "budget": {"macs": 0.9}},
        {"type": "distill", "epochs": 1},
    ]
    steps = steps[::2] if task == "image" else steps  # whose layers are too thin to factorise
    result = secateur.run([*steps, {"type": "quantize"}], model=model, dataset=data)
    assert result.after.output_error > 0
    if result.after.metric in ("fidelity", "psnr"):
        assert result.after.output_error < 0.2
    else:
        assert result.after.drop < 0.05

    ruined = deepcopy(model)
    with torch.no_grad():  # it then gives its mean output for everything
        weight, bias = list(ruined.parameters())[-2:]
        mean = case.net(case.arrays["x_train"]).flatten(1).mean(0)
        weight.zero_(), bias.copy_(mean if len(mean) == len(bias) else mean.mean())
    assert drop_in_a_search(model, ruined, data) > 0.1


def test_embeddings_in_a_narrow_cone_are_not_judged_by_a_cosine_that_cannot_fall():
    net = deepcopy(problem("embedding").net)
    net[-1].bias += 1000
    model = secateur.capture(net, torch.zeros(2, 8), task="embedding")
    blind = {"type": "prune", "method": "magnitude", "budget": {"macs": 0.01}}
    result = secateur.run([blind], model=model, dataset=problem("embedding").data())
    assert result.after.metrics["cosine"] > 0.999
    assert result.after.metric == "neighbours" and result.after.score < 0.5


def test_the_metrics_of_classifiers_are_scikit_learns():
    torch.manual_seed(0)
    x, y = torch.randn(300, 5).round(decimals=1), torch.randint(5, (300,))
    got, said = scores(nn.Identity(), x, y).metrics, x.argmax(1)
    assert got["f1"] == pytest.approx(metrics.f1_score(y, said, average="macro"))
    assert got["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, said))
    odds = x.double().softmax(1)
    assert got["auroc"] == pytest.approx(
        metrics.roc_auc_score(y, odds, multi_class="ovr"), abs=1e-4
    )
    z, y = x[:, :1], (x[:, 0] + torch.randn(300) > 1).long()
    got = scores(nn.Identity(), z, y)
    assert got.loss == pytest.approx(metrics.log_loss(y, z.sigmoid()[:, 0]))
    assert got.metrics["f1"] == pytest.approx(metrics.f1_score(y, z[:, 0] > 0))
    assert got.metrics["auroc"] == pytest.approx(metrics.roc_auc_score(y, z[:, 0]))


def test_the_other_metrics_are_scikit_learns_and_scipys():
    torch.manual_seed(0)
    x = torch.randn(200, 3).round(decimals=1)  # with ties
    y = x + torch.randn(200, 3)
    got = scores(nn.Identity(), x, flags := (y > 0.5).int()).metrics
    assert got["map"] == pytest.approx(metrics.average_precision_score(flags, x))
    assert got["f1"] == pytest.approx(metrics.f1_score(flags, x > 0, average="macro"))
    assert got["auroc"] == pytest.approx(metrics.roc_auc_score(flags, x))
    got = scores(nn.Identity(), x, y).metrics
    assert got["mae"] == pytest.approx(metrics.mean_absolute_error(y, x))
    assert got["r2"] == pytest.approx(metrics.r2_score(y, x))
    rhos = [stats.spearmanr(x[:, i], y[:, i]).statistic for i in range(3)]
    assert got["spearman"] == pytest.approx(np.mean(rhos))
    labels = x.argmax(1)
    nearest = (
        neighbors.NearestNeighbors(n_neighbors=1, metric="cosine").fit(y).kneighbors()[1][:, 0]
    )
    got = scores(nn.Identity(), y, labels, task="embedding").metrics
    assert got["knn"] == pytest.approx((labels[nearest] == labels).float().mean())


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
def test_psnr_is_for_the_targets_own_range(low, high):
    y = torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0)) * (high - low) + low
    assert scores(nn.Identity(), y + 0.1 * (high - low), y, task="image").score == pytest.approx(20)


@pytest.mark.parametrize(
    ("width", "tail"),
    [(4, nn.Softmax(1)), (4, nn.LogSoftmax(1)), (1, nn.Sigmoid()), (4, nn.Unflatten(1, (4, 1, 1)))],
    ids=lambda value: type(value).__name__,
)
def test_probabilities_and_spare_axes_change_no_score_and_no_pruning(width, tail):
    torch.manual_seed(0)
    net, x = mlp(width), 3 * torch.randn(200, 8)
    net[-1].bias.data -= net(x).mean(0)
    y = net(x).argmax(1) if width > 1 else (net(x)[:, 0] > 0).long()
    data = secateur.load_dataset({"x": x, "y": y})
    plain, other = (
        secateur.run([PRUNE | {"passes": 0}], model=secateur.capture(each, x[:2]), dataset=data)
        for each in (net, nn.Sequential(*net, tail))
    )
    assert other.before.top1 == plain.before.top1 == 1
    assert other.before.loss == pytest.approx(plain.before.loss, abs=1e-4)
    assert other.steps[0].widths == plain.steps[0].widths


def convolve(inputs, outputs, *tail):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), *tail)


@pytest.mark.parametrize(
    ("net", "labels", "guess", "settled"),
    [
        (convolve(3, 12, nn.PixelShuffle(2)), None, "image", "image"),
        (convolve(3, 3), torch.randint(3, (20, 8, 8)), "image", "segmentation"),
        (convolve(3, 1), torch.randint(2, (20, 8, 8)), "segmentation", "segmentation"),
        (convolve(3, 1), torch.rand(20, 1, 8, 8), "segmentation", "image"),
        (convolve(3, 128, nn.AdaptiveAvgPool2d(1)), torch.arange(20) % 2, "embedding", "embedding"),
        (convolve(3, 1, nn.AdaptiveAvgPool2d(1)), torch.arange(20) + 30, "binary", "regression"),
        (
            convolve(3, 2, nn.AdaptiveAvgPool2d(1)),
            torch.ones(20, 2),
            "classification",
            "multilabel",
        ),
    ],
)
def test_a_task_is_guessed_from_the_graph_and_settled_by_the_labels(net, labels, guess, settled):
    x = torch.rand(20, 3, 8, 8)
    model = secateur.capture(net, x[:2], mean=[0.0])
    data = secateur.load_dataset({"x_test": x} | ({} if labels is None else {"y_test": labels}))
    result = secateur.run(EVALUATE, model=model, dataset=data)
    assert (model.card.task, result.model.card.task) == (guess, settled)
    assert result.verdict.startswith("The task was guessed to be image") == (labels is None)


def test_a_guess_that_cannot_fail_is_not_what_max_drop_goes_by():
    """A regressor of positive numbers looks like a classifier that always says yes."""
    net = deepcopy(problem("binary").net)
    net[-1].bias += 1000
    data, model = problem("binary").data(labelled=False), secateur.capture(net, torch.zeros(2, 8))
    result = secateur.run([PRUNE], model=model, dataset=data)
    assert result.after.drop == 0 < result.after.output_error
    assert drop_in_a_search(model, result.model, data) == pytest.approx(result.after.output_error)
    assert "guessed to be binary" in result.verdict


def test_a_column_on_a_small_scale_is_kept_beside_large_ones():
    net = deepcopy(problem("outputs").net)[:-1]
    net[-1].weight[:4] *= 1000
    x, model = (
        problem("outputs").arrays["x_test"],
        secateur.capture(net, torch.zeros(2, 8), task="outputs"),
    )
    step = {"type": "prune", "budget": {"macs": 0.15}}
    result = secateur.run([step], model=model, dataset=problem("outputs").data())
    errors = (result.model(x) - net(x)).std(0) / net(x).std(0)
    assert errors[4:].max() < 2 * errors[:4].max()
    assert result.after.drop >= errors[4:].max() - 1e-3


class Spans(nn.Module):
    """A score for each token, as a question answerer gives."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Sequential(nn.Embedding(9, 8), mlp(1))

    def forward(self, input_ids, attention_mask):
        return self.scores(input_ids)[..., 0] * attention_mask


def test_outputs_for_each_token_are_compared_across_batches_of_any_length():
    torch.manual_seed(0)
    ids, mask = torch.randint(9, (200, 40)), torch.arange(40) < torch.randint(3, 41, (200, 1))
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    model = secateur.capture(Spans(), {name: x[:2] for name, x in inputs.items()}, task="outputs")
    result = secateur.run(
        [PRUNE], model=model, dataset=secateur.load_dataset({"x": inputs}, test_share=0.5)
    )
    assert 0 < result.after.drop == pytest.approx(result.after.output_error)


def test_a_regressors_small_columns_are_repaired_as_well_as_its_large_ones():
    case, errors = problem("regression"), []
    for scales in (torch.ones(2), torch.tensor([1e3, 1e-3])):
        net = deepcopy(case.net)
        net[-1].weight *= scales[:, None]
        net[-1].bias *= scales
        x, step = case.arrays["x_test"], {"type": "prune", "budget": {"macs": 0.2}}
        model = secateur.capture(net, x[:2], task="regression")
        small = secateur.run([step], model=model, dataset=case.data(labelled=False)).model
        errors.append((small(x) - net(x)).std(0) / net(x).std(0))
    assert (errors[0] > 0).all() and (errors[1] < 1.5 * errors[0]).all()


def test_a_named_metric_or_a_function_steers_the_epoch_and_the_report():
    case, seen = problem("regression"), []

    def worst(outputs, targets):
        seen.append(len(outputs))
        return -float((outputs - targets).abs().max())

    steps = [PRUNE, {"type": "distill", "epochs": 3}]
    x, y = case.arrays["x_test"], case.arrays["y_test"]
    result = secateur.run(steps, model=case.model(), dataset=case.data(), metric=worst)
    assert set(seen) == {160}
    assert (result.after.metric, result.steps[1].chosen_by) == ("worst", "score")
    assert result.after.score == pytest.approx(worst(result.model(x).detach(), y), abs=1e-5)

    events = []
    result = secateur.run(
        steps, model=case.model(), dataset=case.data(), metric="mae", on_event=events.append
    )
    errors = [
        e.values["holdout_score"] for e in events if "holdout_score" in getattr(e, "values", ())
    ]
    assert result.steps[1].kept.score == min(*errors, result.steps[1].start.score)
    assert result.after.drop == pytest.approx(result.after.score / result.before.score - 1)
    assert "MAE going from" in result.verdict


def test_training_follows_the_users_loss(capsys):
    """The pinball loss at 0.9 leaves a tenth of the targets above the prediction."""
    case = problem("regression")

    def pinball(outputs, targets):
        return torch.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets)).mean()

    step = {"type": "train", "epochs": 10, "lr": 3e-3, "keep": "last"}
    model = secateur.run(
        [step], model=case.model(), dataset=case.data(), loss=pinball, progress=True
    ).model
    assert 0.03 < (case.arrays["y_train"] > model(case.arrays["x_train"])).float().mean() < 0.2
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "miou"}, "no metric of this model's task, regression; choose from r2, mae"),
        ({"metric": "maee"}, "did you mean 'mae'"),
        ({"metric": lambda outputs, targets: 1 / 0}, "raised ZeroDivisionError"),
        ({"metric": lambda outputs, targets: float("nan")}, "gave nan"),
        ({"loss": lambda outputs, targets: 1.0}, "loss: it raised"),
    ],
)
def test_a_bad_metric_or_loss_is_refused_before_any_step(options, message):
    case, events = problem("regression"), []
    with pytest.raises(InvalidRequestError, match=message):
        secateur.run(
            [PRUNE, {"type": "train"}],
            model=case.model(),
            dataset=case.data(),
            on_event=events.append,
            **options,
        )
    assert all(event.step is None for event in events)


def test_labels_that_do_not_fit_are_refused_with_the_fix():
    case = problem("regression")
    with pytest.raises(MismatchError, match='load it with task="regression"'):
        secateur.run([PRUNE], model=case.model(task="classification"), dataset=case.data())
    with pytest.raises(MismatchError, match="gives 4 number"):
        secateur.run([PRUNE], model=problem("multilabel").model(), dataset=case.data())
    with pytest.raises(InvalidRequestError, match="metric: f1 needs labels"):
        secateur.run(
            [PRUNE], model=problem("binary").model(), dataset=case.data(False), metric="f1"
        )


def test_scoring_leaves_torchs_precision_settings_alone(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    case = problem("binary")
    assert secateur.run(EVALUATE, model=case.model(), dataset=case.data()).after.top1 > 0.9
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
