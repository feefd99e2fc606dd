"""All the calibration images, held part of the way through a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from secateur.model.execution import Interpreter
from secateur.model.graph import INPUT, Graph, Node, leaves
from secateur.model.module import Model
from secateur.reconstruct.calibration import Calibration, usual_images

_RESIDENT_BYTES = 2**30


class ActivationCache:
    """Moves one layer at a time, so that refitting a whole model costs one pass.

    The batches beyond the first `resident` images, or beyond a gibibyte, wait in `folder`.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: dict[str, Tensor],
        calibration: Calibration,
        resident: int,
        folder: Path,
    ) -> None:
        self._graph, self.tensors, self._device = graph, tensors, calibration.device
        self._resident, self._folder = resident, folder
        self._place = {node.name: place for place, node in enumerate(graph.nodes)}
        self._done = self._held_bytes = 0
        self._sizes: list[int] = []
        self._held: dict[int, dict[str, Any]] = {}
        folder.mkdir()
        for index, images in enumerate(calibration.batches()):
            self._sizes.append(len(images))
            self._put(index, {INPUT: images})

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> Interpreter:
        """One batch, where it stands. Running the env further leaves the cache as it is."""
        values = self._held.get(index) or torch.load(self._folder / str(index), weights_only=True)
        return Interpreter(dict(values), self.tensors.__getitem__, self._sizes[index], self._device)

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
        if index * self._sizes[0] < self._resident and self._held_bytes <= _RESIDENT_BYTES:
            self._held[index] = values
        else:
            torch.save(values, self._folder / str(index))


@contextmanager
def activation_caches(
    pruned: Model,
    dense: Model,
    calibration: Calibration,
    reorder: Callable[[Graph], Graph] = lambda graph: graph,
) -> Iterator[tuple[ActivationCache, ActivationCache]]:
    """One for each model. What is done to the first one's `tensors` ends up in `pruned`."""
    resident = usual_images(dense)
    with TemporaryDirectory(prefix="secateur-refit-") as folder:
        student, teacher = (
            ActivationCache(
                reorder(m.graph), calibration.tensors(m), calibration, resident, Path(folder, n)
            )
            for n, m in (("pruned", pruned), ("dense", dense))
        )
        yield student, teacher
    for name, tensor in pruned.tensors().items():
        tensor.copy_(student.tensors[name])
