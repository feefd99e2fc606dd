import numpy as np
import pytest
import torch
from torch import nn

import secateur
from secateur.channels.analysis import analyse
from secateur.context import Context
from secateur.data.feed import Feed
from secateur.pipeline.steps import run_step
from secateur.prune.importance.curvature import Curvature
from secateur.prune.importance.obs import ObsImportance
from secateur.reconstruct import activation_cache, block_reconstruction, regression
from secateur.spec.pruning import Prune
from tests.prune.kit import Kit
from tests.prune.pieces import compose

IMAGE = (3, 4, 4)


@pytest.fixture(scope="module")
def data():
    images = torch.rand(400, *IMAGE, generator=torch.Generator().manual_seed(0))
    return secateur.load_dataset({"x_train": images})


def prune(model, data, share, **options):
    """The step alone, without the scoring and exporting that a job puts around it."""
    context = Context(source=model, feed=Feed(data, model.card))
    return run_step(model, Prune(budget={"params": share}, **options), context)[0]


@torch.no_grad()
def error(pruned, dense, data):
    """As a share of the outputs' variance, on images that calibration did not see."""
    x = next(Feed(data, dense.card).report.batches(100)).main_input
    return float((pruned(x) - dense(x)).square().mean() / dense(x).var(0).mean())


def lively(names):
    """A net of those pieces with no dead channels."""
    torch.manual_seed(0)
    net = compose(Kit(narrow=False), names).eval()
    for parameter in net.parameters():
        parameter.data += (
            (parameter == 0) * torch.randn_like(parameter) * parameter.std().nan_to_num()
        )
    return secateur.capture(net, torch.randn(2, *IMAGE))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        lambda: nn.Conv2d(4, 4, 4, padding="same", groups=4),
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        lambda: nn.Linear(7, 3),
    ],
)
def test_patches_times_the_matrix_is_what_the_layer_computes(layer):
    layer, x = layer(), torch.randn(2, 4, 5, 7)
    (reader,) = analyse(secateur.capture(nn.Sequential(layer), x)).readers
    expected = reader.rows(output := layer(x))
    patches = reader.patches(x, layer.weight, output.shape, torch.arange(len(expected)))
    product = torch.einsum("grti,goti->rgo", patches, reader.matrix(layer.weight)).flatten(1)
    torch.testing.assert_close(product + layer.bias, expected)


def test_the_surgeons_losses_are_those_of_solving_least_squares_again():
    torch.manual_seed(0)
    x, weights = (
        torch.randn(50, 8).double() @ torch.randn(8, 8).double(),
        torch.randn(8, 3).double(),
    )
    units = np.array([1, 2, 3, 1, 2, 3, 4, 4])

    def residual(*gone):
        left = x[:, ~np.isin(units, gone)]
        return float(
            (left @ torch.linalg.lstsq(left, x @ weights).solution - x @ weights).square().sum()
        )

    surgeon = ObsImportance([Curvature(units, (x.T @ x).inverse(), weights)], 5)
    assert surgeon.losses[1:] == pytest.approx([residual(unit) for unit in (1, 2, 3, 4)])
    surgeon.remove(np.array([2]))
    assert surgeon.losses[4] == pytest.approx(residual(2, 4) - residual(2))


def test_duplicate_channels_go_at_almost_no_loss(data):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 5, 3), nn.Flatten())
    for tensor in net[0].parameters():
        tensor.data[4:] = -tensor.data[:4]
    model = secateur.capture(net, torch.randn(2, *IMAGE))
    assert error(prune(model, data, 0.51), model, data) < 0.01
    assert error(prune(model, data, 0.51, method="magnitude"), model, data) > 0.2


