"""Quantising a live module, and running a file with nothing of Secateur's."""

from collections import Counter

import onnx
import onnxruntime
import torch

import secateur
from tests.train.lab import context_for


def prepared(build, *shape, count=96):
    """A seeded net, its captured form with a context of random data, and other inputs."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net, x = build().eval(), torch.randn(count + 32, *shape)
    model = secateur.capture(net, x[:2])
    return net, model, context_for(model, secateur.load_dataset({"x": x[:count]})), x[count:]


def answers(file, *inputs):
    session = onnxruntime.InferenceSession(file)
    given = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, given)[0])


def error(got, wanted):
    return float((got - wanted.detach()).square().mean().sqrt() / wanted.detach().std())


def kernels(file, folder):
    """The operators that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(file, options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)
