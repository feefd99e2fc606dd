"""A Hugging Face image model's input and outputs."""

from typing import Any

import torch
from torch import Tensor

from secateur.loading.huggingface.networks import Blueprint, keep_outputs, replace_outputs
from secateur.loading.huggingface.preprocessing import image_card
from secateur.loading.huggingface.repository import Repository
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card, ModelOptions


class VisionModel:
    def __init__(self, repository: Repository, blueprint: Blueprint, options: ModelOptions) -> None:
        if options.input_size and len(options.input_size) != 3:
            raise InvalidRequestError("input_size: an image model's is [channels, height, width]")
        self.blueprint = blueprint
        card = image_card(repository, blueprint.config, options, dense=blueprint.dense)
        self.card = card.model_copy(update={"input_size": options.input_size or card.input_size})

    def attach(self, network: Any) -> tuple[dict[str, Tensor], Card]:
        """Give the network its final outputs. Returns an example of its input, and its card."""
        if self.blueprint.head:
            keep_outputs(network, self.blueprint.outputs)
        else:
            replace_outputs(network, _features)
        images, card = torch.randn(2, *self.card.input_size), self.card
        if self.blueprint.head == "ObjectDetection":
            card = card.model_copy(update={"detections": _layout(network, images[:1])})
        return {"pixel_values": images}, card


def _features(_network: Any, _inputs: Any, output: Any) -> dict[str, Tensor]:
    """A backbone's pooled features; where it pools none, its first token or its maps' means."""
    states, pooled = output.last_hidden_state, output.get("pooler_output")
    if pooled is None:
        pooled = states[:, 0] if states.ndim == 3 else states.mean((2, 3))
    return {"pooler_output": pooled.flatten(1), "last_hidden_state": states}


@torch.no_grad()
def _layout(detector: Any, image: Tensor) -> str:
    """Only the DETRs that score by a softmax have a column more than they have labels."""
    columns = detector(pixel_values=image)["logits"].shape[-1]
    return "detr" if columns > detector.config.num_labels else "detr_sigmoid"
