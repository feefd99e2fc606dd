"""Feeds damaged ONNX files to the reader. Each must load, or be refused cleanly.

python -m benchmarks.fuzz_onnx --seconds 240
"""

import argparse
import tempfile
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import fuzz_readers
from secateur.formats.onnx.rules import RULES

SOUND = """
<ir_version: 9, opset_import: ["" : 17]>
net (float[batch, 3, 8, 8] x) => (float[batch, 5] y)
<int64[1] zero = {0}, int64[1] one = {1}, int64[2] rest = {4, -1}, int64[2] halves = {2, 2},
 float[4] scales = {1, 1, 2, 2}, int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 1}, int64 first = {0}> {
    a = Conv <pads = [1, 1, 1, 1], strides = [2, 2], group = 1> (x, w, b)
    gate = Sigmoid (a)
    c = Mul (a, gate)
    left, right = Split <axis = 1> (c, halves)
    d = Concat <axis = 1> (right, left)
    e = Resize <mode = "linear"> (d, , scales)
    f = Pad (e, pads)
    g = MaxPool <kernel_shape = [3, 3], strides = [3, 3]> (f)
    sizes = Shape (g)
    n = Slice (sizes, zero, one)
    shape = Concat <axis = 0> (n, rest)
    h = Reshape (g, shape)
    i = Transpose <perm = [0, 2, 1]> (h)
    j = LayerNormalization <axis = -1> (i, b, b)
    k = Gather <axis = 1> (j, first)
    y = Gemm <transB = 1> (k, v)
}
"""
PARTS = ("operator", "operator", "wire", "attribute", "constant", "dims", "input", "opset", "name")
NUMBERS = (-(2**63), -(2**31), -9, -2, -1, 0, 1, 2, 3, 7, 64, 2**20, 2**31, 2**63 - 1)


def sound_model() -> onnx.ModelProto:
    model, generator = onnx.parser.parse_model(SOUND), np.random.default_rng(0)
    for name, shape in {"w": (4, 3, 3, 3), "b": (4,), "v": (5, 4)}.items():
        values = generator.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def damage(model: onnx.ModelProto, random: Random) -> None:
    graph, number = model.graph, random.choice(NUMBERS)
    node, tensor = random.choice(graph.node), random.choice(graph.initializer)
    match random.choice(PARTS):
        case "operator":
            node.op_type = random.choice(sorted(RULES))
        case "wire":
            names = [name for each in graph.node for name in each.input]
            node.input[random.randrange(len(node.input))] = random.choice(names)
        case "attribute":
            attribute = random.choice([a for each in graph.node for a in each.attribute])
            if attribute.ints:
                attribute.ints[random.randrange(len(attribute.ints))] = number
            else:
                attribute.i = number
        case "constant" if values := tensor.int64_data or tensor.float_data:
            values[random.randrange(len(values))] = number
        case "dims":
            tensor.dims[:1] = [number]
        case "input":
            random.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = number
        case "opset":
            model.opset_import[0].version = random.randrange(9, 32)
        case "name":
            node.name = random.choice(["/a/__class__/b", "training", "/w/weight/x", "é.." * 500])


def damaged_onnx(random: Random) -> bytes:
    model = sound_model()
    for _ in range(random.randint(1, 2)):
        damage(model, random)
    content = bytearray(model.SerializeToString())
    if random.random() < 0.2:
        content[random.randrange(len(content))] = random.randrange(256)
    return bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    fuzz_readers.READERS["onnx"] = damaged_onnx
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(sound_model(), path := Path(folder, "case"))
        fuzz_readers.load_model(path)  # so that each child starts with torch's imports done
        counts = fuzz_readers.fuzz("onnx", arguments.start, arguments.seconds, path)
    print(f"{counts.total()} cases, {dict(counts)}")
    raise SystemExit(counts.total() > counts["loaded"] + counts["refused"])


if __name__ == "__main__":
    main()
