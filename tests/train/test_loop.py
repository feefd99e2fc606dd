"""What the loop promises: repeatable, resumable, and safe when things go wrong."""

import copy
import json

import numpy as np
import psutil
import pytest
import torch

from secateur.data.loading import load_dataset
from secateur.spec.errors import DivergedError, InvalidRequestError
from secateur.train import tuning
from secateur.train.learner import Mode
from tests.train.lab import (
    Diary,
    Interrupted,
    classifier,
    context_for,
    distil,
    expert,
    pictures,
    ration,
    regions,
    run,
    same_weights,
    segmenter,
)

EVERYTHING = {
    "epochs": 2.5,
    "batch_size": 12,
    "mixup": 0.4,
    "freeze": {"through": "stem", "steps": 7},
}


def timeless(points):
    return {i: {k: v for k, v in p.items() if k != "images_per_second"} for i, p in points.items()}


def test_a_seed_repeats_its_result_and_the_caller_is_not_disturbed():
    model = classifier(dropout=0.3)
    original, state = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        first, _ = run(model, **EVERYTHING)
    assert torch.equal(torch.get_rng_state(), state)
    assert same_weights(model, original)
    assert not first.training

    torch.rand(1)
    assert same_weights(run(model, **EVERYTHING)[0], first)
    assert not same_weights(run(model, context_for(model, seed=2**32 - 1), **EVERYTHING)[0], first)


@pytest.mark.parametrize("stop_at", [3, 10, 17, 25], ids=["frozen", "epoch", "mid-epoch", "last"])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_resumed_run_ends_as_an_unbroken_one(stop_at, precision):
    model = classifier(dropout=0.3)

    def attempt(diary):
        context = context_for(model, reporter=diary, teachers={"t": expert()})
        return distil(model, context, teacher="t", precision=precision, **EVERYTHING)

    whole, expected = attempt(unbroken := Diary())
    with pytest.raises(Interrupted):
        attempt(first := Diary(stop_at))
    resumed, result = attempt(second := Diary(saved=first.saved))

    assert same_weights(resumed, whole)
    assert result == expected
    assert [*first.points, *second.points] == list(range(1, 26))
    assert timeless(first.points | second.points) == timeless(unbroken.points)


def test_a_resumed_run_keeps_its_mode_and_the_values_that_await_their_point(monkeypatch):
    monkeypatch.setattr("secateur.train.series._POINTS", 2)
    monkeypatch.setattr(
        "secateur.train.settling.choose_mode", lambda *_: Mode("channels_last", "bfloat16")
    )
    model = classifier()
    whole, _ = run(model, context_for(model, reporter=(unbroken := Diary())), epochs=1)
    with pytest.raises(Interrupted):
        run(model, context_for(model, reporter=(first := Diary(stop_at=11))), epochs=1)
    monkeypatch.setattr("secateur.train.settling.choose_mode", lambda *_: Mode())
    resumed, _ = run(
        model, context_for(model, reporter=(second := Diary(saved=first.saved))), epochs=1
    )
    assert same_weights(resumed, whole)
    assert timeless(second.points) == {16: timeless(unbroken.points)[16]}


def test_the_series_and_the_progress():
    model = classifier()
    context = context_for(model, teachers={"t": expert()})
    distil(model, context, teacher="t", epochs=2, batch_size=32, lr=0.01, checkpoint_every=0.5)
    diary = context.reporter
    each_step = {
        "loss",
        "label_loss",
        "teacher_loss",
        "lr",
        "grad_norm",
        "images_per_second",
        "epoch",
    }
    holdout = {f"holdout_{name}" for name in ("score", "loss", "divergence", "agreement")}
    assert [set(point) for point in diary.points.values()] == (
        [each_step] * 3 + [each_step | holdout]
    ) * 2
    first = diary.points[1]
    assert first["loss"] == pytest.approx(0.9 * first["teacher_loss"] + 0.1 * first["label_loss"])
    assert (first["lr"], first["epoch"]) == (0.01, 0.25)
    assert diary.fractions == sorted(diary.fractions) and diary.fractions[-1] == 1
    assert list(diary.checkpoints) == [2, 4, 6, 8]


