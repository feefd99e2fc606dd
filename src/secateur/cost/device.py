"""Timing ONNX files on the user's own device, where there is ONNX Runtime and no torch."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from secateur.cost.latency import Stopwatch
from secateur.cost.turns import FINE, take_turns
from secateur.host import cpu_cores
from secateur.spec.errors import InvalidModelError, InvalidRequestError, MeterError
from secateur.spec.models import BATCH, CARD_FILE, Card
from secateur.spec.speed import Comparison, Target

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def time_files(
    files: Iterable[tuple[str, Path]], target: Target
) -> Iterator[tuple[str, Comparison]]:
    """Each named file in turns with the first, which cancels a small device's throttling.

    Only those two are loaded at any time.
    """
    if target.threads > (cores := cpu_cores()):
        raise MeterError(f"threads: this device has {cores} cores; ask for no more")
    first = None
    for name, file in files:
        stopwatch = _stopwatch(file, target)
        first = first or stopwatch
        yield name, take_turns([first, stopwatch], "latency", FINE)


def _stopwatch(file: Path, target: Target) -> Stopwatch:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = target.threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return Stopwatch(partial(session.run, None, _inputs(session, target)), target)
    except InvalidRequestError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise InvalidModelError(
            f"{file.name} does not run in ONNX Runtime {onnxruntime.__version__} "
            f"({str(error).strip():.300}); give an .onnx file, or upgrade onnxruntime"
        ) from None


def _inputs(session: onnxruntime.InferenceSession, target: Target) -> dict[str, NDArray[Any]]:
    """Noise, token 0 and masks that hide nothing, at the sizes that the file's card refers to."""
    text = session.get_modelmeta().custom_metadata_map.get(CARD_FILE)
    card = Card.model_validate_json(text) if text else None
    sizes = {**(card.dims if card else {}), BATCH: target.batch}
    sizes |= {"sequence": target.length} if target.length else {}
    random, inputs = np.random.default_rng(0), {}
    for place, given in enumerate(session.get_inputs()):
        spec = card.signature[place] if card else None
        shape = []
        for axis, size in enumerate(given.shape):
            if not isinstance(size, int):
                name = spec.shape[axis] if spec else "sequence" if axis else BATCH
                size = name if isinstance(name, int) else sizes.get(name)
            if size is None:
                raise InvalidRequestError(f"length: {given.name} has a free size; give --length")
            shape.append(size)
        kind = given.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype(_NUMPY_NAMES.get(kind, kind))
        if spec and spec.mask:
            inputs[given.name] = np.full(shape, spec.mask == "real", dtype)
        else:
            inputs[given.name] = (random.normal(size=shape) * (dtype.kind == "f")).astype(dtype)
    return inputs
