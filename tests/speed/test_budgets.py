import re

import pytest
import torch
from torch import nn

import secateur
from secateur.channels.analysis import analyse
from secateur.channels.cutting import cut
from secateur.channels.profiler import polynomial
from secateur.channels.sampler import leaving
from secateur.channels.scope import Bounds
from secateur.cost.fitting import CostModel
from secateur.spec.errors import BudgetError, InvalidRequestError, NoiseError
from tests.speed.clock import charge_by_size, onnx_size
from tests.speed.rig import captured, run, trained, wide
from tests.train.lab import colours


@pytest.mark.parametrize("lanes", [1, 8, 16])
def test_auto_finds_the_width_that_the_hardware_pads_to(chip, lanes):
    chip.lanes = lanes
    result = run("prune", wide(), budget={"macs": 0.5}, align="auto")
    assert result.steps[0].align == lanes
    assert all(w.after % lanes == 0 for w in result.steps[0].widths if w.layer != "head")


@pytest.mark.parametrize("share", [0.3, 0.6, 0.85])
def test_a_latency_budget_is_met_closely(chip, share):
    chip.lanes = 2
    result = run("prune", wide(), budget={"latency": share})
    assert 0.92 * share < chip.share(result.model, wide()) <= share
    assert result.steps[0].costs[0].ratio == pytest.approx(chip.share(result.model, wide()))


def test_the_loop_corrects_a_misleading_profile(chip):
    run("profile", wide(), align=2)
    chip.lanes = 16
    assert (
        0.4
        < chip.share(run("prune", wide(), budget={"latency": 0.6}, align=2).model, wide())
        <= 0.6
    )


def test_every_budget_holds_at_once(chip):
    most_ms = 0.7 * chip.cost(wide())
    result = run("prune", wide(), budget={"latency_ms": most_ms, "energy": 0.5, "params": 0.45})
    assert result.after.latency_ms <= most_ms
    assert result.after.energy_mj <= 0.5 * result.before.energy_mj
    assert 0.3 < result.after.params / result.before.params <= 0.45


def test_a_budget_that_holds_already_changes_nothing(chip):
    chip.noise = 0.02
    for budget in ({"latency": 1.0}, {"latency_ms": 1000}):
        result = run("prune", wide(), budget=budget)
        assert result.steps[0].remaining["params"] == result.speed.speedup == 1


def test_a_model_that_cutting_slows_down_meets_a_budget_as_it_is(chip, monkeypatch):
    monkeypatch.setattr(chip, "cost", lambda m, _: 2 - torch.equal(m(m.example()), dense))
    dense = wide()(wide().example())
    assert run("prune", wide(), budget={"latency": 1.0}, align=32).steps[0].remaining["macs"] == 1


def test_refit_keeps_the_answers_under_a_latency_budget(chip):
    result = run("prune", trained(), colours(), budget={"latency": 0.5}, exclude=["tail.2"])
    assert result.after.agreement > 0.95 and chip.share(result.model, trained()) <= 0.5
    assert result.model.tensor("tail.2.0.weight").shape[0] == 32


def test_a_budget_out_of_reach_gives_the_closest_measured_cost(chip):
    with pytest.raises(BudgetError, match=r"budget.latency: 0.001 is out of reach") as refusal:
        run("prune", wide(), budget={"latency": 0.001})
    closest = float(re.search(r"latency ([\d.]+) of", str(refusal.value))[1])
    result = run("prune", wide(), budget={"latency": closest + 0.001})
    assert chip.share(result.model, wide()) == pytest.approx(closest, abs=0.001)
    with pytest.raises(BudgetError, match=r"budget\.latency_ms"):
        run("prune", wide(), budget={"latency": 0.5, "latency_ms": 0.001})


def test_a_machine_too_noisy_to_decide_says_so(chip):
    chip.noise = 0.6
    with pytest.raises(NoiseError, match="too noisy"):
        run("prune", wide(), budget={"latency": 0.5}, align=8)


def test_the_fit_predicts_unseen_widths_better_than_macs_do(chip):
    chip.noise = 0.01
    (fit,) = run("profile", wide(), metric="energy", align=8).steps[0].fits
    assert fit.error < 0.02 < fit.macs_error and len(fit.predictions) == 24
    assert fit.dense == pytest.approx(chip.cost(wide(), "energy"), rel=0.02)


