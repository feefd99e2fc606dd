import numpy as np
import pytest
import torch

import secateur
from secateur.data.feed import Feed
from secateur.evaluation.paired import set_aside
from secateur.pipeline import conclusion
from secateur.spec.errors import BudgetError, InvalidRequestError
from secateur.spec.events import Progress
from secateur.tasks.classification import paired_interval
from tests.speed.rig import run, trained
from tests.train.lab import colours, pictures, regions, segmenter

QUICK = {"epochs": 1, "images": 64}
NO_RANKS = ["resolution", "blocks", "channels"]


def two_splits(test=200):
    (x_train, y_train), (x_test, y_test) = pictures(128, 0), pictures(test, 5)
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    return secateur.load_dataset(arrays)


def test_a_drop_is_judged_on_images_that_neither_train_nor_report():
    feed = Feed(two_splits(), trained().card)
    unseen = set_aside(feed)
    assert unseen.samples is feed.report.samples is not feed.train.samples
    assert sorted([*unseen.indices, *feed.report.indices]) == list(range(200))
    assert unseen.class_counts().tolist() == [25] * 4

    feed = Feed(colours(), trained().card)
    assert (set_aside(feed).name, feed.report.name, len(feed.report)) == ("val", "test", 50)


def test_the_paired_interval_covers_the_true_drop():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        fate = random.choice(4, 300, p=[0.85, 0.03, 0.01, 0.11])  # kept, lost, gained, never right
        before, after = (np.isin(fate, right) for right in ([0, 1], [0, 2]))
        low, high = paired_interval(before, after, 0.95)
        covered.append(low <= 0.02 <= high)
    assert 0.92 < np.mean(covered) < 0.99


def test_max_drop_gives_the_fastest_candidate_within_it(chip, tmp_path):
    result = run("compress", trained(), two_splits(), max_drop=0.02, **QUICK)
    step = result.steps[0]
    # The margin for luck takes half of the limit at most.
    assert step.chosen.drop <= 0.02
    assert step.chosen.speedup >= max(c.speedup for c in step.tried if c.drop <= 0.01)
    assert {"prune", "quantize"} <= set(step.chosen.recipe) and step.chosen.speedup > 6
    assert result.speed.speedup == pytest.approx(step.chosen.speedup)
    assert (step.images, result.before.images, result.after.images) == (100, 100, 100)
    assert step.split != result.after.split == result.before.split
    assert result.after.top1 > result.before.top1 - 0.06

    for point, model in zip(step.frontier, result.models, strict=True):
        assert chip.share(model, trained()) == pytest.approx(1 / point.speedup)
        assert point.interval[0] <= point.drop <= point.interval[1]
    assert result.models[-1].save(tmp_path / "last.int8.onnx").exists()


def test_confidence_holds_the_bound_and_warns_of_few_images(chip):
    result = run("compress", trained(), colours(), max_drop=0.01, confidence=0.95, **QUICK)
    assert result.steps[0].chosen.recipe == () and result.after.macs == result.before.macs
    assert any("32 samples of val are too few" in note for note in result.notes)
    assert any("the model is unchanged" in note for note in result.notes)


@pytest.mark.parametrize("speedup", [0.8, 1.02])
def test_int8_is_left_out_where_it_is_hardly_faster(chip, speedup):
    chip.int8_speedup = speedup
    result = run("compress", trained(), colours(), max_drop=0.05, cuts=NO_RANKS, **QUICK)
    assert result.model.int8 is None and "prune" in result.steps[0].chosen.recipe


def test_int8_alone_is_the_truest_way_to_a_mild_latency_budget(chip):
    chip.int8_speedup = 5
    step = run("compress", trained(), colours(), budget={"latency": 0.25}, **QUICK).steps[0]
    assert step.chosen.recipe == ("quantize",) and step.savings == {"int8": 1}
    assert step.tried[1] == step.chosen and len(step.tried) > 2
    assert all(step.chosen.divergence < other.divergence for other in step.tried[2:])


@pytest.mark.parametrize("budget", [{"latency": 0.15}, {"macs": 0.2, "params": 0.3}])
def test_a_budget_holds_whatever_is_chosen(chip, budget):
    result = run("compress", trained(), colours(), budget=budget, **QUICK)
    for unit, most in budget.items():
        field = "latency_ms" if unit == "latency" else unit
        assert getattr(result.after, field) <= most * getattr(result.before, field)
    tried = {name for candidate in result.steps[0].tried for name in candidate.recipe}
    assert tried >= {"prune", "distill"} and result.after.agreement > 0.9
    assert ("quantize" in tried) == ("latency" in budget)
    assert {*result.steps[0].savings, *result.steps[0].unused} >= {"channels", "ranks", "blocks"}


def test_when_time_is_up_there_is_still_a_sound_model(chip):
    for budget in ({"macs": 0.5}, {"params": 0.5}):
        result = run("compress", trained(), colours(), budget=budget, minutes=1e-6)
        ((unit, share),) = budget.items()
        assert getattr(result.after, unit) <= share * getattr(result.before, unit)
        assert result.after.top1 >= run("prune", trained(), colours(), budget=budget).after.top1
        assert any("ran over" in note for note in result.notes)
    result = run("compress", trained(), colours(), max_drop=0.1, minutes=1e-6)
    assert result.steps[0].chosen.recipe == ("quantize",)
    assert any("cut short" in note for note in result.notes)


