"""The sizes that modules keep as plain attributes, such as a count of heads.

Nothing says what such a number means. What it may have become is read from the shapes around it,
and running the module decides among those values.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor, nn

from secateur.model.graph import leaves
from secateur.model.module import Model

_SIZE_NAME = re.compile(r"head|dim|feat|chan|chs|hidden|embed|planes|classes|labels")
"""What the forward never reads cannot be checked, so there the name must speak of a width too."""
_LIKELIEST = 30  # changes, which are then tried alone and together
_TOGETHER = 3  # attributes: heads, and the widths of keys and of values
_PER_CHANGE = 6  # ranks that one more change costs, so that most single ones come first


class Change(NamedTuple):
    module: nn.Module
    name: str
    value: Any

    def make(self) -> "Change":
        """Returns the change that undoes it."""
        undo = self._replace(value=getattr(self.module, self.name))
        setattr(self.module, self.name, self.value)
        return undo


@dataclass(frozen=True)
class Surroundings:
    """The sizes in and around one module."""

    axes: Sequence[Mapping[int, set[int]]]
    """What each length of its tensors' axes has become: of its own, its children's, and so on."""
    shapes: Sequence[Sequence[Any]]
    """The shapes and the arguments in its own part of the cut graph."""

    @property
    def sizes(self) -> set[int]:
        return {size for size in leaves(self.shapes) if type(size) is int}

    def nearest(self, old: int) -> set[int]:
        """What the nearest axes of this length have become."""
        return next((level[old] for level in self.axes if old in level), set())

    def scaled(self, old: int) -> set[int]:
        """The number, shrunk as much as any axis was."""
        pairs = ((was, new) for level in self.axes for was in level for new in level[was])
        return {old * new // was for was, new in pairs if new < was and old * new % was == 0}

    def candidates(self, old: Any) -> list[Any]:
        """What an attribute may have to be now, the likeliest first."""
        if not isinstance(old, int):
            runs = [*self.shapes, *(shape[-len(old) :] for shape in self.shapes)]
            fitting = (run for run in runs if len(run) == len(old) and _is_size(run))
            return [old, *map(type(old), dict.fromkeys(map(tuple, fitting)))]
        nearest, scaled, sizes = self.nearest(old), self.scaled(old), self.sizes
        tiers = [nearest & sizes, scaled & sizes, nearest, sizes, scaled]
        smaller = (new for tier in tiers for new in sorted(tier, reverse=True) if 0 < new < old)
        return [old, *dict.fromkeys(smaller)]

    def certain(self, old: int) -> int | None:
        """The new value, if the old one is gone and only one thing can have replaced it."""
        found = self.nearest(old) or self.scaled(old) & self.sizes
        return min(found) if len(found) == 1 and old not in self.sizes else None


class SizeAttributes:
    def __init__(
        self, modules: Mapping[str, nn.Module], model: Model, uncut: Mapping[str, Tensor]
    ) -> None:
        """`modules` are those whose attributes are open, and `uncut` the source's tensors."""
        self._modules, self._surroundings = modules, _surroundings(model, uncut)
        self._old = {
            path: {name: old for name, old in vars(module).items() if _is_size(old)}
            for path, module in modules.items()
        }
        self._helped: set[frozenset[tuple[type, str]]] = set()

    def remember(self, changes: Sequence[Change]) -> None:
        """What mended one block is tried first in the next of its class."""
        self._helped.add(_targets(changes))

    def certain(self) -> Iterator[Change]:
        for path, sizes in self._old.items():
            for name, old in sizes.items():
                named = isinstance(old, int) and _SIZE_NAME.search(name.lower())
                if named and (new := self._surroundings[path].certain(old)):
                    yield Change(self._modules[path], name, new)

    def proposals(self, suspects: Sequence[str]) -> list[tuple[Change, ...]]:
        """Sets of changes to these modules, the likeliest first."""
        ranked = []
        for distance, path in enumerate(path for path in suspects if self._old.get(path)):
            module = self._modules[path]
            for name, old in self._old[path].items():
                values = self._surroundings[path].candidates(old)
                others = (value for value in values if value != getattr(module, name))
                ranked += [(distance + n, Change(module, name, v)) for n, v in enumerate(others)]
        changes = [change for _, change in sorted(ranked, key=lambda each: each[0])][:_LIKELIEST]
        sets = [
            places
            for count in range(1, _TOGETHER + 1)
            for places in combinations(range(len(changes)), count)
            if len({changes[place][:2] for place in places}) == count
        ]
        sets.sort(key=lambda places: sum(places) + _PER_CHANGE * len(places))
        proposals = (tuple(changes[place] for place in places) for places in sets)
        return sorted(proposals, key=lambda each: _targets(each) not in self._helped)


def _targets(changes: Sequence[Change]) -> frozenset[tuple[type, str]]:
    return frozenset((type(change.module), change.name) for change in changes)


def _is_size(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(type(each) is int for each in value)
    return type(value) is int and value > 1


def _surroundings(model: Model, uncut: Mapping[str, Tensor]) -> dict[str, Surroundings]:
    axes: dict[str, list[dict[int, set[int]]]] = defaultdict(list)
    for key, tensor in model.tensors().items():
        if key in uncut:
            parts = key.split(".")[:-1]
            for depth in range(len(parts) + 1):
                levels = axes[".".join(parts[: len(parts) - depth])]
                levels += [{} for _ in range(depth + 1 - len(levels))]
                for old, new in zip(uncut[key].shape, tensor.shape, strict=False):
                    levels[depth].setdefault(old, set()).add(new)
    shapes: dict[str, list[Sequence[Any]]] = defaultdict(list)
    for node in model.graph.nodes:
        tensors = leaves([model.shapes.values[node.name], model.shapes[node.operands]])
        # Without the batch, and the axes' own numbers, which look like small sizes.
        shapes[node.scope] += [x.shape[1:] for x in tensors if isinstance(x, Tensor)]
        written = (value for name, value in node.args.items() if "dim" not in name)
        shapes[node.scope] += [v if isinstance(v, list) else [v] for v in written]
    found = {path: Surroundings(axes[path], shapes[path]) for path in {*axes, *shapes}}
    return defaultdict(lambda: Surroundings([], []), found)
