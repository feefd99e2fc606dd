"""One rule for each family of ONNX operators, giving the ATen calls that capture would."""

from secateur.formats.onnx.builder import Rule
from secateur.formats.onnx.rules import (
    elementwise,
    indexing,
    norms,
    products,
    reductions,
    reshaping,
    resizing,
    windows,
)

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **norms.RULES,
    **products.RULES,
    **reductions.RULES,
    **reshaping.RULES,
    **resizing.RULES,
    **windows.RULES,
}
