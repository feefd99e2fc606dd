"""`compress` on nets whose best cut is known, because they were built to have it."""

import signal
import time
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import secateur
from secateur.compress.judge import set_aside_for_probe
from secateur.context import Context
from secateur.data.feed import Feed
from secateur.evaluation.probe import Probe
from secateur.pipeline.execution import execute
from secateur.reconstruct.temperature import fit_temperature
from secateur.spec.errors import BudgetError, Interrupted
from secateur.spec.events import Log, Point, Progress, Snapshot
from secateur.spec.jobs import Job
from secateur_app.cli import main
from tests.cuts.nets import ResNet, ViT, built
from tests.speed.rig import run

QUICK = {"epochs": 0, "images": 32, "int8": False}


def arrays(size, detail):
    """Unlabelled images whose smallest features are `detail` pixels wide."""
    coarse = torch.randn(96, 3, size // detail, size // detail, generator=torch.manual_seed(0))
    x = F.interpolate(coarse, size, mode="bilinear").sigmoid().numpy()
    return {"x_train": x[:80], "x_test": x[80:]}


def pictures(size=16, detail=1):
    return secateur.load_dataset(arrays(size, detail))


def with_an_idle_block():
    net = ResNet()
    torch.nn.init.constant_(net.blocks[2].branch[2][1].weight, 1e-4)
    torch.nn.init.normal_(net.head.weight, std=10)
    return net


def test_an_idle_block_is_what_goes(chip, tmp_path):
    _, model = built(with_an_idle_block, 3, 16, 16)
    result = run(
        "compress", model, pictures(), budget={"macs": 0.7}, cuts=["blocks", "resolution"], **QUICK
    )
    (step,) = result.steps
    assert step.savings == {"blocks": 1} and step.changes["blocks"] == "dropped blocks.2.branch"
    assert step.tried[1].recipe == ("resolution",)  # deliverable first, and then beaten
    assert step.chosen.divergence < step.tried[1].divergence / 10
    assert "lost too much" in step.unused["resolution"] and "`cuts`" in step.unused["channels"]
    page = result.save(tmp_path).read_text()
    assert "dropped blocks.2.branch" in page and not (tmp_path / "masked.pt").exists()


def test_a_budget_beyond_each_kind_is_met_by_their_mix(chip):
    _, model = built(ViT, 3, 24, 24)
    options = {"budget": {"macs": 0.08}, **QUICK}
    with pytest.raises(BudgetError, match=r"smallest reachable is 0\.[1-9]"):
        run("compress", model, pictures(24, 12), cuts=["tokens"], **options)
    result = run("compress", model, pictures(24, 12), cuts=["tokens", "resolution"], **options)
    savings = result.steps[0].savings
    assert result.after.macs <= 0.08 * result.before.macs and result.model.card.input_size == (
        3,
        24,
        24,
    )
    assert set(savings) == {"tokens", "resolution"} and sum(savings.values()) == pytest.approx(1)


def test_protected_layers_keep_their_blocks_and_their_resolution(chip):
    _, model = built(with_an_idle_block, 3, 16, 16)
    options = {"cuts": ["blocks", "resolution", "tokens"], "exclude": ["blocks.2"], **QUICK}
    result = run("compress", model, pictures(), budget={"macs": 0.8}, **options)
    assert "blocks.2.branch.0.0.weight" in result.model.state_dict()
    assert result.steps[0].chosen.recipe == ("blocks",)
    assert any("names resolution, which went unused: `include` or" in note for note in result.notes)


def test_a_temperature_is_fitted_before_models_are_compared():
    net, model = built(with_an_idle_block, 3, 16, 16)
    net.head.weight.data *= 2
    net.head.bias.data *= 2
    hot = secateur.capture(net, torch.zeros(2, 3, 16, 16))
    feed = Feed(pictures(), model.card)
    probe = Probe(feed.train.subset(16, 0), Context(source=model, feed=feed))
    cooled, theirs = fit_temperature(hot, model, probe), probe.outputs(model)
    torch.testing.assert_close(cooled.tensor("head.weight"), model.tensor("head.weight"))
    after, before = (probe.divergence(probe.outputs(each), theirs) for each in (cooled, hot))
    assert after < 1e-6 < before


def test_no_repair_learns_from_the_probe():
    _, model = built(ResNet, 3, 16, 16)
    feed = Feed(pictures(), model.card, seed=3)
    split, learnable = set_aside_for_probe(Context(source=model, feed=feed, seed=3), 100)
    assert len(split) > len(feed.holdout)
    for images in (8, learnable):
        assert not np.isin(feed.train.subset(images, 3).indices, split.indices).any()


@pytest.mark.parametrize("goal", [{"budget": {"latency": 0.6}}, {"max_drop": 0.2}])
def test_the_search_keeps_its_minutes(chip, monkeypatch, goal):
    """Each look at the clock takes a tenth of a second, far more than the work foresees."""
    ticks = count()
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 10)
    seen = []

    def watch(event):
        if isinstance(event, Progress) and event.step == 0:
            seen.append(time.monotonic())

    model = built(ResNet, 3, 16, 16)[1]
    result = run(
        "compress", model, pictures(), minutes=0.5, int8=False, job={"on_event": watch}, **goal
    )
    assert seen[-1] - seen[0] <= 1.2 * 30 and result.steps[0].chosen.recipe
    assert not any("ran over" in note for note in result.notes)


def test_an_interrupted_search_resumes_with_its_candidates(chip, tmp_path):
    step = {"type": "compress", "budget": {"macs": 0.7}, "cuts": ["blocks", "resolution"], **QUICK}
    job, model = Job.parse({"steps": [step]}), built(with_an_idle_block, 3, 16, 16)[1]
    points, logs = [], []

    def stop_after_a_candidate(event):
        points.extend([event] * isinstance(event, Point))
        if isinstance(event, Snapshot) and len(points) == 2:
            event.save(tmp_path / "state")
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as interrupt:
        execute(job, model=model, dataset=pictures(), on_event=stop_after_a_candidate)
    resumed = execute(
        job, model=model, dataset=pictures(), resume=tmp_path / "state", on_event=logs.append
    )
    early = resumed.steps[0].tried[1]
    assert early.macs == secateur.run([{"type": "analyze"}], model=interrupt.value.model).after.macs
    assert early.recipe == ("resolution",) and resumed.steps[0].chosen.recipe == ("blocks",)
    assert not any(e.message.startswith("resolution") for e in logs if isinstance(e, Log))


def test_ctrl_c_saves_the_best_so_far(chip, monkeypatch, tmp_path, capsys):
    def interrupt(*_):
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr("secateur.compress.cuts.blocks.block_losses", interrupt)
    monkeypatch.chdir(tmp_path)
    model = built(ResNet, 3, 16, 16)[1]
    model.save("net.safetensors")
    np.savez("data.npz", **arrays(16, 1))
    inputs = "--model net.safetensors --dataset data.npz"
    monkeypatch.setattr("sys.argv", f"secateur run {inputs} --budget macs=0.7 --out out".split())
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 130 and "best model so far is in out" in capsys.readouterr().err
    saved = secateur.run([{"type": "analyze"}], model=secateur.load_model("out/model.safetensors"))
    assert saved.after.macs <= 0.7 * secateur.run([{"type": "analyze"}], model=model).after.macs
