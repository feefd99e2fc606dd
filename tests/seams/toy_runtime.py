"""A runtime that runs a model's ONNX file in the ONNX project's NumPy evaluator."""

from functools import partial

import onnx
from onnx.reference import ReferenceEvaluator

from secateur.runtimes.base import Runtime
from secateur.runtimes.ort import onnx_file


class Reference(Runtime):
    version = onnx.__version__

    def compile(self, model, *, checked):
        return onnx_file(model, checked=checked)

    def load(self, artifact, inputs):
        evaluator = ReferenceEvaluator(artifact)
        feeds = {name: x.numpy() for name, x in zip(evaluator.input_names, inputs, strict=True)}
        return partial(evaluator.run, None, feeds)
