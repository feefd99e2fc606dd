"""Class names: merging them across splits, and telling them from a mark for no label."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from secateur.data.dataset import Remarks
from secateur.spec.class_names import are_numbers, counts_from, find_by_name, fold, listed
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

_RARE, _COMMON = 0.05, 0.2  # shares of the samples


def no_label_number(
    counts: Mapping[float, int], options: DatasetOptions, remarks: Remarks
) -> float | None:
    """The number that marks samples with no label: -1 or -100, if no other is negative.

    But -1 is also a class, beside 1 alone, or beside 0 and 1 as the sign of a sentiment.
    """
    if options.ignore_label is not None:
        return options.ignore_label
    negative, given = [value for value in counts if value < 0], options.classes or ()
    if negative not in ([-1], [-100]) or f"{(mark := negative[0]):g}" in given:
        return None
    others, share = counts.keys() - {mark}, counts[mark] / sum(counts.values())
    if any(value % 1 for value in others) and counts[mark] == 1:
        return None
    if mark == -1 and others == {1} and not given:
        return None
    if mark == -1 and others == {0, 1} and not given and share > _RARE:
        if share < _COMMON:
            raise InvalidDatasetError(
                f"{share:.0%} of the labels are -1, beside 0 and 1; state ignore_label=-1 if those "
                "have no label, or classes=['-1', '0', '1'] if it is a class"
            )
        remarks.notes.append("-1 is taken for a class. If it is no label, state `ignore_label`.")
        return None
    remarks.notes.append(f"{mark:g} is taken for no label. To keep it, list it in `classes`.")
    return mark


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
        first = counts_from(classes, len(given))
        places = {name: int(name) - first for name in classes if int(name) - first < len(given)}
    if missing := [name for name in classes if name not in places]:
        raise InvalidDatasetError(
            f"the labels {listed(missing)} are not among the {len(given)} `classes` given; "
            "name every class, or leave the option out"
        )
    return [places[name] for name in classes]
