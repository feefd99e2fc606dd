"""The check that the form makes before Start, against what a job on the same pair does."""

import numpy as np
import pytest
import torch
from torch import nn

import secateur
from secateur.spec.errors import MismatchError
from secateur.spec.pairing import check_pair

COUNT = 24
IMAGES = np.zeros((COUNT, 8, 8, 3), np.uint8)
TURNS = np.arange(COUNT)
DATASETS = {
    "unlabelled": {"x": IMAGES},
    "two classes": {"x": IMAGES, "y": TURNS % 2},
    "four classes": {"x": IMAGES, "y": TURNS % 4},
    "six classes": {"x": IMAGES, "y": TURNS % 6},
    "grey": {"x": IMAGES[..., :1], "y": TURNS % 2},
    "five channels": {"x": np.zeros((COUNT, 5, 8, 8), np.float32), "y": TURNS % 2},
    "vectors": {"x": np.zeros((COUNT, 7), np.float32), "y": TURNS % 2},
    "quantities": {"x": IMAGES, "y": TURNS / 7},
    "masks": {"x": IMAGES, "y": np.tile(np.eye(8, dtype=np.uint8), (COUNT, 1, 1))},
}


def vector(width):
    return nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten(), nn.Linear(2, width))


MODELS = {
    "classifier": (vector(4), {}),
    "stated classifier": (vector(4), {"task": "classification"}),
    "one output": (vector(1), {}),
    "segmenter": (nn.Conv2d(3, 2, 1), {}),
}


def refuses(attempt):
    try:
        attempt()
    except MismatchError:
        return True
    return False


@pytest.mark.parametrize("name", MODELS)
def test_the_check_refuses_the_pairs_that_a_job_refuses(name):
    net, options = MODELS[name]
    model = secateur.capture(net, torch.zeros(2, 3, 8, 8), **options)
    checks, jobs = {}, {}
    for key, arrays in DATASETS.items():
        data = secateur.load_dataset(arrays)
        checks[key] = refuses(lambda data=data: check_pair(model.card, data.summary))
        jobs[key] = refuses(
            lambda data=data: secateur.run([{"type": "analyze"}], model=model, dataset=data)
        )
    if name == "classifier":  # it may be a regressor, and a summary does not count a label's values
        assert (checks.pop("quantities"), jobs.pop("quantities")) == (False, True)
    assert checks == jobs and 0 < sum(jobs.values()) < len(jobs)
