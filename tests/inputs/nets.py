"""A tiny BERT with its sentences, and a net that takes an image and a vector."""

from functools import cache

import numpy as np
import torch
import transformers
from torch import nn

import secateur
from tests.train.lab import pictures

VOCABULARY, LENGTH = 30, 12


def sentences(count, seed, length=LENGTH, padding=0):
    """Of the class 1 where most tokens are odd. `padding` is the id at the masked positions."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    odd = random.random((count, length)) < 0.15 + 0.7 * labels[:, None]
    mask = np.arange(length) < random.integers(length // 2, length + 1, (count, 1))
    ids = 2 * random.integers(1, VOCABULARY // 2, (count, length)) + odd
    return {"input_ids": np.where(mask, ids, padding), "attention_mask": mask.astype(int)}, labels


def tensors(inputs):
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


def text_data(padding=0):
    arrays = {}
    for seed, (split, count) in enumerate({"train": 160, "val": 32, "test": 60}.items()):
        arrays[f"x_{split}"], arrays[f"y_{split}"] = sentences(count, seed, padding=padding)
    return secateur.load_dataset(arrays)


def bert(kind=transformers.BertForSequenceClassification, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 40}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, num_attention_heads=4, **sizes, **options
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(config).eval()


@cache
def trained_bert():
    model = secateur.capture(bert(), tensors(sentences(2, 0)[0]))
    step = {"type": "train", "epochs": 4, "lr": 3e-3, "batch_size": 16}
    return secateur.run([step], model=model, dataset=text_data()).model


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.ears = nn.Sequential(nn.Linear(5, 16), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 4))

    def forward(self, features, image):
        return self.head(torch.cat([self.eyes(image).flatten(1), self.ears(features)], 1))


def fused_arrays():
    """The image tells one bit of the class and the vector the other, under flat names."""
    arrays = {}
    for seed, (split, count) in enumerate({"train": 256, "test": 80}.items()):
        images, high = pictures(count, seed, classes=2)
        features = np.random.default_rng(seed).normal(0, 0.3, (count, 5))
        low = np.arange(count) % 2
        features[:, 0] += 2 * low - 1
        arrays |= {f"{split}_image": images, f"{split}_features": features}
        arrays[f"{split}_labels"] = 2 * high + low
    return arrays
