"""Matching the teacher's last feature map."""

import pytest
import torch

import secateur
from secateur.prune.resolution import lower_resolution
from secateur.spec.training import Distill
from secateur.train.hints import find_hint, last_map
from secateur.train.steps import distill
from tests.train.lab import classifier, colours, context_for, expert, segmenter


def hint_for(student, teacher, weight=20):
    context = context_for(student)
    return find_hint(student, teacher, weight, context.data.train, 0, context.device)


def features(model, images):
    return model.get_submodule("body.1")(seen_by(model, "body.1", images)).relu()


def seen_by(model, name, images):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        model(images)
    return seen[0]


@pytest.fixture(scope="module")
def pruned():
    step = {"type": "prune", "budget": {"params": 0.5}, "include": ["body"]}
    return secateur.run([step], model=expert(), dataset=colours()).model


@pytest.mark.parametrize(
    ("architecture", "shape"), [("cifar_resnet20", (2, 64, 8, 8)), ("lenet", (2, 16, 5, 5))]
)
def test_the_last_map_is_what_is_pooled_or_flattened(architecture, shape):
    model = secateur.load_model(architecture=architecture, input_size=(3, 32, 32))
    assert model.shapes[last_map(model)].shape == shape


def test_a_narrowed_map_is_matched_with_the_channels_that_were_kept():
    step = {"type": "prune", "budget": {"params": 0.5}, "include": ["body"]}
    student = secateur.run([step], model=expert()).model
    kept = student.origin.kept["body.0.weight"][0].nonzero()[:, 0]
    assert len(kept) < 16
    assert hint_for(student, expert()).columns.tolist() == kept.tolist()


def test_there_is_no_hint_from_a_stranger_a_segmenter_or_at_no_weight(pruned):
    assert hint_for(pruned, expert()) is not None
    assert hint_for(pruned, expert(), weight=0) is None
    stranger = classifier(seed=1)
    stranger.card = expert().card
    assert hint_for(stranger, expert()) is None
    assert find_hint(segmenter(), segmenter(), 20, None, 0, torch.device("cpu")) is None


@torch.no_grad()
def test_the_term_keeps_the_students_features_near_and_leaves_its_outputs_as_they_were(pruned):
    images = next(context_for(pruned).data.report.batches(50)).main_input
    goal = features(expert(), images)[:, hint_for(pruned, expert()).columns]
    errors = []
    for weight in (0, 20):
        step = {"type": "distill", "teacher": expert(), "lr": 0.02, "feature_weight": weight}
        student = secateur.run(
            [step | {"epochs": 4, "keep": "last"}], model=pruned, dataset=colours()
        ).model
        assert student(images).shape == (50, 4)
        errors.append((features(student, images) - goal).square().mean())
    assert errors[1] < errors[0] / 2


@torch.no_grad()
def test_a_resized_model_is_taught_by_its_source_though_their_weights_are_equal():
    small = lower_resolution(expert(), (6, 6))
    _, result = distill(small, Distill(steps=1), context_for(expert()))
    assert result.teacher == "input"


def test_a_student_with_fewer_pixels_learns_the_pooled_features_and_keeps_its_statistics():
    small = lower_resolution(expert(), (6, 6))
    hint, images = (
        hint_for(small, expert()),
        next(context_for(small).data.report.batches(50)).main_input,
    )
    assert hint.pooled
    step = {"type": "distill", "teacher": expert(), "epochs": 8, "keep": "last"}
    taught = secateur.run([step], model=small, dataset=colours()).model
    assert torch.equal(taught.tensor("body.1.running_var"), small.tensor("body.1.running_var"))
    goal = seen_by(expert(), "head", images)
    before, after = (hint.gain * seen_by(each, "head", images) - goal for each in (small, taught))
    assert after.square().mean() < before.square().mean()