def test_the_plain_prune_is_a_trial_to_the_last_bit(chip):
    result = run("compress", trained(), colours(), budget={"params": 0.5}, minutes=1e-6)
    plain = run("prune", trained(), colours(), budget={"params": 0.5})
    assert result.outcome.plan == plain.outcome.plan
    torch.testing.assert_close(result.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


def test_a_segmenter_is_judged_by_its_miou(chip):
    chip.lanes = 1
    steps = [
        {"type": "train", "epochs": 4, "lr": 0.05},
        {"type": "compress", "max_drop": 0.05, **QUICK},
    ]
    dense = secateur.run(steps[:1], model=segmenter(), dataset=regions()).model
    step = secateur.run(steps[1:], model=dense, dataset=regions()).steps[0]
    assert step.tried[0].score == pytest.approx(
        run("evaluate", dense, regions(), split="val").after.miou
    )
    assert step.chosen.drop <= 0.05 and step.chosen.speedup > 2


def test_without_labels_the_drop_is_disagreement(chip):
    options = {"max_drop": 0.05, "int8": False, "cuts": NO_RANKS, **QUICK}
    step = run("compress", trained(), colours(labelled=False), **options).steps[0]
    assert step.tried[0].score == 1 and step.chosen.score >= 0.95 and step.chosen.speedup > 1.5


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ([{}], InvalidRequestError, "give either"),
        ([{"max_drop": 2}], InvalidRequestError, "write 0.02 for 2 points"),
        (
            [{"budget": {"macs": 0.5}, "confidence": 0.9}],
            InvalidRequestError,
            "applies to max_drop",
        ),
        ([{"max_drop": 0.01}] * 2, InvalidRequestError, "must be the last step"),
        ([{"budget": {"latency": 0.001}}], BudgetError, "closest model has latency"),
    ],
)
def test_bad_requests_are_refused(chip, steps, error, message):
    with pytest.raises(error, match=message):
        secateur.run([{"type": "compress", **s} for s in steps], model=trained(), dataset=colours())


@pytest.mark.parametrize(
    ("budget", "rounded"), [({"size": 0.22}, True), ({"latency": 0.15}, False)]
)
def test_rounding_is_simulated_where_it_does_the_harm(chip, budget, rounded):
    """The size takes four bits and no cut; the latency takes int8 and a deep cut."""
    goal = {"budget": budget, "cuts": ["resolution"]}
    step = run("compress", trained(), colours(), **goal, **QUICK).steps[0]
    assert any("during" in candidate.plan[-1] for candidate in step.tried[1:]) == rounded
    assert any(c.recipe[-2:] == ("distill", "quantize") for c in step.tried) != rounded
    assert step.chosen.divergence == min(c.divergence for c in step.tried[1:])


def test_a_budget_that_the_last_timing_misses_leads_the_verdict(chip, monkeypatch):
    chip.int8_speedup, real = 5, conclusion.measure_speed
    goal = {"budget": {"latency": 0.25}, "cuts": ["resolution"], "epochs": 0}
    assert "budget" not in run("compress", trained(), colours(), **goal).verdict

    def under_load(job, model, context):
        chip.int8_speedup = 2.5
        context.bench.compare(context.source, model, "latency")
        return real(job, model, context)

    monkeypatch.setattr(conclusion, "measure_speed", under_load)
    verdict = run("compress", trained(), colours(), **goal).verdict
    assert "The budget of 0.25 of the latency held" in verdict and "gave 0.40" in verdict


def test_a_distilled_model_is_not_lost_to_a_second_reading(chip, monkeypatch):
    cost = chip.cost

    def load_the_machine(event):
        if isinstance(event, Progress) and event.phase == "training":
            monkeypatch.setattr(chip, "cost", lambda *given: cost(*given) + 0.2 * cost(trained()))

    options = QUICK | {"cuts": ["channels"], "int8": False, "job": {"on_event": load_the_machine}}
    (step,) = run("compress", trained(), colours(), budget={"latency": 0.5}, **options).steps
    assert step.tried[-1].recipe == ("prune", "distill")


def test_a_recovery_keeps_to_the_epochs_and_is_delivered_where_it_helps(chip):
    options = {"budget": {"macs": 0.008}, "cuts": ["channels"], "int8": False, "epochs": 12}
    (step,) = run("compress", trained(), colours(), images=16, **options).steps
    cut, recovery = step.chosen.plan
    assert 11 < recovery["steps"] * recovery["batch_size"] / recovery["images"] <= 12
    (start,) = (candidate for candidate in step.tried if candidate.plan == [cut])
    assert step.chosen.divergence < 0.8 * start.divergence


def test_a_model_that_the_reports_samples_reject_gives_way_to_a_safer_one(chip):
    """The validation images are easy, and the test images faint."""
    (x, y), (easy, labels) = pictures(128, 0), pictures(400, 5)
    faint = ((easy - easy.mean()) / 6 + easy.mean()).astype(easy.dtype)
    arrays = {"x_train": x, "y_train": y, "x_val": easy, "y_val": labels, "x_test": faint}
    data = secateur.load_dataset(arrays | {"y_test": labels})
    options = {"max_drop": 0.01, "cuts": ["channels"], "int8": False, "images": 32, "epochs": 0}
    result = run("compress", trained(), data, **options)
    (step,) = result.steps
    assert any("were used to reject it" in note for note in result.notes)
    assert step.chosen.speedup < max(c.speedup for c in step.tried if c.drop <= 0)
    assert result.after.drop_interval[0] <= 0.01
