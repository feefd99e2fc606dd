"""What every modality's code is made of."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from secateur.spec.models import Card
from secateur.spec.previews import Wiring

Slot = Callable[[str, Any], str]
"""Gives the source text for a value, from a key of our own and what the report shows there."""


class Placeholder(str):
    """An expression that stands for the user's own sample."""


def spelt_out(key: str, value: Any) -> str:
    if isinstance(value, Placeholder):
        return value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


class Preparation(NamedTuple):
    """The code from a user's sample to a model's inputs."""

    imports: Sequence[str]
    lines: Sequence[str]
    feeds: Mapping[int, str]
    """An expression for each input that it makes, by the input's place."""

    @classmethod
    def of_x(
        cls, imports: Sequence[str], lines: Sequence[str], card: Card, wiring: Wiring
    ) -> "Preparation":
        """Of lines that leave one sample of the main input in `x`."""
        batch = "x[None]" + f".repeat({wiring.batch}, 0)" * (wiring.batch > 1)
        return cls(imports, lines, {card.main_input: f"{batch}.astype(np.float32)"})