@pytest.mark.parametrize("method", ["refit", "taylor"])
@pytest.mark.parametrize(
    "names",
    [
        ["residual", "padded_shortcut"],
        ["nested_concat", "excitation_by_linear"],
        ["grouped", "depthwise_with_multiplier"],
        ["u_net", "grouped_transposed"],
        ["attention_by_unbind", "bare_matrix"],
        ["token_mixing"],
        ["shared_weight", "written_in_place"],
    ],
    ids="+".join,
)
def test_refitting_beats_cutting_alone(names, method, data):
    model = lively(names)
    cut_alone = error(prune(model, data, 0.6, method="magnitude"), model, data)
    assert error(prune(model, data, 0.6, method=method), model, data) < cut_alone / 2


def test_norms_get_their_true_statistics(data):
    pruned, seen = prune(lively(["residual"]), data, 0.6), []
    norm = pruned.get_submodule("1.a.1")
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pruned(next(Feed(data, pruned.card).train.batches(400, seed=1, augment=True)).main_input)
    variance, mean = torch.var_mean(seen[0], (0, 2, 3))
    torch.testing.assert_close(
        norm.running_mean, mean, atol=0.1 * variance.max().item() ** 0.5, rtol=0
    )
    torch.testing.assert_close(norm.running_var, variance, atol=0, rtol=0.2)


def test_passes_find_a_feature_that_no_single_channel_carries(data):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 1, 1), nn.Tanh())
    net.extend([nn.Flatten(), nn.Linear(4, 4)])
    # Eight noisy copies of one filter, averaged: one channel will do, but none of these eight.
    net[0].weight.data = 0.05 * (torch.randn(1, 3, 3, 3) + torch.randn(8, 3, 3, 3))
    net[2].weight.data.fill_(1 / 8)
    model = secateur.capture(net, torch.randn(2, *IMAGE))
    refitted, refined = (prune(model, data, 0.21, passes=passes) for passes in (0, 10))
    assert refined.tensor("0.weight").shape == (1, 3, 3, 3)
    assert error(refitted, model, data) > 0.2
    assert error(refined, model, data) < 0.02


def test_passes_that_do_harm_are_taken_back(data, monkeypatch):
    model = lively(["residual"])
    monkeypatch.setattr(block_reconstruction, "_RATE", 100)
    pruned, refitted = (prune(model, data, 0.6, passes=passes) for passes in (2, 0))
    torch.testing.assert_close(pruned.state_dict(), refitted.state_dict(), atol=0, rtol=0)


def test_blocks_end_between_residual_blocks_and_around_the_head():
    model = secateur.load_model(architecture="cifar_resnet20")
    names = block_reconstruction.block_ends(model, analyse(model).readers, lambda _: True)
    ends = [model.graph.by_name[name] for name in names]
    assert [(node.scope, node.kind) for node in ends] == [
        *((f"layer{block}", "relu") for block in ("1.1", "2.0", "2.2", "3.1")),
        ("", "flatten"),
        ("linear", "linear"),
    ]


@pytest.mark.parametrize("names", [["residual"], ["residual", "written_in_place"]], ids="+".join)
def test_spilling_to_disk_changes_nothing(names, data, monkeypatch):
    model = lively(names)
    resident = prune(model, data, 0.6).state_dict()
    monkeypatch.setattr(activation_cache, "_RESIDENT_BYTES", 0)
    torch.testing.assert_close(prune(model, data, 0.6).state_dict(), resident, atol=0, rtol=0)


def test_a_layer_too_wide_for_one_solve_is_still_repaired(data, monkeypatch):
    model = lively(["residual"])
    monkeypatch.setattr(regression, "MOST_COLUMNS", 27)
    cut_alone = error(prune(model, data, 0.6, method="magnitude"), model, data)
    assert error(prune(model, data, 0.6), model, data) < cut_alone / 2


def test_masked_weights_stay_zero_through_a_refit(data):
    model = lively(["residual"])
    masked = secateur.run([{"type": "mask", "sparsity": 0.4}], model=model).model
    pruned = prune(masked, data, 0.7)
    assert all(not pruned.tensor(name)[~keep].any() for name, keep in pruned.masks.items())
    cut_alone = error(prune(masked, data, 0.7, method="magnitude"), masked, data)
    assert error(pruned, masked, data) < cut_alone / 2
