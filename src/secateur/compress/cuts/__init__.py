"""The kinds of cut that `compress` chooses among."""

from secateur.compress.cuts.base import Cut
from secateur.compress.cuts.blocks import BlockCut
from secateur.compress.cuts.positions import ResolutionCut, TokenCut
from secateur.compress.cuts.quantization import Quantization
from secateur.compress.cuts.widths import ChannelCut, RankCut

CUTS: dict[str, type[Cut]] = {
    "resolution": ResolutionCut,
    "blocks": BlockCut,
    "channels": ChannelCut,
    "ranks": RankCut,
    "tokens": TokenCut,
    "int8": Quantization,
}
"""In the order in which they are applied. A repair pairs positions, so tokens merge after it."""
