"""Each option of training, seen through what it does to the weights or the series."""

import copy
import math

import pytest
import torch
from torch.nn import functional

from secateur.spec.errors import InvalidRequestError
from secateur.spec.training import Train
from secateur.train.optimizer import rate_factor
from secateur.train.plan import Hook, plan_training
from secateur.train.steps import fit
from tests.train.lab import classifier, context_for, expert, regions, run, same_weights, segmenter

# Every step sees all 128 images as they are, so plain torch can take the same steps.
WHOLE = {"batch_size": 128, "augment": False, "keep": "last", "warmup": 0, "schedule": "constant"}


def moved(before, after):
    start = before.state_dict()
    changed = [k for k, v in after.state_dict().items() if not torch.equal(v, start[k])]
    return {key.rpartition(".")[0] for key in changed}


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.8}),
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.999)}),
        ("adamw", torch.optim.AdamW, {"betas": (0.8, 0.999)}),
    ],
)
def test_the_loop_takes_the_steps_that_plain_torch_takes(name, kind, options):
    model = classifier(norm=False)
    context = context_for(model)
    shared = {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.1, "clip_grad_norm": 0.02}
    trained, _ = run(
        model, context, epochs=3, optimizer=name, label_smoothing=0.1, **shared, **WHOLE
    )

    plain = copy.deepcopy(model)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in plain.parameters()]
    optimizer = kind(groups, lr=0.01, **options)
    batch = next(context.feed.train.batches(128))
    images, labels = batch.main_input, batch.labels
    losses, norms = [], []
    for _ in range(3):
        optimizer.zero_grad()
        loss = functional.cross_entropy(plain(images), labels, label_smoothing=0.1)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.02).item())
        losses.append(loss.item())
        optimizer.step()
    assert same_weights(trained, plain, 1e-4)
    assert context.reporter.series("loss") == pytest.approx(losses, 1e-5)
    assert context.reporter.series("grad_norm") == pytest.approx(norms, 1e-3)
    assert min(norms) > 0.02


def test_accumulated_batches_make_the_step_of_one_large_batch():
    model = classifier(norm=False)
    options = {"epochs": 1, "optimizer": "sgd", "mixup": 0.5, "class_weights": (1, 2, 3, 9)}
    whole, _ = run(model, batch_size=32, **options)
    parts, result = run(model, batch_size=8, accumulate=4, **options)
    assert (result.iterations, result.batch_size, result.accumulate) == (4, 8, 4)
    assert same_weights(whole, parts, 1e-6)
    assert not same_weights(whole, model, 1e-3)


def test_schedules():
    def factors(**options):
        return [rate_factor(Train(**options), iteration, 8) for iteration in range(8)]

    falling = [(1 + math.cos(math.pi * i / 6)) / 2 for i in range(6)]
    assert factors(warmup=0.25) == pytest.approx([1 / 3, 2 / 3, *falling])
    assert factors(schedule="step", gamma=0.5) == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    with pytest.raises(InvalidRequestError, match='add "schedule": "step"'):
        Train.parse({"gamma": 0.5})


def test_layers_move_at_the_rate_of_the_last_pattern_that_matches():
    model = classifier(norm=False)
    options = {"epochs": 1, "optimizer": "sgd", "lr": 0.1, **WHOLE}
    plain, _ = run(model, **options)
    varied, _ = run(model, layer_lr={"*.0": 0.3, "stem": 0}, **options)
    for layer, factor in {"stem.0": 0, "body.0": 3, "head": 1}.items():
        start, one, other = (m.tensor(f"{layer}.weight") for m in (model, plain, varied))
        assert torch.allclose(other - start, factor * (one - start), atol=1e-7)


def test_frozen_layers_keep_their_weights_and_statistics():
    model = classifier()
    trained, _ = run(model, epochs=1, freeze={"through": "body.0"})
    assert moved(model, trained) == {"body.1", "head"}
    assert all(parameter.requires_grad for parameter in trained.parameters())


def test_layers_frozen_for_some_steps_move_from_the_next_one():
    model = classifier()
    context = context_for(model)
    run(
        model,
        context,
        epochs=3,
        freeze={"through": "body", "steps": 2},
        checkpoint_every=1,
        **WHOLE,
    )
    assert moved(model, context.reporter.checkpoints[2]) == {"head"}
    assert moved(model, context.reporter.checkpoints[3]) == set(model.layers())


def test_dropout_can_be_turned_off():
    plain, _ = run(classifier(), epochs=1)
    assert same_weights(run(classifier(dropout=0.5), epochs=1, dropout=False)[0], plain)
    assert not same_weights(run(classifier(dropout=0.5), epochs=1)[0], plain)


def test_a_subset_and_a_fraction_of_an_epoch():
    _, result = run(classifier(), images=43, batch_size=10, epochs=1.5)
    assert (result.images, result.iterations, result.epochs) == (43, 6, 1.5)


def test_class_weights_by_name_and_by_frequency():
    model = segmenter()
    context = context_for(model, regions())

    def weights(**options):
        unset = {"teacher": None, "teacher_weight": 0, "hook": Hook(), "damage": None}
        return plan_training(model, Train(**options), context, **unset).loss.task.class_weights

    masks = next(context.feed.train.batches(100)).labels
    shares = [(masks == label).sum() / (masks >= 0).sum() for label in range(4)]
    assert weights().tolist() == pytest.approx([1 / math.log(1.02 + s) for s in shares], 1e-5)
    assert weights(class_weights={"b": 5}).tolist() == [1, 5, 1, 1]
    assert weights(class_weights="none") is None


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_learns_and_leaves_float32_weights(precision):
    model, seen = classifier(), set()
    model.head.register_forward_hook(lambda m, _, output: seen.add((m.training, output.dtype)))
    trained, result = run(model, epochs=4, batch_size=32, lr=0.05, precision=precision)
    assert seen == {(True, getattr(torch, precision)), (False, torch.float32)}
    assert {parameter.dtype for parameter in trained.parameters()} == {torch.float32}
    assert result.kept.score > 0.7


def test_loss_scaling_skips_a_step_that_overflows():
    model = copy.deepcopy(expert())
    model.head.weight.data *= -20  # gradients that are beyond float16 at the first scale
    context = context_for(model)
    trained, result = run(model, context, epochs=2, precision="float16")
    assert 0 < len(context.reporter.series("grad_norm")) < result.iterations
    assert all(parameter.isfinite().all() for parameter in trained.parameters())


class Saboteur(Hook):
    def after_step(self, model, optimizer, done):
        if done > 0.3:
            model.head.weight.zero_()


def test_the_best_epoch_is_delivered_and_patience_stops_the_run():
    model = expert()
    context = context_for(model, source=classifier())  # no guide, so the score decides
    step = Train(epochs=10, batch_size=64, patience=4, checkpoint_every=1, lr=1e-6)
    best, result = fit(model, step, context, Saboteur())
    scores = context.reporter.series("holdout_score")
    assert scores[0] == scores[2] > scores[3]
    assert (result.stopped_early, result.epochs, result.kept.iteration) == (True, 5, 6)
    assert same_weights(best, context.reporter.checkpoints[6])

    last, result = fit(
        model, step.model_copy(update={"keep": "last"}), context_for(model), Saboteur()
    )
    assert result.chosen_by is None
    assert not last.head.weight.any()
