"""Tags of words, in IOB1, IOB2, IOBES or none of them, and the entities that they spell."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from secateur.spec.base import suggest
from secateur.spec.class_names import ClassMatch, are_numbers, fold, listed, match
from secateur.spec.errors import MismatchError
from secateur.spec.models import Card

PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)
OUTSIDE = "O", "o"
_ALIASES = {"L": "E", "U": "S", "M": "I"}  # BILOU's and BMES's names for IOBES


class Tag(NamedTuple):
    prefix: str
    """B, I, E, S or O."""
    kind: str = ""


class Entity(NamedTuple):
    start: int
    end: int
    """The place after its last word."""
    kind: str


def parse_tags(names: Sequence[str]) -> list[Tag]:
    """Beside an `O`, a run of one bare tag is an entity. With none, as of grammar, each word is."""
    bare = "I" if {*OUTSIDE} & {*names} else "S"

    def parse(name: str) -> Tag:
        if found := PREFIXED.fullmatch(name):
            return Tag(_ALIASES.get(found[1].upper(), found[1].upper()), fold(found[2]).upper())
        return Tag("O") if name in OUTSIDE else Tag(bare, fold(name).upper())

    return [*map(parse, names)]


def entities(tags: Sequence[Tag]) -> list[Entity]:
    """By conlleval's rule, which reads every scheme, and mends a sequence that none allows."""
    found: list[Entity] = []
    for place, (before, tag) in enumerate(zip([Tag("O"), *tags], tags, strict=False)):
        if before.prefix in "BI" and tag.prefix in "IE" and before.kind == tag.kind:
            found[-1] = found[-1]._replace(end=place + 1)
        elif tag.prefix != "O":
            found.append(Entity(place, place + 1, tag.kind))
    return found


def spelt(found: Sequence[Entity], length: int, offered: Collection[Tag]) -> list[Tag]:
    """The tags of these entities, with the most telling prefixes that are offered."""
    tags = [Tag("O")] * length
    for start, end, kind in found:
        wanted = ["SBIE"] if end - start == 1 else ["BISE", *["IBSE"] * (end - start - 2), "EIBS"]
        tags[start:end] = [
            next(Tag(prefix, kind) for prefix in prefixes if Tag(prefix, kind) in offered)
            for prefixes in wanted
        ]
    return tags


def match_tags(classes: Sequence[str], card: Card) -> tuple[list[Tag], ClassMatch]:
    """What each of a dataset's classes means to the model. Only the kinds have to agree."""
    outputs = [*range(card.class_count)]
    if not card.classes or are_numbers(card.classes) or are_numbers(classes):
        found = match(classes, card, {})
        tags = parse_tags(found.names)
        return [tags[output] for output in found.outputs], found._replace(outputs=outputs)
    tags, kinds = parse_tags(classes), [tag.kind for tag in parse_tags(card.classes)]
    if missing := [*dict.fromkeys(tag.kind for tag in tags if tag.kind and tag.kind not in kinds)]:
        raise MismatchError(
            f"the model has no tags for the dataset's {listed(missing)} "
            f"({suggest(missing[0], filter(None, dict.fromkeys(kinds)))}); load the model with "
            "`classes` that match the dataset, or tag those words O"
        )
    return tags, ClassMatch(outputs, card.classes)
