"""The table of steps that a decoder takes, with the options of each that apply to one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from secateur.language.context import LanguageContext
from secateur.language.distillation import check_teacher, distill
from secateur.language.evaluation import evaluate
from secateur.language.model import LanguageModel
from secateur.language.pruning import drop_blocks, prune, stated_layers, stated_widths
from secateur.language.quantization import quantize, stated_types
from secateur.language.search import compress
from secateur.language.trials import RunStep
from secateur.spec.base import StepSpec
from secateur.spec.compression import Compress
from secateur.spec.errors import InvalidRequestError


@dataclass(frozen=True)
class DecoderMethod:
    run: RunStep
    options: tuple[str, ...]
    check: Callable[[LanguageModel, Any, LanguageContext], object] | None = None
    """Refuses what does not suit the model."""


def run_step(
    model: LanguageModel, step: StepSpec, context: LanguageContext
) -> tuple[LanguageModel, Any]:
    """What a step makes, and its result. A job and a search both build by this."""
    kind = dict(step)["type"]
    keeps_types = not step.changes_model or isinstance(step, Compress)  # a budget is of those
    made, result = STEPS[kind].run(model if keeps_types else model.in_float(), step, context)
    if step.changes_model and model.card.weights != "random":
        made = replace(made, card=made.card.model_copy(update={"weights": "derived"}))
    return made, result


def check_step(
    model: LanguageModel, step: StepSpec, context: LanguageContext, *, as_given: bool
) -> None:
    """`as_given` says that no earlier step changes the model, and so its layers' names."""
    given = step.plain()
    if (method := STEPS.get(given.pop("type"))) is None:
        raise InvalidRequestError(f"a language model takes only the steps {', '.join(STEPS)}")
    if given.get("method") == "refit":
        del given["method"]
    if given.pop("workers", None):
        context.reporter.log("a language model's search runs on one worker")
    if odd := [
        name for name, value in given.items() if name not in method.options and value is not None
    ]:
        raise InvalidRequestError(
            f"`{odd[0]}` does not apply to a language model; its options are "
            f"{', '.join(method.options)}"
        )
    if (budget := getattr(step, "budget", None)) and budget.metrics:
        if "energy" in budget.metrics:
            raise InvalidRequestError(
                "budget: a language model's energy is not measured; limit its latency"
            )
        context.runtime.check()
    if method.check and (as_given or step.training or not step.changes_model):
        method.check(model, step, context)


STEPS = {
    "evaluate": DecoderMethod(
        evaluate, ("split", "images"), lambda _, step, c: c.corpus.scored(step.split, 1)
    ),
    "quantize": DecoderMethod(
        quantize, ("precision", "types", "exclude", "spare", "images"), stated_types
    ),
    "prune": DecoderMethod(
        prune, ("budget", "widths", "align", "images"), lambda m, step, _: stated_widths(m, step)
    ),
    "drop_blocks": DecoderMethod(
        drop_blocks, ("blocks", "images"), lambda m, step, _: stated_layers(m, step)
    ),
    "distill": DecoderMethod(
        distill,
        ("epochs", "minutes", "steps", "images", "batch_size", "lr", "keep", "teacher"),
        check_teacher,
    ),
    "compress": DecoderMethod(
        partial(compress, run_step=run_step),
        (
            "budget",
            "max_drop",
            "confidence",
            "minutes",
            "cuts",
            "int8",
            "epochs",
            "images",
            "align",
        ),
    ),
}
