"""A model in forms that need no Secateur: an exported program, and ONNX."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from keyword import iskeyword
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from secateur.loading.cards import CARD_FILE
from secateur.model.graph import INPUT, Graph, Stored, leaves, map_leaves
from secateur.model.module import Model
from secateur.runtimes.translation import BATCH, OPSET, translate


class _Plain(nn.Module):
    """A model's layers without its own attributes, which would hide a child called `layers`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(model)[table]
        self._run = model.forward
        self.training = False

    def forward(self, input: Tensor) -> Any:
        return self._run(input)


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
    graph = Graph(
        tuple(replace(n, args=map_leaves(rename, dict(n.args)), scope="") for n in old.nodes),
        old.output,
        {spell(key): role for key, role in old.roles.items()},
        {spell(alias): spell(key) for alias, key in old.aliases.items()},
    )
    return Model(graph, {spell(key): t for key, t in model.tensors().items()}, model.card)


def export_program(model: Model) -> ExportedProgram:
    """The model, which must be on the CPU and in eval mode, with its batch size free."""
    # The example is saved with the program, so it is fresh zeros rather than anyone's data.
    example = torch.zeros(2, *model.card.input_size)
    with _quiet():
        program = torch.export.export(
            _Plain(_respelt(model)), (example,), dynamic_shapes=({0: Dim.DYNAMIC},)
        )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths on this machine, and the same for every node
    return program


def write_program(program: ExportedProgram, model: Model, path: Path) -> None:
    with _quiet():
        torch.export.save(program, path, extra_files={CARD_FILE: model.card.model_dump_json()})


def load_program(path: Path) -> nn.Module:
    """Only for files that we wrote: `torch.export.load` trusts what it reads."""
    with _quiet():
        return torch.export.load(path).module()


def translate_onnx(model: Model) -> onnx.ModelProto:
    """The quick way, which raises NotImplementedError for all but the common operators."""
    return translate(model, _output_names(model.graph.output))


def export_onnx(program: ExportedProgram, model: Model) -> onnx.ModelProto:
    """The general way, by torch's exporter."""
    with _quiet():
        exported: Any = torch.onnx.export(
            program,
            input_names=[INPUT],
            output_names=_output_names(model.graph.output),
            opset_version=OPSET,
            verbose=False,
        )
        exported.rename_axes({exported.model.graph.inputs[0].shape[0].value: BATCH})
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()
    return exported.model_proto


def write_onnx(proto: onnx.ModelProto, model: Model, path: Path) -> None:
    onnx.helper.set_model_props(proto, {CARD_FILE: model.card.model_dump_json()})
    onnx.save(proto, path)


def load_onnx(path: Path) -> Callable[[Tensor], list[Tensor]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # failures are raised; they need not be printed as well
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: [torch.from_numpy(y) for y in session.run(None, {INPUT: x.numpy()})]


def _output_names(output: Any) -> list[str]:
    """`output` for a single tensor, a flat dict's keys, and otherwise `output_0` and so on."""
    count = sum(leaf is not None for leaf in leaves(output))
    if isinstance(output, dict) and len(output) == count and INPUT not in output:
        return list(output)
    return [f"output_{index}" for index in range(count)] if count > 1 else ["output"]


@contextmanager
def _quiet() -> Iterator[None]:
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
