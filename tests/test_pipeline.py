"""What `run` promises, whatever the steps."""

from copy import deepcopy

import pytest
import torch

import secateur
from secateur.loading.packing import pack
from secateur.pipeline import execute
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Progress, Snapshot
from secateur.spec.jobs import Job

STEPS = [
    {"type": "train", "epochs": 2},
    {"type": "prune", "budget": {"macs": 0.5}},
    {"type": "distill", "epochs": 1},
]


@pytest.fixture(scope="module")
def inputs():
    labels = torch.arange(240) % 4
    noise = torch.rand(240, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    data = {"x_train": noise / 4 + labels.view(-1, 1, 1, 1) / 5, "y_train": labels}
    options = {"input_size": (3, 8, 8), "num_classes": 4}
    model = secateur.load_model(architecture="convnet:width=8,depth=2,norm=batch", **options)
    return {"model": model, "dataset": secateur.load_dataset(data)}


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def test_a_seed_repeats_its_result_and_the_caller_is_left_alone(inputs):
    weights = {name: tensor.clone() for name, tensor in inputs["model"].state_dict().items()}
    card, random_state = inputs["model"].card, torch.get_rng_state()
    first, again, other = (secateur.run(STEPS, seed=seed, **inputs).model for seed in (7, 7, 8))

    assert_same_weights(first, again)
    assert not torch.equal(first.classifier.bias, other.classifier.bias)
    torch.testing.assert_close(dict(inputs["model"].state_dict()), weights, atol=0, rtol=0)
    assert inputs["model"].card == card
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_job_goes_on_from_any_finished_step(inputs, tmp_path):
    job, saved = Job.parse({"steps": STEPS}), []

    def keep(event):
        if isinstance(event, Snapshot) and event.step_finished:
            saved.append(tmp_path / str(len(saved)))
            event.save(saved[-1])

    whole = execute(job, on_event=keep, **inputs)
    assert len(saved) == len(STEPS)
    for path in saved:
        resumed = execute(job, resume=path, **inputs)
        assert_same_weights(resumed.model, whole.model)
        assert (resumed.before, resumed.after) == (whole.before, whole.after)


def test_progress_only_rises_and_ends_at_one(inputs):
    events = []
    secateur.run(STEPS, on_event=events.append, **inputs)
    progress = [event for event in events if isinstance(event, Progress)]
    fractions = [event.fraction for event in progress]
    assert fractions == sorted(fractions)
    assert (fractions[-1], progress[-1].eta_seconds) == (1, 0)
    assert all(event.eta_seconds > 0 for event in progress if event.step == 2)


def test_a_chained_distill_learns_from_the_model_that_was_pruned(inputs):
    pruned = secateur.run(STEPS[:2], **inputs).model
    result = secateur.run(STEPS[2:], model=pruned, dataset=inputs["dataset"])
    assert result.steps[0].teacher == "ancestor"


def test_after_is_filled_where_nothing_changes(inputs):
    result = secateur.run([{"type": "analyze"}], model=inputs["model"])
    assert result.after == result.before
    assert result.after.params == sum(p.numel() for p in inputs["model"].parameters())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"type": "prune", "budget": {"macs": 50}}], r"budget\.macs: .*write 0\.5 for 50%"),
        ([{"type": "prune", "budget": {"macs": float("nan")}}], r"budget\.macs: .*fraction"),
        ([{"type": "prune", "budget": 0.5}], "needs its unit"),
        ([{"type": "prune", "budgit": {}}], "'budgit'; did you mean 'budget'"),
        ([{"type": "prune"}], "budget is missing"),
        ([{"type": "distill"}], r"dataset: steps\[0\] \(distill\) needs data"),
        ([], "at least one step"),
        ({"type": "analyze"}, "a list of steps"),
    ],
)
def test_a_bad_request_names_the_field_and_the_fix(inputs, steps, message):
    with pytest.raises(InvalidRequestError, match=message):
        secateur.run(steps, model=inputs["model"])


def test_a_captured_module_at_chance_draws_a_warning(inputs):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 8), torch.nn.Linear(8, 4))
    net[2].bias.data[0] = 100  # always the same answer
    model = secateur.capture(net, torch.zeros(1, 3, 8, 8))
    result = secateur.run(STEPS[1:2], model=model, dataset=inputs["dataset"])
    assert any("scores at chance" in note for note in result.notes)


def test_a_plain_module_is_sent_to_capture():
    with pytest.raises(secateur.SecateurError, match=r"secateur\.capture"):
        secateur.run([{"type": "analyze"}], model=torch.nn.Linear(2, 2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_main_job_runs_on_a_gpu(inputs):
    result = secateur.run(STEPS, device="cuda", **inputs)
    assert result.after.macs <= result.before.macs / 2
    assert all(tensor.is_cpu for tensor in result.model.state_dict().values())


def test_a_snapshot_that_holds_int8_as_a_file_alone_still_ends_in_int8(inputs, tmp_path):
    job, path = Job.parse({"steps": [{"type": "quantize", "images": 32}]}), tmp_path / "snapshot"

    def save(event):
        if isinstance(event, Snapshot) and event.step_finished:
            event.save(path)

    whole = execute(job, on_event=save, **inputs)
    file = torch.frombuffer(bytearray(whole.model.int8), dtype=torch.uint8)
    floats = deepcopy(whole.model)
    floats.quantization = None
    torch.save(torch.load(path) | {"model": pack(floats), "int8": file}, path)

    assert execute(job, resume=path, **inputs).model.int8 == whole.model.int8
