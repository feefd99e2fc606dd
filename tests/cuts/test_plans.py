"""A plan makes its model again, and a search goes on from a snapshot or from its result."""

import json
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch

import secateur
from secateur.pipeline import execute
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Progress, Snapshot
from secateur.spec.jobs import Job
from tests.cuts.nets import ResNet, ViT, built
from tests.cuts.test_search import arrays, pictures
from tests.speed.rig import run, trained
from tests.train.lab import colours

SEARCH = {"type": "compress", "budget": {"latency": 0.2}, "images": 32, "epochs": 2}
REPLAY = """
import json, sys, secateur
plans = json.load(open("plans.json"))
model, data = secateur.load_model("dense.safetensors"), secateur.load_dataset("data.npz")
for name, plan in plans.items():
    secateur.run(plan, model=model, dataset=data).model.save(f"{name}.safetensors")
"""


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)
    ours, theirs = (
        m.quantization and m.quantization.all_tensors(m.tensors()) for m in (one, other)
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def retrained(model):
    other, random = deepcopy(model), torch.Generator().manual_seed(1)
    for tensor in other.parameters():
        tensor.data *= 1 + 0.5 * torch.randn(tensor.shape, generator=random)
    return other


def test_every_delivered_model_is_made_again_by_its_plan_in_a_fresh_process(chip, tmp_path):
    model = secateur.load_model(built(ResNet, 3, 16, 16)[1].save(tmp_path / "dense.safetensors"))
    np.savez(tmp_path / "data.npz", **arrays(16, 1))
    search = secateur.run([SEARCH], model=model, dataset=pictures())
    assert {"distill", "quantize"} <= {name for c in search.steps[0].tried for name in c.recipe}
    steps = [
        {"type": "prune", "budget": {"latency": 0.7}},
        {"type": "decompose", "budget": {"macs": 0.8}},
        {"type": "distill", "minutes": 0.02},
        {"type": "evaluate"},
        {"type": "quantize"},
    ]
    by_hand = secateur.run(steps, model=model, dataset=pictures())
    made = {
        "search": (search.plan, search.model),
        "steps": (by_hand.plan, by_hand.model),
    }
    for index, candidate in enumerate(search.steps[0].frontier):
        if candidate.plan:
            made[f"point{index}"] = candidate.plan, search.models[index]
    text = json.dumps({name: plan for name, (plan, _) in made.items()})
    assert not any(word in text for word in ("budget", "minutes", "compress", "evaluate"))

    (tmp_path / "plans.json").write_text(text)
    subprocess.run([sys.executable, "-c", REPLAY], cwd=tmp_path, check=True)
    for name, (_, expected) in made.items():
        assert_same_weights(secateur.load_model(tmp_path / f"{name}.safetensors"), expected)


def test_a_plan_gives_a_retrained_model_the_same_shapes_and_its_own_channels(chip):
    steps = [
        {"type": "prune", "budget": {"macs": 0.5}},
        {"type": "decompose", "budget": {"macs": 0.8}},
    ]
    first, other = secateur.run(steps, model=trained()), retrained(trained())
    assert shapes(secateur.run(steps, model=other).model) != shapes(first.model)
    assert shapes(secateur.run(first.plan, model=other).model) == shapes(first.model)
    ours, theirs = (secateur.run(first.plan[:1], model=m).model for m in (trained(), other))
    assert not torch.equal(*(each.origin.kept["body.0.weight"][0] for each in (ours, theirs)))


def test_widths_are_what_the_layers_then_have():
    model = secateur.load_model(architecture="cifar_resnet20")
    widths = {"layer1.*.conv1": 5, "layer1.1.conv1": 9, "conv1": 12, "layer3.0.conv2": 40}
    found = shapes(run("prune", model, widths=widths).model)
    names = "layer1.0.conv1", "layer1.1.conv1", "layer1.2.conv2", "layer3.2.conv2", "layer2.0.conv1"
    assert [found[f"{name}.weight"][0] for name in names] == [5, 9, 12, 40, 32]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "prune", "widths": {"stem.0": 8, "body.0": 9}}, "shares channels with stem.0"),
        ({"type": "prune", "widths": {"body.0": 33}}, "give 1 to 32"),
        ({"type": "prune", "widths": {"head": 2}}, "cannot be cut"),
        ({"type": "prune", "widths": {"bdy.0": 2}}, "did you mean 'body.0'"),
        ({"type": "prune", "widths": {}, "budget": {"macs": 0.5}}, "leave one of them out"),
        ({"type": "resize", "size": 9}, "more than the image's 8x8"),
        ({"type": "drop_blocks", "blocks": ["head"]}, "matches no layer"),
        ({"type": "merge_tokens", "keep": 0.5}, "no stack of attentions"),
        ({"type": "distill", "epochs": 1, "minutes": 1}, "in place of `epochs`"),
    ],
)
def test_a_step_that_cannot_be_taken_says_why(step, message):
    with pytest.raises(InvalidRequestError, match=message):
        secateur.run([step], model=trained(), dataset=colours())


