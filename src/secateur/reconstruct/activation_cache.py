"""The activations of the whole calibration set at one point of a graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from secateur.model.execution import Interpreter
from secateur.model.graph import Graph, Node, leaves
from secateur.model.module import Model
from secateur.reconstruct.calibration import Calibration, usual_images

_RESIDENT_BYTES = 2**28
_GPU_SHARE = 0.3  # of its free memory, for each of the two caches


class ActivationCache:
    """Advances one layer at a time, so that refitting a whole model costs one pass.

    The batches beyond the first `resident` images, or beyond the room in memory, wait in `folder`.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: dict[str, Tensor],
        calibration: Calibration,
        resident: int,
        folder: Path,
    ) -> None:
        self._graph, self.tensors = graph, tensors
        self._resident, self._folder = resident, folder
        self._place = {node.name: place for place, node in enumerate(graph.nodes)}
        self._done = self._held_bytes = 0
        self._room = _RESIDENT_BYTES
        if calibration.device.type == "cuda":
            self._room = max(self._room, int(_GPU_SHARE * torch.cuda.mem_get_info()[0]))
        self._starts: list[Interpreter] = []  # each batch's shapes and mask, without its values
        self._held: dict[int, dict[str, Any]] = {}
        folder.mkdir()
        for index, batch in enumerate(calibration.batches()):
            env = Interpreter.start(graph, batch.inputs, tensors.__getitem__, batch.mask)
            self._starts.append(replace(env, values={}))
            self._put(index, env.values)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Interpreter:
        """One batch's interpreter. Running it further leaves the cache as it is."""
        values = self._held.get(index) or torch.load(self._folder / str(index), weights_only=True)
        return replace(self._starts[index], values=dict(values))

    def ahead(self, name: str) -> Sequence[Node]:
        """The nodes from here through the named one."""
        return self._graph.nodes[self._done : self._place[name] + 1]

    def advance(self, name: str, *, inclusive: bool) -> Iterator[Interpreter]:
        """Run each batch up to the named node, or through it, and show it."""
        stop = self._place[name] + inclusive
        nodes, self._done, self._held_bytes = self._graph.nodes[self._done : stop], stop, 0
        for index in range(len(self)):
            env = self[index]
            self._held.pop(index, None)
            env.run(self._graph, nodes)
            self._put(index, env.values)
            yield env

    def _put(self, index: int, values: dict[str, Any]) -> None:
        self._held_bytes += sum(tensor.nbytes for tensor in leaves(values))
        if index * self._starts[0].batch < self._resident and self._held_bytes <= self._room:
            self._held[index] = values
        else:
            torch.save(values, self._folder / str(index))


@contextmanager
def activation_caches(
    student: Model,
    teacher: Model,
    calibration: Calibration,
    graphs: tuple[Graph, Graph] | None = None,
) -> Iterator[tuple[ActivationCache, ActivationCache]]:
    """One for each model, or for `graphs` that order their nodes otherwise.

    Changes to the first one's `tensors` end up in `student`.
    """
    sides = zip((student, teacher), graphs or (student.graph, teacher.graph), strict=True)
    with TemporaryDirectory(prefix="secateur-refit-") as folder:
        ours, theirs = (
            ActivationCache(
                graph,
                calibration.tensors(model),
                calibration,
                usual_images(teacher),
                Path(folder, str(side)),
            )
            for side, (model, graph) in enumerate(sides)
        )
        yield ours, theirs
    for name, tensor in student.tensors().items():
        tensor.copy_(ours.tensors[name])
