"""Class names: ImageNet's, and how a name that someone typed finds a model's output."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import distribution


@cache
def imagenet() -> dict[str, str]:
    """ImageNet's thousand classes in output order: WordNet id -> a unique English name."""

    def lines(name: str) -> list[str]:
        # Read from timm's files, since importing timm would import torch.
        return distribution("timm").locate_file(f"timm/data/_info/{name}").read_text().splitlines()

    lemmas = dict(line.split("\t") for line in lines("imagenet_synset_to_lemma.txt"))
    names = {synset: lemmas[synset] for synset in lines("imagenet_synsets.txt")}
    uses = Counter(names.values())  # "crane" is both a bird and a machine
    return {key: name if uses[name] == 1 else f"{name}, {key}" for key, name in names.items()}


def find_classes(names: Iterable[str], classes: Sequence[str]) -> dict[str, list[int]]:
    """For each name, the places in `classes` that it may mean: none, one, or several.

    The exact name wins; then the name in any case and punctuation; then a synonym, which is a
    part of "tench, Tinca tinca" or, for ImageNet's classes, a WordNet id or an English name.
    """
    exact, loose, synonyms = (defaultdict[str, list[int]](list) for _ in range(3))
    for index, (name, known) in enumerate(zip(classes, _in_imagenet(classes), strict=True)):
        exact[name].append(index)
        loose[_fold(name)].append(index)
        for synonym in _parts(name) | known:
            synonyms[synonym].append(index)
    return {name: exact[name] or loose[_fold(name)] or synonyms[_fold(name)] for name in names}


def _in_imagenet(classes: Sequence[str]) -> list[set[str]]:
    """ImageNet's names for each class, where it is one of them."""
    entries = [{key, _fold(name), *_parts(name)} for key, name in imagenet().items()]
    # A whole list is known by its order, since every library spells a few names its own way.
    tail = classes[-len(entries) :]
    agreed = sum(not _parts(n).isdisjoint(e) for n, e in zip(tail, entries, strict=False))
    if len(tail) == len(entries) and agreed > 0.9 * len(entries):
        return [set() for _ in classes[: -len(entries)]] + entries
    owners = defaultdict(list)
    for entry in entries:
        for synonym in entry:
            owners[synonym].append(entry)
    found = (owners[_fold(name)] for name in classes)
    return [each[0] if len(each) == 1 else set() for each in found]


def _parts(name: str) -> set[str]:
    return {_fold(part) for part in name.split(",")}


def _fold(name: str) -> str:
    return re.sub(r"[\s_,'-]+", " ", name.casefold()).strip()
