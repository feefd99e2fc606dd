import pytest
import torch
from torch import nn

import secateur
from secateur.spec.errors import BudgetError, InvalidRequestError
from tests.speed.rig import captured, run, trained, wide
from tests.train.lab import colours

LAYERS = {
    "plain": (lambda: nn.Conv2d(12, 20, 3, padding=1), (12, 9, 9)),
    "uneven": (lambda: nn.Conv2d(12, 20, (3, 5), (2, 1), (1, 3), (2, 1)), (12, 11, 9)),
    "same": (lambda: nn.Conv2d(12, 20, 3, padding="same", dilation=2, bias=False), (12, 9, 9)),
    "pointwise": (lambda: nn.Conv2d(12, 20, 1, stride=2, padding=1), (12, 9, 9)),
    "signal": (lambda: nn.Conv1d(12, 20, 5, 2, 2), (12, 17)),
    "volume": (lambda: nn.Conv3d(12, 20, 3, 2, 1), (12, 5, 5, 5)),
    "tokens": (lambda: nn.Linear(12, 20), (7, 12)),
}


def of_rank_two(build):
    """A sum of two outer products has rank 2 by every method's count."""
    layer = build()
    letters = "abcde"[: layer.weight.ndim]
    factors = [torch.randn(size, 2) for size in layer.weight.shape]
    layer.weight.data = torch.einsum(f"{','.join(f'{x}r' for x in letters)}->{letters}", *factors)
    return nn.Sequential(layer)


@pytest.mark.parametrize("method", ["tucker", "cp", "svd"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_of_low_rank_is_reproduced(chip, layer, method):
    build, shape = LAYERS[layer]
    model = captured(lambda: of_rank_two(build), *shape)
    result = run("decompose", model, ranks={"0": 2}, method=method)
    (done,) = result.steps[0].layers
    wanted, got = model(model.example()), result.model(model.example())
    assert torch.dist(wanted, got) < (0.02 if done.method == "cp" else 1e-4) * wanted.norm()
    assert done.method == ("svd" if layer in ("pointwise", "tokens") else method)
    assert done.factors == tuple(result.model.layers()) and done.error < 0.02


def test_svd_leaves_the_error_that_eckart_and_young_say(chip):
    model = captured(lambda: nn.Sequential(nn.Linear(40, 30)), 40)
    result = run("decompose", model, ranks={"0": 5})
    weight, small = model.tensor("0.weight"), result.model
    least = torch.linalg.svdvals(weight)[5:].norm() / weight.norm()
    error = torch.dist(small.tensor("0.weight") @ small.tensor("0_in.weight"), weight)
    assert (error / weight.norm()).item() == pytest.approx(least.item(), rel=1e-4)
    assert result.steps[0].layers[0].error == pytest.approx(least.item(), rel=1e-4)


def test_tucker_takes_two_ranks_and_the_result_saves_and_prunes(chip, tmp_path):
    small = run("decompose", wide(), ranks={"body.*": [8, 12]}).model
    shapes = [small.tensor(f"body.{name}.weight").shape for name in ("0_in", "0_core", "0")]
    assert shapes == [(8, 64, 1, 1), (12, 8, 3, 3), (64, 12, 1, 1)]
    small.save(tmp_path / "small.onnx")
    loaded = secateur.load_model(small.save(tmp_path / "small.safetensors"))
    assert torch.equal(loaded(small.example()), small(small.example()))
    steps = [
        {"type": "decompose", "ranks": {"body.*": 2}},
        {"type": "prune", "budget": {"macs": 0.5}, "exclude": ["body.0_in_"]},
    ]
    assert secateur.run(steps, model=loaded).steps[1].remaining["macs"] <= 0.5


@pytest.mark.parametrize("method", ["tucker", "cp", "svd"])
def test_a_budget_is_met_and_data_keeps_the_answers(chip, method):
    budget = {"macs": 0.25, "params": 0.2}
    fitted = run("decompose", trained(), colours(), budget=budget, method=method)
    blind = run("decompose", trained(), budget=budget, method=method)
    assert 0.9 < max(fitted.steps[0].remaining[unit] / budget[unit] for unit in budget) <= 1
    assert fitted.after.agreement > 0.95
    images = next(secateur.data.feed.Feed(colours(), trained().card).report.batches(50)).main_input
    errors = [torch.dist(r.model(images), trained()(images)) for r in (fitted, blind)]
    assert errors[0] < errors[1] / 2


def test_the_budget_goes_first_to_the_layer_of_low_rank(chip):
    def pair():
        return nn.Sequential(nn.Linear(32, 32), of_rank_two(lambda: nn.Linear(32, 32))[0])

    result = run("decompose", captured(pair, 32), budget={"macs": 0.6})
    assert [done.layer for done in result.steps[0].layers] == ["1"]
    assert list(result.steps[0].whole) == ["0"]


def test_a_latency_budget_is_measured(chip):
    result = run("decompose", wide(), budget={"latency": 0.5}, exclude=["tail.2"])
    assert 0.44 < chip.share(result.model, wide()) <= 0.5
    assert all(rank % 8 == 0 for done in result.steps[0].layers for rank in done.ranks if rank > 4)
    assert result.model.tensor("tail.2.0.weight").shape == (64, 64, 3, 3)


def test_what_cannot_gain_is_left_whole_with_its_reason(chip):
    def awkward():
        twice = nn.Conv2d(16, 16, 3, padding=1)
        kinds = nn.Conv2d(16, 16, 3, groups=4), nn.ConvTranspose2d(16, 16, 3), nn.Conv2d(16, 16, 1)
        return nn.Sequential(twice, twice, *kinds, nn.Conv2d(16, 16, 3))

    result = run("decompose", captured(awkward, 16, 8, 8), ranks={"*": 8}).steps[0]
    assert [done.layer for done in result.layers] == ["5"]
    for reason in ("shared", "grouped", "transposed", "would cost more"):
        assert any(reason in given for given in result.whole.values())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, InvalidRequestError, "either a budget"),
        ({"ranks": {"bdy.0": 4}}, InvalidRequestError, "did you mean 'body.0'"),
        ({"ranks": {"body.0": [4, 4]}, "method": "cp"}, InvalidRequestError, "one rank"),
        ({"budget": {"macs": 0.1}, "include": ["tail"]}, BudgetError, "smallest reachable is 0.6"),
        ({"budget": {"latency": 0.001}}, BudgetError, "closest model has latency"),
    ],
)
def test_bad_requests_are_refused(chip, options, error, message):
    with pytest.raises(error, match=message):
        run("decompose", wide(), **options)
