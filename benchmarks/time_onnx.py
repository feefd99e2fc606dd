"""Time ONNX files against the first of them, with nothing of Secateur's.

    python benchmarks/time_onnx.py [--runtime openvino] dense.onnx small.onnx

One image, one thread. Prints each later file's share of the first one's time.
"""

import argparse
import os
import statistics
import time

import numpy as np
import onnxruntime

ROUNDS, CALLS = 15, 3


def load(path: str):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    (given,) = session.get_inputs()
    inputs = {given.name: np.random.rand(1, *given.shape[1:]).astype(np.float32)}
    return lambda: session.run(None, inputs)


def load_in_openvino(path: str):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(path, "CPU", options | {"ENABLE_CPU_PINNING": False})
    sides = [size.get_length() for size in list(model.input().partial_shape)[1:]]
    image = np.random.rand(1, *sides).astype(np.float32)
    return lambda: model(image)


LOADERS = {"onnxruntime": load, "openvino": load_in_openvino}


def seconds(call) -> float:
    """In CPU time, so that the script also works on a machine that is shared."""
    call()
    start = time.process_time()
    for _ in range(CALLS):
        call()
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+")
    parser.add_argument("--runtime", choices=LOADERS, default="onnxruntime")
    arguments = parser.parse_args()
    calls = [LOADERS[arguments.runtime](path) for path in arguments.files]
    rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
    print(*(statistics.median(r[i] / r[0] for r in rounds) for i in range(1, len(calls))))
