"""Time a text classifier's ONNX files against ONNX Runtime's own, with nothing of Secateur's.

    python benchmarks/time_text.py ORG/NAME text-out/dense.onnx text-out/model.int8.onnx

The named model is exported, fused by ONNX Runtime's optimiser for transformers, and quantised
dynamically. One text of 32 tokens, one thread; the files take turns.
"""

import statistics
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from text_peer import peers, runner
from time_onnx import ROUNDS, seconds

LENGTH = 32
INPUTS = {
    "input_ids": np.arange(1000, 1000 + LENGTH)[None],
    "attention_mask": np.ones((1, LENGTH)),
    "token_type_ids": np.zeros((1, LENGTH)),
}

if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        paths = [*peers(sys.argv[1], Path(scratch)), *map(Path, sys.argv[2:])]
        calls = [partial(runner(path), INPUTS) for path in paths]
    rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
    for place, path in enumerate(paths):
        float_, int8 = (statistics.median(r[n] / r[place] for r in rounds) for n in (0, 1))
        print(
            f"{path.name}: {float_:.2f} times the optimised file's speed, {int8:.2f} times int8's"
        )
