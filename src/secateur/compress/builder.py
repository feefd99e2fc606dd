"""Building a plan: its steps in order, each from the longest prefix that is in the cache."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from secateur.context import Context
from secateur.model.module import Model
from secateur.spec.base import Plan, StepRecord, StepSpec
from secateur.spec.decomposition import DecomposeResult
from secateur.spec.jobs import Step
from secateur.spec.pruning import PruneResult
from secateur.spec.quantization import QuantizeResult
from secateur.spec.structure import StructureResult

RunStep = Callable[[Model, StepSpec, Context], tuple[Model, StepRecord]]
"""The pipeline's own way to run a step, so that a plan's replay does just what the search did."""

_STEP: TypeAdapter[StepSpec] = TypeAdapter(Step)
STRUCTURE_KINDS = {"resize": "resolution", "drop_blocks": "blocks", "merge_tokens": "tokens"}
"""The kind of cut that each of these steps makes."""


@dataclass(frozen=True)
class BuiltModel:
    model: Model
    plan: Plan = ()
    """As it was settled: a recovery's `minutes` have become `steps`, for one."""
    changes: Mapping[str, str] = field(default_factory=dict)
    """What each kind of cut did, in words."""


class Builder:
    def __init__(self, dense: Model, context: Context, run_step: RunStep) -> None:
        self._dense, self._context, self._run_step = dense, context, run_step

    def build(self, plan: Plan) -> BuiltModel:
        done, built = self.prefix(plan)
        for place in range(done, len(plan)):
            step = _STEP.validate_python(plan[place])
            model, result = self._run_step(built.model, step, self._context)
            settled = (plan[place],) if result.plan is None else result.plan
            built = BuiltModel(model, built.plan + settled, {**built.changes, **_changes(result)})
            self.keep(built)
            self._context.cache.put(_key("settled", plan[: place + 1]), built.plan)
        return built

    def prefix(self, plan: Plan) -> tuple[int, BuiltModel]:
        """How many of the plan's steps are in the cache, and their model."""
        cache = self._context.cache
        for done in range(len(plan), 0, -1):
            settled = cache.find(_key("settled", plan[:done])) or plan[:done]
            if built := cache.find(_key("model", settled)):
                return done, built
        return 0, BuiltModel(self._dense)

    def find(self, plan: Plan) -> BuiltModel | None:
        """The plan's model, if no step has to be run for it."""
        done, built = self.prefix(plan)
        return built if done == len(plan) else None

    def keep(self, built: BuiltModel) -> None:
        self._context.cache.put(_key("model", built.plan), built)


def _key(what: str, plan: Plan) -> tuple[str, str]:
    return what, json.dumps(plan, sort_keys=True)


def _changes(result: Any) -> dict[str, str]:
    match result:
        case StructureResult():
            return {STRUCTURE_KINDS[result.type]: result.change}
        case PruneResult(widths=widths):
            lost = [width.before - width.after for width in widths if width.after < width.before]
            return {
                "channels": f"{len(lost)} of {len(widths)} layers lose {sum(lost)} channels in all"
            }
        case DecomposeResult(layers=layers):
            return {"ranks": f"{len(layers)} layers are replaced by thinner factors"}
        case QuantizeResult(precision=precision, float_layers=floats):
            return {
                precision: f"the layers are in {precision}"
                + f", all but {len(floats)}" * bool(floats)
            }
    return {}
