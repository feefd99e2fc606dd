"""Time ONNX files against the first of them, with nothing of Secateur's.

    python benchmarks/time_onnx.py dense.onnx small.onnx

One image, one thread. Prints each later file's share of the first one's time.
"""

import statistics
import sys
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


def seconds(call) -> float:
    """In CPU time, so that the script also works on a machine that is shared."""
    call()
    start = time.process_time()
    for _ in range(CALLS):
        call()
    return time.process_time() - start


if __name__ == "__main__":
    calls = [load(path) for path in sys.argv[1:]]
    rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
    print(*(statistics.median(r[i] / r[0] for r in rounds) for i in range(1, len(calls))))
