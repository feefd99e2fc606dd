import pytest

import secateur
from secateur.pipeline import execute
from secateur.spec.errors import BudgetError, InvalidRequestError
from secateur.spec.events import Point, Snapshot
from secateur.spec.jobs import Job
from tests.speed.rig import run, trained
from tests.train.lab import colours, regions, same_weights, segmenter

ECC = {"method": "ecc", "epochs": 3, "during": {"batch_size": 16, "precision": "float32"}}


def test_training_itself_reaches_the_budget_and_the_cut_is_real(chip):
    events = []
    result = run(
        "prune", trained(), colours(), budget={"macs": 0.4}, **ECC, job={"on_event": events.append}
    )
    step, points = result.steps[0], [e.values for e in events if isinstance(e, Point)]
    assert 0.36 < result.after.macs / result.before.macs <= 0.4 and not result.model.masks
    assert result.after.agreement > 0.95 and step.training.iterations == 24
    assert points[0]["cost"] > 0.9 and points[-1]["cost"] == step.remaining["macs"]
    assert points[-1]["width/tail.1.0"] == result.model.tensor("tail.1.0.weight").shape[0]
    assert points[-1]["budget_multiplier"] > 0 and points[-1]["cap_multiplier"] > 0


def test_the_caps_fall_where_the_columns_are_weak(chip):
    model = secateur.run([{"type": "analyze"}], model=trained()).model
    model.tensor("tail.2.0.weight").data[:, 8:] *= 1e-3
    options = ECC | {"during": ECC["during"] | {"lr": 1e-4}}  # or they would soon grow strong
    step = run("prune", model, colours(), budget={"params": 0.6}, **options).steps[0]
    widths = {width.layer: width.after for width in step.widths}
    assert widths["tail.1.0"] <= 16 and widths["stem.0"] >= 28


def test_a_measured_budget_with_aligned_widths(chip):
    result = run("prune", trained(), colours(), budget={"latency": 0.6, "params": 0.7}, **ECC)
    assert 0.4 < chip.share(result.model, trained()) <= 0.6
    assert all(width.after % 8 == 0 for width in result.steps[0].widths if width.layer != "head")


def test_a_segmenter_within_a_single_step_of_training(chip):
    steps = [
        {"type": "train", "epochs": 4, "lr": 0.05},
        {"type": "prune", "method": "ecc", "budget": {"macs": 0.65}, "epochs": 0.01},
    ]
    result = secateur.run(steps, model=segmenter(), dataset=regions())
    assert result.steps[1].remaining["macs"] == 5 / 8 and result.after.miou > 0.5


def test_a_resumed_run_ends_with_the_same_model(chip, tmp_path):
    def keep(event):
        if isinstance(event, Snapshot) and event.iterations == 6:
            event.save(tmp_path / "snapshot")

    job = Job.parse({"steps": [{"type": "prune", "budget": {"macs": 0.5}, **ECC}]})
    straight = execute(job, model=trained(), dataset=colours(), on_event=keep)
    resumed = execute(job, model=trained(), dataset=colours(), resume=tmp_path / "snapshot")
    assert same_weights(straight.model, resumed.model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": {"macs": 1e-6}}, BudgetError, "out of reach"),
        ({"method": "refit"}, InvalidRequestError, "only the method `ecc` trains"),
        ({"during": {"optimizer": "sgd"}}, InvalidRequestError, "Adam's moments"),
    ],
)
def test_bad_requests_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        run("prune", trained(), colours(), **{"budget": {"macs": 0.5}, **ECC, **options})
