"""ImageNet's classes, which go by WordNet ids and by several English names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

CLASSES = 1000


def are_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name, re.IGNORECASE) for name in names)


def ids() -> tuple[str, ...]:
    """In the order of a model's outputs."""
    return tuple(spellings[0] for spellings in _spellings())


def by_meaning(wanted: Sequence[str], offered: Sequence[str]) -> dict[str, int]:
    """The position in `offered` of each name that stands for the same ImageNet class."""
    position = {output: place for place, output in enumerate(_outputs(offered))}
    pairs = zip(wanted, _outputs(wanted), strict=True)
    return {
        name: position[output]
        for name, output in pairs
        if output is not None and output in position
    }


def _outputs(names: Sequence[str]) -> list[int | None]:
    outputs: list[int | None] = []
    for place, name in enumerate(names):
        found = _meanings().get(_key(name), {})
        if len(names) == CLASSES and place in found:  # Two classes are both called "crane".
            outputs.append(place)
            continue
        best = [output for output, rank in found.items() if rank == min(found.values())]
        if len(best) > 1:  # A "Cardigan" is a dog, and a "cardigan" is not.
            best = [output for output in best if name in _spellings()[output]]
        outputs.append(best[0] if len(best) == 1 else None)
    return outputs


@cache
def _meanings() -> dict[str, dict[int, int]]:
    """For each spelling, the outputs that it may mean, and how far down their lists it stands."""
    meanings: dict[str, dict[int, int]] = defaultdict(dict)
    for output, spellings in enumerate(_spellings()):
        for rank, spelling in enumerate(spellings):
            meanings[_key(spelling)].setdefault(output, rank)
    return dict(meanings)


@cache
def _spellings() -> list[tuple[str, ...]]:
    # These take seconds to import, and most datasets never need them.
    from timm.data.imagenet_info import ImageNetInfo
    from torchvision.models import ResNet18_Weights

    info = ImageNetInfo()
    short = ResNet18_Weights.IMAGENET1K_V1.meta["categories"]
    full = [info.index_to_description(output) for output in range(CLASSES)]
    return [
        (info.index_to_label_name(output), short[output], full[output], *full[output].split(", "))
        for output in range(CLASSES)
    ]


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())