@torch.no_grad()
def test_the_structural_steps_do_what_a_user_would_by_hand():
    net, model = built(ResNet, 3, 16, 16)
    x = torch.rand(3, 3, 16, 16)
    small = torch.nn.functional.interpolate(x, 12, mode="bilinear")
    torch.testing.assert_close(run("resize", model, size=12).model(x), net(small))
    torch.testing.assert_close(
        run("resize", model, size=12, crop=12).model(x), net(x[..., 2:14, 2:14])
    )

    dropped = run("drop_blocks", model, blocks=["blocks.2"])
    net = deepcopy(net)
    net.blocks[2].branch.register_forward_hook(lambda _, __, output: 0 * output)
    torch.testing.assert_close(dropped.model(x), net(x))
    assert dropped.steps[0].change == "dropped blocks.2.branch"

    merged = run("merge_tokens", built(ViT, 3, 24, 24)[1], keep=0.6)
    assert 0.6 < merged.after.macs / merged.before.macs < 0.8  # merging has its own MACs


def test_a_search_that_is_killed_in_a_recovery_goes_on_inside_it(chip, tmp_path):
    step = SEARCH | {
        "budget": {"macs": 0.008},
        "cuts": ["channels"],
        "int8": False,
        "epochs": 8,
        "images": 16,
    }
    job, inputs = Job.parse({"steps": [step]}), {"model": trained(), "dataset": colours()}

    def phases(events):
        return [event.phase for event in events if isinstance(event, Progress) and event.step == 0]

    def save_in_training(event):
        seen.append(event)
        if isinstance(event, Snapshot) and phases(seen).count("training") == 5:
            event.save(tmp_path / "state")

    seen, later = [], []
    whole = execute(job, on_event=save_in_training, **inputs)
    resumed = execute(job, resume=tmp_path / "state", on_event=later.append, **inputs)
    assert whole.steps[0].chosen.recipe == ("prune", "distill")
    assert_same_weights(resumed.model, whole.model)
    assert phases(later).count("training") == phases(seen).count("training") - 5
    assert "refitting" not in phases(later)


def test_a_search_goes_on_from_its_result_or_its_folder_under_any_goal(chip, tmp_path):
    options = {"cuts": ["resolution", "channels"], "images": 32, "int8": False}
    first = run("compress", trained(), colours(), budget={"latency": 0.3}, epochs=0, **options)
    first.save(tmp_path)
    plans, events = [c.plan for c in first.steps[0].tried], []

    more = run(
        "compress", trained(), colours(), budget={"latency": 0.3}, epochs=2, continue_from=tmp_path,
        job={"on_event": events.append}, **options,
    ).steps[0]  # fmt: skip
    assert [c.plan for c in more.tried[: len(plans)]] == plans
    assert more.tried[-1].plan[:-1] == first.plan and more.tried[-1].recipe[-1] == "distill"
    assert not any(e.phase == "refitting" for e in events if isinstance(e, Progress))

    other = run(
        "compress", trained(), colours(), max_drop=0.05, epochs=0, continue_from=first, **options
    )
    assert other.steps[0].chosen.drop <= 0.05 and other.speed.speedup >= first.speed.speedup
    assert [list(t.plan) for t in other.steps[0].log.trials[:2]] == plans[:2]

    for change, message in (
        ({"model": retrained(trained())}, "another model; .* run its `plan`"),
        ({"seed": 1}, "another seed"),
    ):
        step = {"type": "compress", "max_drop": 0.05, "continue_from": first}
        with pytest.raises(InvalidRequestError, match=message):
            secateur.run([step], **{"model": trained(), "dataset": colours(), **change})
    for source, message in (
        (run("analyze", trained()), "no log"),
        (tmp_path / "none", "result.json"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            run("compress", trained(), colours(), max_drop=0.05, continue_from=source)


def test_require_decides_what_is_accepted(chip):
    def judged(**require):
        job = {"require": require or None}
        outcome = run(
            "prune", trained(), colours(), budget={"latency": 0.5}, passes=0, job=job
        ).outcome
        return outcome.accepted, [reason.partition(":")[0] for reason in outcome.unmet]

    assert judged() == (None, [])
    assert judged(max_drop=0.1, speedup=2, size_mb=1) == (True, [])
    assert judged(max_drop=0.1, speedup=4, size_mb=0.001) == (False, ["speedup", "size_mb"])
    ruined = run(
        "prune",
        trained(),
        colours(),
        budget={"macs": 0.01},
        method="magnitude",
        job={"require": {"max_drop": 0.1}},
    )
    assert ruined.outcome.accepted is False and "max_drop" in ruined.outcome.unmet[0]
