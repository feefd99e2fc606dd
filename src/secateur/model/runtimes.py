"""A model in forms that need no Secateur: an exported program, and ONNX."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from secateur.model.graph import leaves
from secateur.model.module import Model
from secateur.spec.errors import ExportError

ONNX_INPUT = "input"
ONNX_OPSET = 20
MAX_ONNX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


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


def export_program(model: Model) -> ExportedProgram:
    """The model, which must be on the CPU and in eval mode, with its batch size free."""
    # The example is saved with the program, so it is fresh zeros rather than anyone's data.
    example = torch.zeros(2, *model.card.input_size)
    with _quiet():
        program = torch.export.export(_Plain(model), (example,), dynamic_shapes=({0: Dim.DYNAMIC},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths on this machine, and the same for every node
    return program


def load_program(path: Path) -> nn.Module:
    """Only for files that we wrote: `torch.export.load` trusts what it reads."""
    with _quiet():
        return torch.export.load(path).module()


def write_onnx(program: ExportedProgram, model: Model, path: Path) -> None:
    if sum(tensor.nbytes for tensor in model.tensors().values()) > MAX_ONNX_BYTES:
        raise ExportError("one ONNX file holds at most 2 GB; use the .pt2")
    with _quiet():
        exported = torch.onnx.export(
            program,
            input_names=[ONNX_INPUT],
            output_names=_output_names(model.graph.output),
            opset_version=ONNX_OPSET,
            verbose=False,
        )
        assert exported is not None
        exported.rename_axes({exported.model.graph.inputs[0].shape[0].value: "batch"})
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()
    exported.save(path, external_data=False)


def load_onnx(path: Path) -> Callable[[Tensor], list[Tensor]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # failures are raised; they need not be printed as well
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: [torch.from_numpy(y) for y in session.run(None, {ONNX_INPUT: x.numpy()})]


def _output_names(output: Any) -> list[str]:
    """`output` for a single tensor, a flat dict's keys, and otherwise `output_0` and so on."""
    count = sum(leaf is not None for leaf in leaves(output))
    if isinstance(output, dict) and len(output) == count and ONNX_INPUT not in output:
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
