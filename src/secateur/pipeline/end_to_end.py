"""The last check: the report's code, the file to deploy and the user's samples, as they were given.

Everything else compares a file with the model in memory on inputs of our own making. This finds
what lies between that and the user: a scale, a crop, a name, or the wrong output.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.data.batch import Batch
from secateur.data.image_processors import checked_settings
from secateur.data.split import Split
from secateur.evaluation.inference import Predictor, full_precision
from secateur.model.graph import leaves
from secateur.model.module import Model
from secateur.model.readout import returned
from secateur.report.loading_code import loading_code
from secateur.report.wiring import given_samples
from secateur.spec.errors import ExportError
from secateur.spec.previews import Wiring
from secateur.spec.speed import Target
from secateur.spec.text import TOKENIZER_FILE
from secateur.tasks import task_of

_SAMPLES = 5
_ROUNDING = 0.05  # of a tensor's deviation; two libraries resize and sum a little differently
_EXACT = 1e-3  # beyond this, the outputs' difference alone may change an answer


@dataclass(frozen=True)
class DeployedFile:
    name: str
    content: bytes
    noise: float = 0.0
    """The output error that its rounding causes, by which two runtimes may differ too."""


def check_end_to_end(
    file: DeployedFile | None, scored: Model, split: Split, target: Target, wiring: Wiring
) -> None:
    """Raise unless the code gives what `scored` gives on the split's own batches.

    With no file, only its preparing of the samples is checked. It goes by most of the samples:
    rounding can settle a near tie either way, but not on every one.
    """
    card, few = scored.card, split.subset(_SAMPLES, 0)
    given: dict[str, Any] = {}

    def refer(key: str, value: Any) -> str:
        given[key] = value
        return f"given[{key!r}]"

    code = loading_code(file.name if file else "", card, target, wiring, refer)
    if card.processor:
        given["processor"], given["settings"] = checked_settings(card.processor)
    scope: dict[str, Any] = {"given": given, "print": lambda *_: None}
    judge, findings = _Judge(scored, wiring, scope), []
    with TemporaryDirectory() as folder:
        given |= {"file": f"{folder}/model.onnx", "tokenizer": f"{folder}/{TOKENIZER_FILE}"}
        Path(given["tokenizer"]).write_text(card.tokenizer or "", "utf-8")
        _execute(code.imports, scope)
        if file:
            Path(given["file"]).write_bytes(file.content)
            _execute(code.loading, scope)
        for batch, sample in given_samples(few, wiring):
            given |= sample
            _execute(code.preparing, scope)
            fault = judge.of_inputs(batch)
            if file and not fault:
                _execute(code.answering, scope)
                fault = judge.of_answer(file.noise)
            findings.append(fault)
    if 2 * len(faults := [*filter(None, findings)]) > len(findings):
        raise _failure(f"on {len(faults)} of {len(findings)} of your samples, {faults[0]}")


class _Judge:
    """Finds fault with what the code has left in its `scope`, or gives None."""

    def __init__(self, scored: Model, wiring: Wiring, scope: dict[str, Any]) -> None:
        self._scored, self._card, self._wiring, self._scope = scored, scored.card, wiring, scope

    def of_inputs(self, scored: Batch) -> str | None:
        """They may differ by a grey level, or by anything that the model does not notice."""
        prepared = self._prepared()
        if (gap := _gap([*prepared.inputs], [*scored.inputs])) <= _ROUNDING:
            return None
        if gap == torch.inf:
            return "the inputs that it prepares have another shape"
        if _gap(*(self._read(self._run(each)) for each in (prepared, scored))) <= _ROUNDING:
            return None
        return f"the inputs that it prepares are off by {_share(gap)} of their deviation"

    def of_answer(self, noise: float) -> str | None:
        """On the code's own inputs, since one grey level can tip a rounding and all after it."""
        if (form := self._scored.quantization) and form.saturates:
            return None  # the file is for other processors, and this one may overflow
        output = self._run(self._prepared())
        if (gap := _gap(self._found(), self._read(output))) > max(_ROUNDING, 2 * noise):
            return f"its outputs are off by {_share(gap)} of their deviation"
        if gap < _EXACT and not task_of(self._card).reads_alike(self._scope, output):
            return "it reads another answer from the same outputs"
        return None

    @cached_property
    def _predict(self) -> Predictor:
        return Predictor(self._scored, torch.device("cpu"))

    def _prepared(self) -> Batch:
        return Batch.of(self._card, self._first(self._scope["inputs"].values()), None)

    def _first(self, arrays: Iterable[Any]) -> list[Tensor]:
        """A file with a fixed batch is given copies of the one sample."""
        tensors = [torch.from_numpy(np.array(array, order="C")) for array in arrays]
        return [x[:1] for x in tensors] if self._wiring.batch > 1 else tensors

    def _run(self, batch: Batch) -> Any:
        with full_precision():
            return self._predict(batch)

    def _read(self, output: Any) -> list[Tensor]:
        """The outputs that the code reads, in the layout that it leaves them in."""
        tensors, wiring = [x for x in leaves(returned(output)) if x is not None], self._wiring
        if self._card.task_info.all_outputs:
            return tensors
        moved = wiring.channels_last and not wiring.decided
        return [tensors[wiring.output].movedim(3, 1) if moved else tensors[wiring.output]]

    def _found(self) -> list[Tensor]:
        outputs = self._scope["outputs"]
        if self._card.task_info.all_outputs:
            return self._first(outputs[place] for place in range(len(outputs)))
        return self._first([outputs])


def _gap(found: list[Tensor], expected: list[Tensor]) -> float:
    """The worst tensor's RMS difference over its deviation; of whole numbers, the unequal share."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return torch.inf
    gaps = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        if not theirs.is_floating_point():
            gaps.append(float((ours != theirs).float().mean()))
            continue
        ours, theirs = (x.double().nan_to_num(0, 0, 0) for x in (ours, theirs))
        # One value, or a few alike, have no deviation to speak of.
        spread = theirs.var(correction=0) + _ROUNDING**2 * theirs.square().mean() + 1e-24
        gaps.append(float(((ours - theirs).square().mean() / spread).sqrt()))
    return max(gaps)


def _share(gap: float) -> str:
    return f"{gap:.0%}" if gap < 1 else "more than all"


def _execute(source: str, scope: dict[str, Any]) -> None:
    try:
        exec(source, scope)  # our own text: what a user supplied is in `given`
    except (OSError, MemoryError):
        raise
    except Exception as error:  # runtimes raise every kind of error
        raise _failure(f"it raised {type(error).__name__}: {error!s:.200}") from error


def _failure(cause: str) -> ExportError:
    return ExportError(
        f"the report's code does not give the answers that were scored: {cause}. This is a fault "
        "of Secateur; until it is mended, give the samples as float arrays that are prepared "
        "already, with normalized=true"
    )
