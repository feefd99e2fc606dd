import math

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax
from sklearn.metrics import log_loss, mean_squared_error
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.feed import IGNORE
from secateur.spec.models import Card
from secateur.tasks.classification import Classification
from secateur.tasks.segmentation import Segmentation
from secateur.train.losses import JointLoss, MixedBatch

random = torch.Generator().manual_seed(0)
LOGITS, TAUGHT = torch.randn(2, 7, 5, generator=random) * 3
LABELS = torch.tensor([0, 4, 2, 2, 1, 3, 0])
WEIGHTS = torch.tensor([0.5, 2.0, 1.0, 3.0, 0.1])


def joint(teacher_weight=0.0, teacher_term="kl", temperature=1.0, task=Classification, **options):
    card = Card(input_size=(1,), task=task.__name__.lower())
    return JointLoss(task(card, teacher_term, temperature, **options), teacher_weight)


def value(loss, logits, labels, taught=None, mix=1.0):
    mixed = MixedBatch.of(Batch((torch.zeros(len(logits), 1),), labels), mix)
    return loss.combine(loss.sums(logits, taught, mixed) / loss.totals(mixed).clamp(1e-9)).item()


def test_the_joint_loss_worked_by_hand():
    # At T = 2 the student says (1/2, 1/2) and the teacher (3/4, 1/4).
    student, teacher = torch.zeros(1, 2), torch.tensor([[2 * math.log(3), 0]])
    kl = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    loss = joint(teacher_weight=0.9, temperature=2)
    expected = 0.9 * 4 * kl + 0.1 * math.log(2)
    assert value(loss, student, torch.tensor([0]), teacher) == pytest.approx(expected)


def test_weighted_cross_entropy_is_scikit_learns():
    expected = log_loss(LABELS, softmax(LOGITS.numpy(), 1), sample_weight=WEIGHTS[LABELS])
    assert value(joint(class_weights=WEIGHTS), LOGITS, LABELS) == pytest.approx(expected)


def test_label_smoothing_follows_torch_with_class_weights_too():
    expected = functional.cross_entropy(LOGITS, LABELS, WEIGHTS, label_smoothing=0.2).item()
    loss = joint(class_weights=WEIGHTS, label_smoothing=0.2)
    assert value(loss, LOGITS, LABELS) == pytest.approx(expected)


@pytest.mark.parametrize("labels", [LABELS, None])
def test_the_teacher_terms_need_no_labels(labels):
    kl = rel_entr(softmax(TAUGHT.numpy() / 4, 1), softmax(LOGITS.numpy() / 4, 1)).sum(1).mean()
    assert value(joint(1, "kl", 4), LOGITS, labels, TAUGHT) == pytest.approx(16 * kl, 1e-5)
    mse = mean_squared_error(TAUGHT, LOGITS)
    assert value(joint(1, "mse", 4), LOGITS, labels, TAUGHT) == pytest.approx(mse)


def test_mixup_blends_images_and_cross_entropies_by_the_same_share():
    mixed = MixedBatch.of(Batch((torch.tensor([[0.0], [10.0]]),), torch.tensor([0, 1])), mix=0.7)
    assert mixed.batch.main_input.flatten().tolist() == pytest.approx([3, 7])
    logits = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
    own, other = -math.log(0.8 * 0.6) / 2, -math.log(0.2 * 0.4) / 2
    loss = value(joint(), logits, torch.tensor([0, 1]), mix=0.7)
    assert loss == pytest.approx(0.7 * own + 0.3 * other)


def test_a_segmentation_loss_is_that_of_its_counted_pixels_at_any_resolution():
    loss = joint(0.5, "kl", 2, class_weights=WEIGHTS)
    labels = LABELS.clone()
    labels[[1, 5]] = IGNORE
    counted = labels != IGNORE
    expected = value(loss, LOGITS[counted], labels[counted], TAUGHT[counted])
    loss = joint(0.5, "kl", 2, Segmentation, class_weights=WEIGHTS)
    for rows in (1, 6):
        logits, taught = (x.T[None, :, None].expand(1, 5, rows, 7) for x in (LOGITS, TAUGHT))
        assert value(loss, logits, labels.expand(1, rows, 7), taught) == pytest.approx(expected)


def test_a_batch_of_ignored_pixels_has_a_loss_of_zero():
    logits, loss = torch.ones(2, 3, 4, 4), joint(0.5, task=Segmentation)
    assert value(loss, logits, torch.full((2, 4, 4), IGNORE), -logits) == 0


@pytest.mark.parametrize("count", [2, 3, 7, 20])
def test_uneven_parts_add_up_to_the_whole_batch(count):
    loss = joint(class_weights=WEIGHTS)
    mixed = MixedBatch.of(Batch((LOGITS,), LABELS), mix=0.3)
    parts = sum(loss.sums(part.batch.main_input, None, part) for part in mixed.parts(count))
    assert np.allclose(parts, loss.sums(mixed.batch.main_input, None, mixed))
