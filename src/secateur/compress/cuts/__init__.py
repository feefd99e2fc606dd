"""The kinds of cut that `compress` chooses among, each as a ladder of levels."""

from secateur.compress.cuts.base import Ladder
from secateur.compress.cuts.blocks import BlockLadder
from secateur.compress.cuts.positions import ResolutionLadder, TokenLadder
from secateur.compress.cuts.widths import ChannelLadder, RankLadder
from secateur.spec.trials import CutKind

LADDERS: dict[CutKind, type[Ladder]] = {
    "resolution": ResolutionLadder,
    "blocks": BlockLadder,
    "channels": ChannelLadder,
    "ranks": RankLadder,
    "tokens": TokenLadder,
}
"""In the order in which they are applied."""
