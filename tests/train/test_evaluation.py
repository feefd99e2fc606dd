import copy

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics
from torch import nn
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.feed import IGNORE
from secateur.data.loading import load_dataset
from secateur.evaluation.measures import evaluate, measure
from secateur.loading.models import capture
from secateur.spec.evaluation import Evaluate
from secateur.spec.models import Card
from secateur.tasks.segmentation import MeanIoU
from tests.train.lab import classifier, context_for, expert, regions, segmenter


def scores_as_data(count, classes, outputs=None, **options):
    """A model that passes its input on, and noisy class scores for it to pass."""
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=count)
    offset = (outputs or classes) - classes
    logits = random.normal(size=(count, offset + classes)).astype(np.float32)
    logits[np.arange(count), labels + offset] += 1.5
    layer = nn.Linear(offset + classes, offset + classes, bias=False)
    nn.init.eye_(layer.weight)
    arrays = {"x_train": logits[::-1].copy(), "y_train": labels[::-1].copy()}
    dataset = load_dataset(arrays | {"x_test": logits, "y_test": labels})
    model = capture(nn.Sequential(layer), torch.from_numpy(logits[:2]), **options)
    return model, dataset, logits, labels


def measured(model, context, reference=None):
    split, device = context.feed.report, context.device
    return measure(model, split, device=device, reporter=context.reporter, reference=reference)


def test_a_classifiers_scores_are_scikit_learns_although_the_last_batch_is_not_full():
    model, dataset, logits, labels = scores_as_data(512 + 3, 9)
    _, result = evaluate(model, Evaluate(), context_for(model, dataset))
    predicted = logits.argmax(1)

    assert (result.split, result.images) == ("test", 515)
    assert result.top1 == metrics.accuracy_score(labels, predicted)
    assert result.top5 == metrics.top_k_accuracy_score(labels, logits, k=5)
    assert result.loss == pytest.approx(
        metrics.log_loss(labels, torch.tensor(logits).double().softmax(1))
    )
    assert np.array_equal(result.confusion, metrics.confusion_matrix(labels, predicted))
    ours = [[c.precision, c.recall, c.f1, c.support] for c in result.per_class]
    assert np.allclose(
        np.transpose(ours), metrics.precision_recall_fscore_support(labels, predicted)
    )
    wilson = binomtest(int((predicted == labels).sum()), 515).proportion_ci(method="wilson")
    assert result.interval == pytest.approx(tuple(wilson))


def test_a_class_offset_skips_the_background_output():
    model, dataset, logits, labels = scores_as_data(60, 4, outputs=5, class_offset=1)
    _, result = evaluate(model, Evaluate(), context_for(model, dataset))
    assert result.top1 == metrics.accuracy_score(labels + 1, logits.argmax(1))
    assert [c.support for c in result.per_class] == [0, *np.bincount(labels)]
    assert [c.name for c in result.per_class] == ["background", *"0123"]


def test_of_very_many_classes_only_those_that_occur_are_listed():
    model, dataset, *_ = scores_as_data(2000, 300)
    _, result = evaluate(model, Evaluate(images=5), context_for(model, dataset))
    assert len(result.per_class) == len(result.confusion) <= 10
    assert np.sum(result.confusion) == 5


@pytest.mark.parametrize("stride", [1, 2])
def test_a_segmenters_scores_are_scikit_learns_on_the_counted_pixels(stride):
    model = segmenter(stride)
    context = context_for(model, regions())
    _, result = evaluate(model, Evaluate(), context)

    batch = next(context.feed.report.batches(100))
    images, masks = batch.main_input, batch.labels
    with torch.no_grad():
        logits = functional.interpolate(model(images), (16, 16), mode="bilinear")
    logits, labels = logits.movedim(1, -1)[masks != IGNORE], masks[masks != IGNORE]
    ious = metrics.jaccard_score(labels, logits.argmax(1), labels=[0, 1, 2], average=None)
    assert [c.iou for c in result.per_class] == [*map(pytest.approx, ious), None]
    assert result.miou == pytest.approx(ious.mean())
    assert result.pixel_accuracy == metrics.accuracy_score(labels, logits.argmax(1))
    assert result.loss == pytest.approx(
        metrics.log_loss(labels, logits.double().softmax(1), labels=range(4))
    )
    assert result.interval[0] <= result.miou <= result.interval[1]
    assert result.top1 is None


def test_iou_is_taken_over_the_whole_split_and_not_averaged_over_batches():
    metric = MeanIoU(lambda logits, _: logits)
    for predicted, labels in [([0, 0, 0, 1], [0, 0, 1, 1]), ([0, 1, 1, 1], [1, IGNORE, IGNORE, 1])]:
        logits = functional.one_hot(torch.tensor([[predicted]]), 3).movedim(-1, 1).float()
        metric.add(logits, Batch((logits,), torch.tensor([[labels]])))
    assert metric.breakdown(Card(input_size=(1,)))["confusion"] == [[2, 0, 0], [2, 2, 0], [0, 0, 0]]
    assert metric.score == (2 / 4 + 2 / 4) / 2


def test_a_subset_follows_the_seed_on_any_split():
    model = classifier()

    def loss(seed):
        _, result = evaluate(
            model, Evaluate(split="train", images=9), context_for(model, seed=seed)
        )
        assert (result.split, result.images) == ("train", 9)
        return result.loss

    assert loss(1) == loss(1) != loss(2)


def test_agreement_runs_the_reference_only_once():
    reference, model, seen = copy.deepcopy(expert()), classifier(), []
    context = context_for(reference)
    images = next(context.feed.report.batches(100)).main_input
    expected = (model(images).argmax(1) == reference(images).argmax(1)).double().mean().item()
    reference.head.register_forward_hook(lambda _, __, output: seen.append(len(output)))

    measured(reference, context)
    assert measured(model, context, reference).agreement == expected
    assert sum(seen) == 50


def test_a_model_that_was_edited_is_scored_afresh():
    model = copy.deepcopy(expert())
    context = context_for(model)
    before = measured(model, context)
    assert before.top1 == before.interval[1] == 1
    model.head.weight.data.zero_()
    after = measured(model, context)
    assert after.top1 < 0.3
    assert after.sparsity == 16 * 4 / (3 * 8 * 9 + 8 * 16 * 9 + 16 * 4)
    assert after.macs == measured(expert(), context).macs


def test_scoring_halves_its_batch_when_memory_runs_out():
    def ration(_, inputs):
        if len(inputs[0]) > 7:
            raise torch.OutOfMemoryError

    model = copy.deepcopy(expert())
    model.head.register_forward_pre_hook(ration)
    context = context_for(model)
    assert measured(model, context).loss == pytest.approx(measured(expert(), context).loss, 1e-5)
