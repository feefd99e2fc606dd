"""The defaults of `train` and `distill`, their teachers, and what is refused beforehand."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.evaluation.measures import evaluate
from secateur.evaluation.teacher import Teacher
from secateur.pipeline.preflight import preflight
from secateur.spec.errors import InvalidRequestError, MismatchError
from secateur.spec.evaluation import Evaluate
from secateur.spec.jobs import Job
from secateur.spec.models import Card
from secateur.tasks.class_scores import class_columns
from tests.train.lab import (
    classifier,
    colours,
    context_for,
    distil,
    expert,
    regions,
    run,
    same_weights,
    segmenter,
)


def scores(model, dataset=None):
    return evaluate(model, Evaluate(), context_for(model, dataset))[1]


def variant(model, **card):
    changed = copy.deepcopy(model)
    changed.card = model.card.model_copy(update=card)
    return changed


def damaged():
    model = copy.deepcopy(expert())
    model.tensor("body.0.weight").data[:10] = 0
    return model


@pytest.mark.parametrize("norm", [True, False])
def test_by_default_a_random_net_is_trained_from_the_start(norm):
    trained, result = run(classifier(norm=norm))
    assert (result.epochs, result.chosen_by, trained.card.weights) == (20, "score", "derived")
    assert scores(trained).top1 > 0.9


def test_by_default_a_trained_net_is_tuned_gently():
    tuned, result = run(expert())
    assert result.lr <= run(classifier(), epochs=0.1)[1].lr / 10
    assert scores(tuned).top1 >= scores(expert()).top1 - 0.02
    assert not same_weights(tuned, expert())


def test_slow_batch_norm_statistics_keep_up_with_a_short_run():
    model = classifier()
    for name in ("stem.1", "body.1"):
        model.get_submodule(name).momentum = 0.001
    trained, _ = run(model, epochs=4)
    assert scores(trained).top1 > 0.9
    assert trained.get_submodule("stem.1").momentum == 0.001


def test_by_default_a_segmenter_learns():
    model = segmenter()
    trained, _ = run(model, context_for(model, regions()), epochs=10, lr=0.02)
    assert scores(trained, regions()).miou > 0.85


@pytest.mark.parametrize("loss", ["kl", "mse"])
def test_a_random_student_learns_from_a_teacher_without_labels(loss):
    student = classifier(seed=1)
    context = context_for(student, colours(labelled=False), teachers={"t": expert()})
    trained, result = distil(student, context, teacher="t", loss=loss, epochs=6, lr=0.02)
    assert (result.teacher_weight, result.chosen_by, result.kept.score) == (1, "divergence", None)
    assert result.kept.divergence == min(context.reporter.series("holdout_divergence"))
    assert scores(trained).top1 > 0.9


def test_at_a_weight_of_zero_the_teacher_is_never_run():
    teacher, student = copy.deepcopy(expert()), classifier()
    teacher.register_forward_hook(lambda *_: pytest.fail("the teacher ran"))
    context = context_for(student, teachers={"t": teacher})
    trained, _ = distil(student, context, teacher="t", teacher_weight=0, epochs=1)
    assert same_weights(trained, run(student, epochs=1)[0])


@pytest.mark.parametrize(
    ("source", "ancestor", "name"),
    [
        (expert, lambda: None, "input"),  # pruned and distilled in one job
        (damaged, expert, "ancestor"),  # in two jobs
        (classifier, expert, "ancestor"),  # trained, pruned and distilled in one
        (damaged, lambda: classifier(7), "itself"),
    ],
)
def test_the_default_teacher_is_one_that_knows_more(source, ancestor, name):
    context = context_for(damaged(), source=source(), ancestor=ancestor())
    _, result = distil(damaged(), context, epochs=1)
    assert result.teacher == name
    assert any("its own teacher" in note for note in context.reporter.warnings) == (
        name == "itself"
    )


def test_a_compressed_model_is_judged_by_its_divergence_where_the_holdout_is_too_easy():
    _, result = run(damaged(), context_for(damaged(), source=expert()), epochs=1)
    assert (result.chosen_by, result.teacher) == ("divergence", None)
    assert result.kept.divergence < result.start.divergence


def test_a_teacher_sees_its_own_size_and_normalisation_and_answers_in_the_students_order():
    student = classifier(3, classes=["c", "a", "b"], mean=[0.5] * 3, std=[0.25] * 3)
    teacher = classifier(
        5, side=16, classes=list("abcd"), class_offset=1, mean=[0.1] * 3, std=[2] * 3
    )
    pixels = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    larger = functional.interpolate(pixels, (16, 16), mode="bilinear")
    expected = teacher((larger - 0.1) / 2)[:, [3, 1, 2]]
    taught = Teacher(teacher.train(), student.card, torch.device("cpu"))(
        Batch(((pixels - 0.5) / 0.25,))
    )
    assert torch.allclose(taught, expected, atol=1e-6)


def test_a_thousand_output_teacher_serves_a_student_with_a_background():
    def card(outputs, offset):
        return Card(
            input_size=(3,), task="classification", num_classes=outputs, class_offset=offset
        )

    assert class_columns(card(1000, 0), card(1001, 1)) == list(range(1000))
    assert class_columns(card(1001, 1), card(1000, 0)) == list(range(1, 1001))


def check(model, *steps, dataset=None, **teachers):
    context = context_for(model, dataset, teachers=teachers)
    bound = variant(model, **dict(context.data.card))  # as a job binds it to its data
    preflight(Job.parse({"steps": steps}), replace(context, source=bound))


PRUNE = {"type": "prune", "budget": {"macs": 0.5}}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "train", "layer_lr": {"heed": 0.1}}, "layer_lr: 'heed' matches no layer.*'head'"),
        ({"type": "train", "freeze": {"through": "x"}}, "freeze.through: 'x' matches no layer"),
        ({"type": "train", "freeze": {"through": "head"}}, "nothing to train"),
        ({"type": "train", "class_weights": [1, 2]}, "each of the model's 4 classes"),
        ({"type": "train", "class_weights": {"cat": 2}}, "no class is called 'cat'"),
        ({"type": "distill", "teacher": "nobody"}, "no model called 'nobody'"),
        ({"type": "mask", "exclude": ["x"]}, "exclude: 'x' matches no layer"),
        ({"type": "mask", "during": {"type": "train", "layer_lr": {"x": 1}}}, "matches no layer"),
        ({"type": "evaluate", "split": "tests2"}, "no split 'tests2'"),
    ],
)
def test_a_later_steps_mistake_is_refused_before_the_first(step, message):
    with pytest.raises(InvalidRequestError, match=rf"steps\[1\].*{message}"):
        check(expert(), PRUNE, step)


@pytest.mark.parametrize("step", [{"type": "train"}, {"type": "distill", "teacher_weight": 0.5}])
def test_what_needs_labels_is_refused_without(step):
    with pytest.raises(InvalidRequestError, match="no labels"):
        check(expert(), step, dataset=colours(labelled=False))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda: classifier(5), "5 classes and the student has 4"),
        (lambda: variant(expert(), classes=("0", "1", "2", "cat")), "other classes.*'3'"),
        (segmenter, "same task"),
        (lambda: variant(expert(), classes=("1", "2", "3", "0")), "teacher 't' scores at chance"),
    ],
)
def test_a_teacher_that_cannot_teach_this_is_refused(teacher, message):
    with pytest.raises(MismatchError, match=message):
        check(classifier(), {"type": "distill", "teacher": "t"}, t=teacher())


@pytest.mark.parametrize(
    "mistake", [{"classes": ("1", "2", "3", "0")}, {"mean": (9, -9, 9), "std": (1, 1, 1)}]
)
def test_given_weights_at_chance_stop_compression_but_not_training_or_scoring(mistake):
    model = variant(expert(), weights="given", **mistake)
    for step in (PRUNE, {"type": "mask", "sparsity": 0.5}, {"type": "distill"}):
        with pytest.raises(MismatchError, match=r"at chance.*normalisation.*class order"):
            check(model, {"type": "evaluate"}, step)
    check(model, {"type": "evaluate"}, {"type": "train"}, PRUNE)
    check(model, {"type": "distill", "teacher": "t"}, t=expert())
    check(variant(model, weights="derived"), PRUNE)
    check(variant(expert(), weights="given"), PRUNE)


def test_random_weights_may_be_pruned_but_teach_nothing():
    model = variant(classifier(), weights="random")
    check(model, PRUNE)
    check(model, {"type": "train"}, PRUNE, {"type": "distill"})
    with pytest.raises(InvalidRequestError, match="weights are random"):
        check(model, PRUNE, {"type": "distill"})
