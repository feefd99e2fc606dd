"""`Model.apply_to`: a copy of the user's own module, with the model's cuts and weights."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from secateur.architectures import detectors
from secateur.formats.weights import listing
from secateur.model.comparison import outputs
from secateur.model.editing import was_added
from secateur.model.inputs import Inputs, examples, trials
from secateur.model.module import Model
from secateur.native.advice import refusal, without_step
from secateur.native.attributes import SizeAttributes
from secateur.native.calling import SENTENCE_HEAD, as_function, without_pooling
from secateur.native.grafting import Graft
from secateur.native.idle_layers import fitting
from secateur.native.lockstep import Lockstep, Parting
from secateur.native.survey import survey
from secateur.runtimes.checks import for_inference
from secateur.runtimes.ort import in_float32
from secateur.spec.errors import ExportError, InvalidRequestError, MismatchError
from secateur.tracing.trace import evaluation_copy, unwrapped

_ATTEMPTS = 120
"""At each place where the module parts from the model. One that can be mended takes a few."""


def apply_to(model: Model, net: nn.Module, fixed: Mapping[str, Any]) -> nn.Module:
    _check_request(model, net)
    model, net = without_pooling(for_inference(in_float32(model))), unwrapped(net)
    own, inputs = evaluation_copy(net), examples(model.card, 2)
    source, module = (_as_captured(each, model) for each in (evaluation_copy(net), own))
    uncut = as_function(source, model, fixed)
    keys = [*model.graph.roles, *model.graph.aliases]
    try:
        found = survey(source, uncut, inputs, keys)
    except Exception as error:  # the user's forward may raise anything
        raise MismatchError(
            f"{type(net).__name__} does not run on the model's inputs, or lacks its outputs "
            f"({error!r:.200}); give the module that the model was captured from, and by name "
            "any arguments of the example that were not tensors"
        ) from error
    graft, call = Graft(model, module, source, found), as_function(module, model, fixed)

    others = {p: m for p, m in graft.modules.items() if p not in model.lifted.values()}
    sizes = SizeAttributes(others, model, source.state_dict())
    for change in sizes.certain():
        change.make()
    with fitting({path: graft.modules[path] for path in found.idle}) as narrowed:
        for trial in trials(model.card):
            _bring_in_step(graft, sizes, call, trial)
        if found.idle and not _training_error(source, uncut, inputs):
            _check_training(module, call, inputs, found.idle)
    if narrowed:
        warnings.warn(
            f"{listing(narrowed)} had no part in the model's outputs, but read channels that were "
            "cut. They were narrowed to fit, so train them before using what they give.",
            stacklevel=3,
        )
    like = next((p for p in net.parameters() if p.is_floating_point()), torch.empty(0))
    return own.train().eval().to(like.device, like.dtype)  # `train` drops cached tensors


def _as_captured(module: nn.Module, model: Model) -> nn.Module:
    """A detector was captured up to its filter, in a wrapper that shares its layers."""
    if detectors.is_detector(module):
        return detectors.unfiltered(module, model.card.input_size).eval()
    return module


def _check_request(model: Model, net: object) -> None:
    if not isinstance(net, nn.Module) or isinstance(net, Model | torch.jit.ScriptModule):
        raise InvalidRequestError(
            f"net: give an instance of your own nn.Module, not a {type(net).__name__}"
        )
    if any(was_added(node) and node.kind == "topk" for node in model.graph.nodes):
        raise ExportError(
            "the model merges tokens between its layers, which their own forward does not do; "
            + without_step("merge_tokens", "tokens")
        )
    if any(key.startswith(f"{SENTENCE_HEAD}.") for key in model.graph.roles):
        raise ExportError(
            "the model has layers behind its pooling, which an encoder has no place for; write "
            "it with save_pretrained(folder), and load that with SentenceTransformer"
        )


def _bring_in_step(
    graft: Graft, sizes: SizeAttributes, call: Callable[..., Any], inputs: Inputs
) -> None:
    """Change size attributes, from the input on, until the module computes what the model does."""
    lockstep = Lockstep(graft.model, graft.weights, inputs)

    def get_past(parting: Parting) -> Parting | None:
        for changes in sizes.proposals(parting.suspects)[:_ATTEMPTS]:
            undo = [change.make() for change in changes]
            later = lockstep.run(call, graft.modules)
            if later is None or len(later.matched) > len(parting.matched):
                sizes.remember(changes)
                return later
            for change in undo:
                change.make()
        raise refusal(graft, lockstep.nodes, parting)

    parting = lockstep.run(call, graft.modules)
    while parting:
        parting = get_past(parting)


def _training_error(
    module: nn.Module, call: Callable[..., Any], inputs: Inputs
) -> Exception | None:
    """What the forward raises on its path for training. Layers stay in eval mode, and unchanged."""
    for child in module.modules():
        child.training = bool(child._modules) and not hasattr(child, "running_mean")
    try:
        outputs(call, inputs)
    except Exception as error:  # the user's forward may raise anything
        return error
    return None


def _check_training(
    module: nn.Module, call: Callable[..., Any], inputs: Inputs, idle: list[str]
) -> None:
    if error := _training_error(module, call, inputs):
        raise ExportError(
            f"{idle[0]} runs only in training, and cannot take the cut ({error!r:.200}); remove "
            "it from the module, or add the layers that it reads to the step's `exclude`"
        )
