"""PyTorch as a runtime, and `model.pt2`: a program from `torch.export`."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature
from keyword import iskeyword
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from secateur.model.graph import Stored, map_leaves
from secateur.model.inputs import Inputs, placeholders, resized
from secateur.model.module import Model
from secateur.runtimes.base import Call, Runtime
from secateur.runtimes.portable import drop_assertions, without_devices
from secateur.spec.errors import ExportError
from secateur.spec.models import CARD_FILE, Card


class TorchRuntime(Runtime):
    @property
    def version(self) -> str:
        return torch.__version__

    def compile(self, model: Model, *, checked: bool) -> Callable[..., Any]:
        module = deepcopy(export_program(model).module() if checked else model)
        return partial(_call, module.to(self.target.device), model.card)

    def load(self, artifact: Callable[..., Any], inputs: Inputs) -> Call:
        inputs = tuple(tensor.to(self.target.device) for tensor in inputs)

        @torch.inference_mode()
        def call() -> None:
            artifact(*inputs)
            if self.target.device == "cuda":
                torch.cuda.synchronize()

        if self.target.device == "cuda":  # the model has been checked on the CPU alone
            try:
                call()
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                raise ExportError(f"torch cannot run it on the GPU: {reason:.300}") from error
        return call

    @contextmanager
    def timing(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self.target.threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def export_program(model: Model) -> ExportedProgram:
    """The model, which must be on the CPU and in eval mode, with its free dimensions free."""
    # The example is saved with the program, so it is fresh zeros rather than anyone's data.
    # Its free sides are odd multiples of their step, which export can conclude nothing from.
    sides = resized(model.card, 1, 3)
    inputs = tuple(torch.zeros_like(x, device="cpu") for x in placeholders(model.card, 2, **sides))
    dynamic = {
        spec.name: {axis: Dim.DYNAMIC for axis, size in enumerate(spec.shape) if type(size) is str}
        for spec in model.card.signature
    }
    # Autograd forbids some writes in place, such as into a piece of a split.
    with quiet(), torch.set_grad_enabled(not model.graph.writes_in_place):
        program = torch.export.export(
            _Plain(_respelt(without_devices(model))),
            *_arguments(model.card, inputs),
            dynamic_shapes=dynamic,
        )
    drop_assertions(program, on_sizes=bool(sides))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths on this machine, and the same for every node
    return program


def write_program(program: ExportedProgram, card: Card, path: Path) -> None:
    with quiet():
        torch.export.save(program, path, extra_files={CARD_FILE: card.model_dump_json()})


def load_program(path: Path, card: Card) -> Callable[..., Any]:
    """Only for files that we wrote: `torch.export.load` trusts what it reads."""
    with quiet():
        return partial(_call, torch.export.load(path).module(), card)


def _arguments(card: Card, inputs: Inputs) -> tuple[Inputs, dict[str, Tensor]]:
    """A program takes each input either by place or by name, and never the other way."""
    if card.signature[0].keyword:
        return (), {spec.name: x for spec, x in zip(card.signature, inputs, strict=True)}
    return inputs, {}


def _call(module: nn.Module, card: Card, *inputs: Tensor) -> Any:
    args, kwargs = _arguments(card, inputs) if card.inputs else (inputs, {})
    return module(*args, **kwargs)


class _Plain(nn.Module):
    """A model's layers without its own attributes, which would hide a child called `layers`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(model)[table]
        self.training = False

        def forward(*args: Tensor, **kwargs: Tensor) -> Any:
            return model.forward(*args, **kwargs)

        # A program's inputs are named after the forward's parameters.
        names = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in model.graph.inputs]
        forward.__signature__ = Signature(names)  # type: ignore[attr-defined]
        self.forward = forward


def _respelt(model: Model) -> Model:
    """A program is Python source in a `GraphModule`, so `class` and `graph` get an underscore."""
    taken = set(dir(fx.GraphModule(nn.Module(), fx.Graph())))

    def spell(key: str) -> str:
        parts = enumerate(key.split("."))
        return ".".join(p + "_" * (iskeyword(p) or (not i and p in taken)) for i, p in parts)

    def rename(leaf: Any) -> Any:
        return Stored(spell(leaf.name)) if isinstance(leaf, Stored) else leaf

    old = model.graph
    if all(spell(key) == key for key in [*old.roles, *old.aliases]):
        return model
    graph = replace(
        old,
        nodes=tuple(replace(n, args=map_leaves(rename, dict(n.args)), scope="") for n in old.nodes),
        roles={spell(key): role for key, role in old.roles.items()},
        aliases={spell(alias): spell(key) for alias, key in old.aliases.items()},
    )
    return Model(graph, {spell(key): t for key, t in model.tensors().items()}, model.card)


@contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn about their own internals. Their files are checked by running them."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
