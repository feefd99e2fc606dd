"""Whether another implementation of a decoder computes what this one does."""

import torch
from torch import Tensor

from secateur.language.decoder import Decoder
from secateur.language.forward import OutputLayer, final_states

PROBE = "It's 2025, isn't it?  In 12,345 steps:\n\n  we'll cut a naïve model (by 3.5%)."
"""Text on which the ways of splitting words disagree."""


def probe_ids(model: Decoder) -> Tensor:
    ids = model.opening + model.tokenizer.encode(PROBE, add_special_tokens=False)
    return torch.tensor(ids[: model.architecture.context - 1])


def probe_states(model: Decoder) -> Tensor:
    return final_states(model, [probe_ids(model)], torch.device("cpu"))[0]


def logit_error(model: Decoder, network: torch.nn.Module) -> float:
    """Of a network of `transformers`."""
    with torch.no_grad():
        theirs = network(probe_ids(model)[None]).logits[0].float()
    return relative_error(theirs, OutputLayer(model, torch.device("cpu"))(probe_states(model)))


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The median over tokens, since low precision may be far off for a few of them."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(1).median())


TOLERANCE = 0.15
"""For that error. Rounded activations come to a few percent; a wrong formula comes to far more."""
