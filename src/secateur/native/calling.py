"""Calling a source's own module as the `Model` that was captured from it is called."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from secateur.loading.huggingface import PREFIX
from secateur.loading.huggingface.pooling import OUTPUT as SENTENCE_EMBEDDING
from secateur.model.graph import Value
from secateur.model.module import Model

TOKEN_EMBEDDINGS = "last_hidden_state"
SENTENCE_HEAD = "sentence_head"
"""Where loading puts the layers that sentence-transformers has behind its pooling."""


def as_function(
    module: nn.Module, model: Model, fixed: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """A function from the model's inputs to those of the module's outputs that the model kept."""
    names, kept = model.graph.inputs, model.graph.output

    def call(*inputs: Tensor) -> Any:
        if len(names) == 1:  # a lone input has lost its name
            output = module(*inputs, **fixed or {})
        else:
            output = module(**dict(zip(names, inputs, strict=True)), **fixed or {})
        if isinstance(output, Mapping) and isinstance(kept, Mapping):
            return {key: output[key] for key in kept}
        return output

    return call


def without_pooling(model: Model) -> Model:
    """The model with the outputs that its class has, where loading has pooled those further."""
    output = model.graph.output
    if (tokens := token_embeddings(model)) is not None:
        output = {TOKEN_EMBEDDINGS: tokens}
    elif (model.card.architecture or "").startswith(PREFIX) and TOKEN_EMBEDDINGS in output:
        output = {TOKEN_EMBEDDINGS: output[TOKEN_EMBEDDINGS]}
    else:
        return model
    return Model(replace(model.graph, output=output), model.tensors(), model.card, model.masks)


def token_embeddings(model: Model) -> Value | None:
    """What a sentence embedder pools: the last sequence that a layer of its encoder gives."""
    output = model.graph.output
    if not (model.card.text and isinstance(output, dict) and SENTENCE_EMBEDDING in output):
        return None
    return next(
        Value(node.name)
        for node in reversed(model.graph.nodes)
        if node.scope
        and not node.scope.startswith(SENTENCE_HEAD)
        and getattr(model.shapes.values[node.name], "ndim", None) == 3
    )
