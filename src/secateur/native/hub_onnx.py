"""A model's ONNX files, under the names that Optimum and sentence-transformers look for."""

from dataclasses import replace
from pathlib import Path

from secateur.model.graph import Graph
from secateur.model.module import Model
from secateur.native.calling import TOKEN_EMBEDDINGS, token_embeddings
from secateur.runtimes.ort import onnx_file, quantized_file
from secateur.spec.onnx_source import OnnxSource
from secateur.spec.runtimes import Precision

ONNX_FILES: dict[Precision | None, str] = {
    None: "onnx/model.onnx",
    "int8": "onnx/model_quantized.onnx",
    "fp16": "onnx/model_fp16.onnx",
    "int4": "onnx/model_q4.onnx",
}


def write_onnx(model: Model, main_input: str, folder: Path) -> list[str]:
    """The float file, and the quantised one if there is one. Gives their names."""
    form, named = model.quantization, _with_hub_names(model, main_input)
    files = {ONNX_FILES[None]: onnx_file(named)}
    if form:
        simulated = Model(form.graph, form.all_tensors(model.tensors()), model.card)
        named.quantization = replace(form, graph=_with_tokens(simulated), file=None)
        files[ONNX_FILES[form.precision]] = quantized_file(named)
    (folder / "onnx").mkdir(exist_ok=True)
    for name, file in files.items():
        (folder / name).write_bytes(file)
    return [*files]


def _with_hub_names(model: Model, main_input: str) -> Model:
    graph = _with_tokens(model)
    inputs = graph.inputs if len(graph.inputs) > 1 else (main_input,)
    outputs = tuple(graph.output) if isinstance(graph.output, dict) else ()
    ends = OnnxSource(input_names=inputs, output_names=outputs, metadata={})
    return Model(graph, model.tensors(), model.card.model_copy(update={"onnx": ends}))


def _with_tokens(model: Model) -> Graph:
    """Those libraries pool an embedder's tokens themselves."""
    if (tokens := token_embeddings(model)) is None:
        return model.graph
    return replace(model.graph, output={TOKEN_EMBEDDINGS: tokens, **model.graph.output})
