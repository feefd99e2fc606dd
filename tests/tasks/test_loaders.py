"""Torch datasets and loaders, with the user's own transforms and collation."""

import weakref
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

import secateur
from secateur.spec.errors import InvalidDatasetError, MismatchError
from tests.tasks.problems import problem

STEPS = [{"type": "prune", "budget": {"macs": 0.5}}, {"type": "distill", "epochs": 1}]


def tensors(task, split):
    return TensorDataset(*(problem(task).arrays[f"{side}_{split}"] for side in "xy"))


@cache
def model_of(task):
    return problem(task).model()


@cache
def pruned_on_arrays(task):
    return secateur.run(STEPS[:1], model=model_of(task), dataset=problem(task).data()).after


class Iterated(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return ({"pixels": x, "label": y} for x, y in self.dataset)


@pytest.mark.parametrize("task", ["binary", "multilabel", "regression", "image"])
@pytest.mark.parametrize(
    "wrap", [lambda d: DataLoader(d, 7, shuffle=True), Iterated], ids=["loader", "iterable"]
)
def test_a_loader_gives_what_its_arrays_give(task, wrap):
    streamed = secateur.load_dataset(
        {split: wrap(tensors(task, split)) for split in ("train", "val", "test")}
    )
    ours = secateur.run(STEPS[:1], model=model_of(task), dataset=streamed).after
    theirs = pruned_on_arrays(task)
    assert (ours.metric, ours.macs) == (theirs.metric, theirs.macs)
    assert ours.score == pytest.approx(theirs.score, abs=1e-3)


class Noisy(Dataset):
    """Counts its samples that are alive, and changes each at random."""

    def __init__(self, count):
        self.count, self.alive, self.most = count, weakref.WeakValueDictionary(), 0
        self.samples = tensors("binary", "train")

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x, y = self.samples[index % 384]
        self.alive[object()] = x = x + 0.1 * torch.randn(8)
        self.most = max(self.most, len(self.alive))
        return x, y


def test_random_transforms_follow_the_seed_and_samples_are_let_go():
    def weights(dataset, seed):
        data = secateur.load_dataset({"train": dataset, "test": Noisy(50)})
        return secateur.run(STEPS, model=model, dataset=data, seed=seed).model.tensor("0.weight")

    model, long = model_of("binary"), Noisy(1500)
    state = torch.get_rng_state()
    assert torch.equal(weights(Noisy(200), 0), weights(Noisy(200), 0))
    assert torch.equal(state, torch.get_rng_state())
    weights(long, 1)
    assert long.most <= 512


def test_a_loaders_sampler_and_collation_are_kept():
    def collate(samples):
        return {
            "features": torch.stack([x for x, _ in samples]),
            "labels": torch.tensor([1 - y for _, y in samples]),
        }

    case = problem("binary")
    loader = DataLoader(
        tensors("binary", "test"), 4, sampler=SubsetRandomSampler(range(30)), collate_fn=collate
    )
    after = secateur.run(
        [{"type": "evaluate"}],
        model=model_of("binary"),
        dataset=secateur.load_dataset({"test": loader}),
    ).after
    wrong = (case.net(case.arrays["x_test"][:30])[:, 0] > 0) != case.arrays["y_test"][:30]
    assert (after.images, after.top1) == (30, pytest.approx(wrong.float().mean()))


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([("a.png", 0)] * 9, InvalidDatasetError, "a batch holds str.*ToTensor"),
        ([(torch.ones(n + 1), 0) for n in range(9)], InvalidDatasetError, "one size"),
        ([(torch.ones(5), 0)] * 9, MismatchError, r"shape \('batch', 8\), and a batch has"),
        ([(torch.ones(8), 7)] * 9, MismatchError, "the label 7"),
    ],
)
def test_samples_that_do_not_fit_are_refused(samples, error, message):
    model = secateur.capture(nn.Linear(8, 3), torch.zeros(2, 8))
    with pytest.raises(error, match=message):
        secateur.run(STEPS, model=model, dataset=secateur.load_dataset(DataLoader(samples, 3)))
