"""A decoder in a job's saved state: only what sets it apart from the job's input."""

from dataclasses import dataclass, replace
from json import loads
from typing import Any

from secateur.language.families import DecoderShape
from secateur.language.grids import Rounded
from secateur.language.model import LanguageModel
from secateur.spec.models import Card


@dataclass(frozen=True)
class DecoderPacking:
    source: LanguageModel

    def pack(self, model: LanguageModel) -> dict[str, Any]:
        """A tensor that is the source's is given by its name there."""
        shared = {id(tensor): name for name, tensor in self.source.weights.items()}
        return {
            "config": model.architecture.config.to_json_string(use_diff=False),
            "card": model.card.model_dump_json(),
            "weights": {name: shared.get(id(each), each) for name, each in model.weights.items()},
            "rounded": {name: tuple(each) for name, each in model.rounded.items()},
        }

    def unpack(self, packed: dict[str, Any]) -> LanguageModel:
        known, kind = self.source.weights, type(self.source.architecture.config)
        return replace(
            self.source,
            architecture=DecoderShape(kind.from_dict(loads(packed["config"]))),
            card=Card.model_validate_json(packed["card"]),
            weights={
                n: known[t] if isinstance(t, str) else t for n, t in packed["weights"].items()
            },
            rounded={name: Rounded(*each) for name, each in packed["rounded"].items()},
        )
