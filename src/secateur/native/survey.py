"""One run of the uncut module, which shows what has become of each of its layers."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from secateur.model.graph import leaves, map_leaves
from secateur.model.inputs import Inputs
from secateur.model.layers import CONVOLUTIONS
from secateur.native.lockstep import WatchingCalls
from secateur.native.stand_ins import ModuleCall


@dataclass(frozen=True)
class LayerSurvey:
    computed: set[str]
    """The layers that run on a weight which is not their parameter, as with weight norm."""
    dropped: dict[str, ModuleCall]
    """The modules that the outputs need but the cut model lacks, outermost first, with a call."""
    idle: list[str]
    """Those that the outputs never needed, such as a head for training."""


def survey(
    module: nn.Module, call: Callable[..., Any], inputs: Inputs, kept: Collection[str]
) -> LayerSurvey:
    """`kept` has the keys of the cut model's tensors, and `call` runs the module."""
    modules = dict(module.named_modules())
    living = {key[:end] for key in kept for end, letter in enumerate(key) if letter == "."}
    absent = {
        path: [*child.parameters()]
        for path, child in modules.items()
        if path and path not in living and any(True for _ in child.parameters())
    }
    weights = {id(parameter): key for key, parameter in module.named_parameters()}
    calls: dict[str, ModuleCall] = {}
    running: list[str] = []
    computed: set[str] = set()

    def enter(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        running.append(path)
        if path in absent:
            calls[path] = ModuleCall(*map_leaves(_snapshot, [args, kwargs]))

    def leave(_: nn.Module, _args: Any, output: Any) -> None:
        if (path := running.pop()) in calls:
            ends = calls[path].first, next(leaves(output), None)
            shapes = {getattr(end, "shape", None) for end in ends}
            calls[path] = calls[path]._replace(reshapes=len(shapes) > 1)

    def seen(kind: str, arguments: list[int], _: Any) -> None:
        if kind in ("linear", *CONVOLUTIONS) and arguments[1] not in weights:
            computed.add(running[-1])

    module.requires_grad_(False)
    lacking = [p for p in dict.fromkeys(leaves(absent)) if p.is_floating_point()]
    with ExitStack() as hooks, torch.enable_grad(), torch.random.fork_rng(devices=[]):
        for path, child in modules.items():
            hook = partial(enter, path)
            hooks.enter_context(child.register_forward_pre_hook(hook, with_kwargs=True))
            hooks.enter_context(child.register_forward_hook(leave))
        for parameter in lacking:
            parameter.requires_grad_()
        with WatchingCalls(seen):
            output = call(*(tensor.clone() for tensor in inputs))
    needed = _parameters_behind(output)
    unneeded = [path for path, held in absent.items() if needed.isdisjoint(held)]
    return LayerSurvey(computed, {p: calls[p] for p in calls if p not in unneeded}, unneeded)


def _snapshot(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _parameters_behind(output: Any) -> set[Tensor]:
    """The leaves of autograd's graph, found without the cost of a backward pass."""
    waiting = [x.grad_fn for x in leaves(output) if isinstance(x, Tensor)]
    seen = set()
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return {step.variable for step in seen if hasattr(step, "variable")}
