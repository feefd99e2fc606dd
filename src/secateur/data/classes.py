"""Class names: merging them across splits."""

from collections.abc import Collection, Iterable, Sequence

from secateur.spec.class_names import are_numbers, find_by_name, fold, listed
from secateur.spec.errors import InvalidDatasetError


def unite(
    splits: Iterable[Collection[str]], given: Sequence[str] | None
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes of all splits, and the position among them of every spelling.

    Spellings that differ only in case or separators are one class, unless one split has both.
    """
    spelling: dict[str, str] = {}
    first: dict[str, str] = {}
    for names in splits:
        known = dict(first)
        taken = {spelling[name] for name in names if name in spelling}
        for name in sorted(set(names) - set(spelling)):
            earlier = known.pop(fold(name), name)
            spelling[name] = name if earlier in taken else earlier
            first.setdefault(fold(name), name)
    found = set(spelling.values())
    classes = sorted(sorted(found), key=int) if are_numbers(found) else sorted(found)
    places = _place_among(classes, given) if given else range(len(classes))
    position = dict(zip(classes, places, strict=True))
    return tuple(given or classes), {name: position[same] for name, same in spelling.items()}


def _place_among(classes: Sequence[str], given: Sequence[str]) -> list[int]:
    places = find_by_name(classes, given)
    if len(places) < len(classes) and are_numbers(classes) and not are_numbers(given):
        places = {name: int(name) for name in classes if int(name) < len(given)}
    if missing := [name for name in classes if name not in places]:
        raise InvalidDatasetError(
            f"the labels {listed(missing)} are not among the {len(given)} `classes` given; "
            "name every class, or leave the option out"
        )
    return [places[name] for name in classes]
