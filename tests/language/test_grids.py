"""GGUF's types, read back by the `gguf` package."""

from itertools import product
from typing import get_args

import gguf
import pytest
import torch

from secateur.language.allocation import TypeLimit, allocate
from secateur.language.grids import FLOAT, GRIDS, Rounded, row_bytes
from secateur.language.rounding import Hessian, round_matrix
from secateur.spec.language import GgufType


def weights():
    torch.manual_seed(0)
    return 0.05 * torch.randn(24, 512) * torch.rand(24, 32).add(0.3).repeat_interleave(16, 1)


def test_a_request_can_name_every_type():
    assert get_args(GgufType) == (*GRIDS, FLOAT)
    sizes = [row_bytes(kind, 256) for kind in get_args(GgufType)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("kind", GRIDS)
def test_the_library_reads_back_the_levels_that_were_packed(kind):
    grid, weight = GRIDS[kind], weights()
    steps, bases = grid.fit(weight, torch.ones(512))
    levels = torch.tensor(grid.levels).float()[torch.randint(len(grid.levels), weight.shape)]
    step, base = (
        s.per_block().view(24, -1).repeat_interleave(grid.block, 1) for s in (steps, bases)
    )
    found = Rounded(kind, grid.pack(levels, steps, bases)).values()
    torch.testing.assert_close(found, step * levels + base)


@pytest.mark.parametrize("kind", GRIDS)
def test_the_error_is_what_the_levels_allow_and_zeros_stay(kind):
    weight = weights()
    weight[0], weight[1, :32] = 0, 0
    found = round_matrix(weight, GRIDS[kind], torch.ones(512)).values()
    assert (found - weight).norm() < 1.6 / len(GRIDS[kind].levels) * weight.norm()
    assert not found[0].any()


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_search_for_steps_is_no_worse_than_the_librarys_rounding(kind):
    weight, stored = weights(), gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), stored), stored))
    ours = round_matrix(weight, GRIDS[kind], torch.ones(512)).values()
    assert (ours - weight).norm() <= (theirs - weight).norm()


@pytest.mark.parametrize("kind", ["IQ4_NL", "Q4_K", "Q3_K"])
def test_compensation_lowers_the_error_on_new_inputs(kind):
    weight, mixing = weights(), torch.randn(512, 512) / torch.arange(1, 513)[:, None] ** 0.7
    seen, unseen = torch.randn(2, 4096, 512) @ mixing
    nearest, compensated = (
        round_matrix(weight, GRIDS[kind], hessian).values() - weight
        for hessian in (torch.ones(512), Hessian.of(seen.T @ seen, len(seen)))
    )
    assert (unseen @ compensated.T).norm() < 0.6 * (unseen @ nearest.T).norm()


@pytest.mark.parametrize("limits", [1, 2])
def test_the_allocation_is_near_the_best_of_all_choices(limits):
    torch.manual_seed(limits)
    names, bits = "abcdef", {"low": 3, "middle": 4.5, "high": 6}
    sizes, stakes = (dict(zip(names, torch.rand(6).tolist(), strict=True)) for _ in range(2))
    losses = {n: {kind: stakes[n] * 4 ** -bits[kind] for kind in bits} for n in names}
    total = sum(sizes.values())
    both = [
        TypeLimit(lambda name, kind: sizes[name] * bits[kind], 4.7 * total),
        TypeLimit(lambda name, kind: sizes[name] * (kind == "middle"), 0.4 * total),
    ][:limits]

    def loss(types):
        fits = all(sum(map(each.cost, names, types)) <= each.most for each in both)
        return sum(losses[n][kind] for n, kind in zip(names, types, strict=True)) if fits else 9

    found = [*allocate(losses, both).values()]
    assert loss(found) <= 1.2 * min(map(loss, product(bits, repeat=6)))
    assert allocate(losses, [TypeLimit(both[0].cost, 2.9 * total)]) is None
