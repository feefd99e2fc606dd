from copy import deepcopy
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from secateur.condense import gradients, networks
from secateur.condense.distances import DISTANCES
from secateur.condense.embeddings import EmbeddingMatcher
from secateur.condense.gradients import GradientMatcher
from secateur.condense.picks import central_rows
from secateur.condense.plan import loops
from secateur.train.learner import Mode
from tests.condense.samples import TINY, prepared


def test_distances_by_hand():
    # A conv with two filters, a bias, and a linear layer with one unit.
    ours = [torch.tensor([[1.0, 0], [3, 4]]).view(2, 1, 1, 2), torch.tensor([1.0, 2])]
    theirs = [torch.tensor([[0.0, 2], [4, 3]]).view(2, 1, 1, 2), torch.tensor([-1.0, 0])]
    ours.append(torch.tensor([[1.0, 1]]))
    theirs.append(torch.tensor([[-2.0, -2]]))
    expected = {
        "layerwise": (1 - 0) + (1 - 24 / 25) + (1 + 1),
        "mse": (1 + 4 + 1 + 1) + (4 + 4) + (9 + 9),
        "cosine": 1 - (24 - 1 - 4) / sqrt(33 * 38),
    }
    found = {name: distance(ours, theirs).item() for name, distance in DISTANCES.items()}
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", DISTANCES)
def test_a_dead_unit_gives_a_finite_gradient(name):
    ours = torch.zeros(2, 3, requires_grad=True)
    DISTANCES[name]([ours], [torch.ones(2, 3)]).backward()
    assert ours.grad.isfinite().all()


def test_the_published_loops_and_those_between():
    counts = (1, 10, 50, 15, 5, 200)
    assert [loops(n) for n in counts] == [(1, 1), (10, 50), (50, 10), (15, 38), (5, 23), (50, 10)]


@pytest.mark.parametrize("distance", DISTANCES)
def test_gradient_matching_is_the_papers_loop_over_classes(distance, monkeypatch):
    monkeypatch.setattr(gradients, "chunk_size", lambda *_: 25)  # uneven parts of a class's 60
    plan, originals, tiles = prepared(method="dc", images_per_class=2, distance=distance)
    matcher = GradientMatcher(plan, originals, Mode("channels_last"))
    loss = matcher.backward(tiles, 0, np.random.default_rng(0))

    net, twin, total = deepcopy(matcher.network), tiles.detach().clone().requires_grad_(), 0
    for label, members in enumerate(originals.members):
        real, synthetic = (
            torch.autograd.grad(
                F.cross_entropy(net(x), torch.full((len(x),), label)),
                list(net.parameters()),
                create_graph=x.requires_grad,
            )
            for x in (originals.read(members), twin[label])
        )
        total = total + DISTANCES[distance](synthetic, real)
    total.backward()
    assert loss == pytest.approx(total.item() / 3, rel=1e-3)
    assert (tiles.grad - twin.grad).norm() < 1e-2 * twin.grad.norm()


@pytest.mark.parametrize("method, kind", [("dsa", GradientMatcher), ("dm", EmbeddingMatcher)])
def test_both_sides_get_the_same_draw(method, kind):
    """Synthetic images that are the real ones match them exactly, however both are augmented."""
    augment = {"type": "dsa", "per_batch": "all"}
    plan, originals, tiles = prepared(method=method, images_per_class=60, augment=augment)
    matcher = kind(plan, originals, Mode())
    same, other = (matcher.backward(x, 0, np.random.default_rng(0)) for x in (tiles, tiles.flip(0)))
    assert same < 1e-3 * other


def test_batch_norm_statistics_are_those_of_real_images():
    _, originals, _ = prepared(method="dc")
    net = networks.initialized(TINY + ",norm=batch", originals.card, 0).train()
    networks.fix_statistics(net, originals, np.random.default_rng(0))
    conv, norm = net.get_submodule("features.0"), net.get_submodule("features.1")
    variance = conv(originals.read(originals.split.indices)).var((0, 2, 3))
    assert not norm.training
    assert torch.allclose(norm.running_var, variance, rtol=0.15)


def test_features_are_what_the_last_layer_reads():
    _, originals, tiles = prepared(method="dm")
    net = networks.initialized(TINY, originals.card, 0)
    features, logits = networks.features_and_logits(net, tiles[0])
    assert features.shape == (1, 8 * 4 * 4)
    assert torch.allclose(net.get_submodule("classifier")(features), logits)


def test_kmeans_takes_the_middle_of_each_cluster():
    points = torch.tensor([0.0, 21, 10, 1, 2, 11, 12, 20, 22])[:, None]
    assert sorted(points[central_rows(points, 3), 0].tolist()) == [1, 11, 21]
    assert sorted(central_rows(torch.zeros(5, 2), 4)) == [0, 1, 2, 3]
    assert central_rows(points[:2], 3).tolist() == [0, 1, 0]
