"""Writing ONNX files with torch's exporters, and running them in ONNX Runtime."""

import warnings

import onnxruntime
import torch


def export(module, inputs, path, free=None, names=("images",), **options):
    """By the TorchScript exporter, which is quick and made most files. `free` names axes."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    options = {"dynamo": False, "opset_version": 13} | options
    if free:
        options["dynamic_axes"] = dict.fromkeys(names, free)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), inputs, path, input_names=[*names], verbose=False, **options
        )
    return path


def run(path, **inputs):
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return [*map(torch.from_numpy, onnxruntime.InferenceSession(path).run(None, arrays))]
