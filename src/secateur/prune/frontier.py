"""All the calibration images, held part of the way through a model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from secateur.model.execution import Frame
from secateur.model.graph import INPUT, Graph, leaves
from secateur.prune.calibration import Calibration

_RESIDENT_BYTES = 2**30


class Frontier:
    """Moves one layer at a time, so that refitting a whole model costs one pass.

    The batches beyond the first `resident` images, or beyond a gibibyte, wait in `folder`.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        calibration: Calibration,
        resident: int,
        folder: Path,
    ) -> None:
        self._graph, self._tensors, self._device = graph, tensors, calibration.device
        self._resident, self._folder = resident, folder
        self._place = {node.name: place for place, node in enumerate(graph.nodes)}
        self._done = self._held_bytes = 0
        self._sizes: list[int] = []
        self._held: dict[int, dict[str, Any]] = {}
        folder.mkdir()
        for index, images in enumerate(calibration.batches()):
            self._sizes.append(len(images))
            self._put(index, {INPUT: images})

    def advance(self, name: str, *, inclusive: bool) -> Iterator[Frame]:
        """Run each batch up to the named node, or through it, and show it."""
        stop = self._place[name] + inclusive
        nodes, self._done, self._held_bytes = self._graph.nodes[self._done : stop], stop, 0
        for index, size in enumerate(self._sizes):
            frame = Frame(self._take(index), self._tensors.__getitem__, size, self._device)
            for node in nodes:
                frame.values[node.name] = frame.call(node)
                for expired in self._graph.expiring[node.name]:
                    del frame.values[expired]
            self._put(index, frame.values)
            yield frame

    def _put(self, index: int, values: dict[str, Any]) -> None:
        self._held_bytes += sum(tensor.nbytes for tensor in leaves(values))
        if index * self._sizes[0] < self._resident and self._held_bytes <= _RESIDENT_BYTES:
            self._held[index] = values
        else:
            torch.save(values, self._folder / str(index))

    def _take(self, index: int) -> dict[str, Any]:
        if index in self._held:
            return self._held.pop(index)
        return torch.load(self._folder / str(index), weights_only=True)