def test_the_report_split_steers_nothing():
    (images, labels), (test, answers) = pictures(96, 0), pictures(20, 1)
    outcomes = []
    for shift in (0, 1):
        arrays = {"x_train": images, "y_train": labels, "x_test": np.roll(test, shift, -1)}
        dataset = load_dataset(arrays | {"y_test": (answers + shift) % 4})
        outcomes.append(run(classifier(), context_for(classifier(), dataset), epochs=2, patience=1))
    assert same_weights(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


def test_running_out_of_memory_halves_the_batch_and_takes_the_same_steps():
    options = {"epochs": 1, "batch_size": 32, "optimizer": "sgd"}
    model = ration(classifier(norm=False), 9)
    context = context_for(model)
    trained, result = run(model, context, **options)
    assert (result.batch_size, result.accumulate) == (8, 4)
    assert same_weights(trained, run(classifier(norm=False), **options)[0], 1e-6)
    assert ["in 4 passes" in warning for warning in context.reporter.warnings] == [True]


def test_a_batch_too_small_for_batch_norm_is_a_clear_error():
    with pytest.raises(InvalidRequestError, match="at least 2"):
        run(classifier(side=1), epochs=1, batch_size=1)


def test_too_little_memory_for_one_image_is_a_clear_error():
    with pytest.raises(InvalidRequestError, match="even one image"):
        run(ration(classifier(), 0), epochs=1)


@pytest.mark.parametrize("checkpoint_every", [None, 0.01])
def test_a_loss_that_is_not_finite_names_the_step_and_leaves_good_weights(checkpoint_every):
    model = classifier(norm=False)
    context = context_for(model)
    with pytest.raises(
        DivergedError, match=r"not finite at optimiser step \d+ of 16 in `train`.*lr"
    ):
        run(model, context, epochs=1, optimizer="sgd", lr=1e9, checkpoint_every=checkpoint_every)
    kept = context.reporter.checkpoints
    assert kept[max(kept)](model.example()).isfinite().all()
    assert np.isfinite([list(point.values()) for point in context.reporter.points.values()]).all()


def test_weights_ruined_by_the_very_last_step_are_not_delivered():
    with pytest.raises(DivergedError, match="step 1 of 1"):
        run(classifier(norm=False), epochs=1, batch_size=128, lr=1e25)


def test_the_fastest_mode_is_chosen_once_and_then_remembered(monkeypatch, cache_folder):
    def layout(fast, model):
        monkeypatch.setattr(tuning, "_time", lambda learner, _: 2 - (learner.mode.layout == fast))
        _, result = run(model, epochs=2)
        assert result.precision == "float32"  # no faster, so the plainer one wins
        return result.layout

    assert layout("channels_last", classifier()) == "channels_last"
    assert layout("contiguous", classifier(seed=1)) == "channels_last"
    (stored,) = (cache_folder / "modes").iterdir()
    assert json.loads(stored.read_text()) == {"layout": "channels_last", "precision": "float32"}
    assert layout("contiguous", classifier(norm=False)) == "contiguous"


def with_faulty_bfloat16(factor):
    """A model whose gradient is wrong in bfloat16, although its loss is right."""

    def spoil(module, inputs, output):
        if output.dtype == torch.bfloat16 and output.requires_grad:
            output.register_hook(lambda gradient: gradient * factor)

    model = classifier(norm=False)
    model.head.register_forward_hook(spoil)
    return model


@pytest.mark.parametrize(("factor", "chosen"), [(1, True), (100, False), (float("nan"), False)])
def test_a_fast_mode_with_a_wrong_gradient_is_not_chosen(monkeypatch, factor, chosen):
    modes = [Mode(), Mode("channels_last", "bfloat16")]
    monkeypatch.setattr(tuning, "_candidates", lambda *_: modes)
    monkeypatch.setattr(tuning, "_time", lambda learner, _: 2 - modes.index(learner.mode))
    _, result = run(with_faulty_bfloat16(factor), epochs=2)
    assert Mode(result.layout, result.precision) == modes[chosen]


def test_a_step_that_fails_in_bfloat16_is_taken_again_in_float32():
    model = with_faulty_bfloat16(float("nan"))
    context = context_for(model)
    trained, result = run(model, context, epochs=1, precision="bfloat16")
    assert result.precision == "float32"
    assert same_weights(trained, run(model, epochs=1, precision="float32")[0])
    assert ["went on in float32" in warning for warning in context.reporter.warnings] == [True]


def test_timing_leaves_no_trace_in_the_weights():
    model = classifier(dropout=0.3)
    assert same_weights(run(model, epochs=2)[0], run(model, epochs=2)[0])


def test_training_needs_no_cache(cache_folder):
    cache_folder.write_text("not a folder")
    assert run(classifier(), epochs=2)[1].iterations == 32


def test_two_processes_short_of_memory_take_the_steps_that_one_takes():
    model = classifier(norm=False)
    options = {"epochs": 1.5, "batch_size": 9, "accumulate": 3, "optimizer": "sgd", "teacher": "t"}
    options |= {"class_weights": (1, 2, 3, 9), "freeze": {"through": "stem", "steps": 2}}
    contexts = [context_for(model, devices=count, teachers={"t": expert()}) for count in (1, 2)]
    children = set(psutil.Process().children())
    one, _ = distil(model, contexts[0], **options)
    two, _ = distil(ration(classifier(norm=False), 3), contexts[1], **options)

    assert same_weights(one, two, 1e-6)
    assert not same_weights(one, model, 1e-3)
    losses = [context.reporter.series("loss") for context in contexts]
    assert losses[1] == pytest.approx(losses[0], 1e-5)
    assert set(psutil.Process().children()) <= children
    assert "in 6 passes" in contexts[1].reporter.warnings[0]
    assert not torch.distributed.is_initialized()


def test_two_processes_resume_exactly():
    model = segmenter()

    def attempt(diary):
        return run(model, context_for(model, regions(), devices=2, reporter=diary), epochs=2)[0]

    children = set(psutil.Process().children())
    with pytest.raises(Interrupted):
        attempt(first := Diary(stop_at=5))
    assert set(psutil.Process().children()) <= children
    assert same_weights(attempt(Diary(saved=first.saved)), attempt(Diary()))