def test_a_profile_is_kept_for_its_graph_and_target(chip):
    def source(model=None, **options):
        return run("profile", model or wide(), **{"samples": 8, **options}).steps[0].fits[0].source

    assert source() == "measured"
    before, other_weights = chip.readings, cut(analyse(wide()), analyse(wide()).members([]))
    other_weights.tensor("head.weight").data.zero_()
    assert source(other_weights) == "kept" and chip.readings == before
    for change in ({"refresh": True}, {"job": {"target": {"batch": 2}}}, {"samples": 9}):
        assert source(**change) == "measured"
    assert source(trained()) == "measured"


def test_a_damaged_profile_is_measured_again(chip, tmp_path):
    run("profile", wide(), samples=8)
    for path in (tmp_path / "cache/profiles").iterdir():
        path.write_text("{")
    assert run("profile", wide(), samples=8).steps[0].fits[0].source == "measured"


def test_the_polynomial_prices_a_cut_as_the_cut_model_is_priced():
    def mixed():
        return nn.Sequential(
            *(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.SiLU()),
            *(nn.Conv2d(16, 24, 1, groups=2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 5)),
        )

    model, prices = captured(mixed, 3, 8, 8), CostModel()
    channels = analyse(model)
    counts = Bounds.of(channels).full // 2
    narrow = cut(channels, leaving(channels, counts))
    share = polynomial(prices, channels).share(counts)
    assert share == pytest.approx(prices(narrow) / prices(model)) and share < 1


def readings_from(chip, model):
    exported = run("profile", model, export=True, samples=12)
    pairs = zip(exported.steps[0].samples, exported.models, strict=True)
    return [{"sample": s.name, "energy_mj": chip.cost(m, "energy")} for s, m in pairs]


@pytest.mark.parametrize("kind", ["prune", "decompose"])
def test_readings_from_elsewhere_serve_a_budget_and_are_called_an_estimate(kind):
    from tests.speed.rig import Chip

    phone = Chip()
    steps = [
        {"type": "profile", "readings": readings_from(phone, wide())},
        {"type": kind, "budget": {"energy": 0.5}},
    ]
    result = secateur.run(steps, model=wide())
    assert result.steps[0].fits[0].source == "supplied" and result.steps[0].hardware is None
    assert phone.share(result.model, wide(), "energy") == pytest.approx(0.48, abs=0.06)
    assert not result.steps[1].costs[0].measured and result.after.energy_mj is None
    assert any("not by a measurement" in note for note in result.notes)


def test_readings_must_be_enough_and_of_this_model(chip):
    readings = readings_from(chip, wide())
    with pytest.raises(InvalidRequestError, match="at least 8"):
        run("profile", wide(), readings=readings[:5] * 2)
    with pytest.raises(InvalidRequestError, match="is no sample of"):
        run("profile", trained(), readings=readings)
    with pytest.raises(InvalidRequestError, match=r"'model\.onnx' is no sample"):
        run("profile", wide(), readings=[{"sample": "model.onnx", "energy_mj": 1}, *readings])


def test_a_model_with_nothing_to_vary_cannot_be_profiled(chip):
    with pytest.raises(InvalidRequestError, match="same widths"):
        run("profile", captured(lambda: nn.Linear(8, 4), 8))


def test_the_measurement_that_proved_a_budget_is_the_one_reported(monkeypatch, tmp_path):
    charge_by_size(monkeypatch, noise=0.002)  # so that no two measurements are alike
    most_ms = 0.5 * onnx_size(wide(), tmp_path / "before.onnx")
    steps = [
        {"type": "profile", "samples": 8, "align": 16},
        {"type": "prune", "budget": {"latency_ms": most_ms}, "align": 4},
    ]
    result = secateur.run(steps, model=wide())
    after = onnx_size(result.model, tmp_path / "after.onnx")
    assert 0.85 * most_ms < after <= most_ms
    assert result.after.latency_ms == pytest.approx(after, rel=0.01)
    assert result.steps[1].costs == (result.speed.latency,) and result.speed.latency.measured
    assert result.steps[0].hardware == result.speed.hardware
