"""Real ONNX Runtime sessions, timed by a clock whose readings are known beforehand."""

import time
from pathlib import Path

import numpy as np
import onnxruntime


def charge_by_size(monkeypatch, noise=0.0):
    """Make a run of a file last a millisecond for each of its bytes and each input in the batch.

    The clocks jump ahead by that much, minutes at a time, so the machine's own load is lost in it.
    """
    random, skipped = np.random.default_rng(0), 0.0

    class Session(onnxruntime.InferenceSession):
        def __init__(self, file, *args, **kwargs):
            super().__init__(file, *args, **kwargs)
            self.size = len(file) if isinstance(file, bytes) else Path(file).stat().st_size

        def run(self, outputs, inputs, *args):
            nonlocal skipped
            batch = len(next(iter(inputs.values())))
            skipped += self.size * batch / 1000 * random.lognormal(0, noise)
            return super().run(outputs, inputs, *args)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    for name in ("thread_time", "perf_counter"):
        real = getattr(time, name)
        monkeypatch.setattr(time, name, lambda real=real: real() + skipped)


def onnx_size(model, path):
    """The bytes in the file that a user would get."""
    model.save(path)
    return path.stat().st_size
