"""The cuts that a search may try on a decoder, from the mildest to the deepest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from secateur.language.cuts import DecoderCut
from secateur.language.families import DecoderShape
from secateur.language.pruning import alignment
from secateur.spec.compression import Compress
from secateur.spec.errors import InvalidRequestError

_SHARES = [sixteenths / 16 for sixteenths in range(15, 1, -1)]

Move = Callable[[DecoderCut, float], DecoderCut]
"""Deepens a cut, so that it leaves this share of one dimension."""


def cut_ladders(
    shape: DecoderShape, step: Compress, rank_layers: Callable[[], list[int]]
) -> tuple[dict[str, list[DecoderCut]], dict[str, str]]:
    """A ladder for all kinds together and one for each, and why any kind has none.

    `rank_layers` gives the idlest first.
    """
    align, ranked = alignment(shape, step.align), cache(rank_layers)

    def narrowed(cut: DecoderCut, share: float) -> DecoderCut:
        width = max(align, int(share * shape.mlp_width) // align * align)
        return replace(cut, mlp_width=min(width, shape.mlp_width))

    def shortened(cut: DecoderCut, share: float) -> DecoderCut:
        idle = [index for index in ranked() if index]  # the first one reads the embedding
        going = idle[: round((1 - share) * shape.layers)]
        return replace(cut, layers=tuple(n for n in range(shape.layers) if n not in going))

    def with_fewer_heads(cut: DecoderCut, share: float) -> DecoderCut:
        return replace(cut, groups=max(1, round(share * shape.groups)))

    moves: dict[str, Move] = {"channels": narrowed, "blocks": shortened, "heads": with_fewer_heads}
    ladders, unused = {}, {}
    for kind, move in moves.items():
        if ("blocks" if move is shortened else "channels") in step.ruled_out:
            unused[kind] = "`cuts` leaves it out"
        elif ladder := _ladder(shape, [move]):
            ladders[kind] = ladder
        else:
            unused[kind] = "the target loads no such cut"
    if len(ladders) > 1:
        ladders = {"all kinds": _ladder(shape, [moves[kind] for kind in ladders]), **ladders}
    return ladders, unused


def _ladder(shape: DecoderShape, moves: Sequence[Move]) -> list[DecoderCut]:
    cuts = [cut := DecoderCut.nothing(shape)]
    for share in _SHARES:
        for move in moves:
            cut = deeper if _loads(shape, deeper := move(cut, share)) else cut
        cuts.append(cut)
    return list(dict.fromkeys(cuts))[1:]


def _loads(shape: DecoderShape, cut: DecoderCut) -> bool:
    try:
        cut.of(shape)
    except InvalidRequestError:
        return False
    return True
