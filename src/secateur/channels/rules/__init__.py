"""One channel rule for each family of operators. No rule looks at a class or a layer's name."""

import torch

from secateur.channels.rules import (
    elementwise,
    indexing,
    norms,
    products,
    recurrent,
    reshaping,
    spatial,
)
from secateur.channels.rules.elementwise import opaque, pointwise
from secateur.channels.tracer import Rule
from secateur.model import operators
from secateur.model.graph import Node

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **norms.RULES,
    **products.RULES,
    **recurrent.RULES,
    **reshaping.RULES,
    **spatial.RULES,
}
"""By operator, or by operator and overload where the overloads differ."""


def rule_for(node: Node) -> Rule:
    if rule := RULES.get(node.op) or RULES.get(node.kind):
        return rule
    return pointwise if torch.Tag.pointwise in operators.lookup(node.op).tags else opaque
