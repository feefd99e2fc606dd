"""A job's result against its input: the sizes of their files, and their speed on the target."""

from secateur.context import Context
from secateur.model.module import Model
from secateur.runtimes.export import deployed
from secateur.settings import read_settings
from secateur.spec.errors import ExportError
from secateur.spec.jobs import Job, Outcome
from secateur.spec.speed import Speed


def measure_speed(job: Job, model: Model, context: Context) -> Speed | None:
    """None where the target's runtime cannot run the model, which is no reason to lose it."""
    bench, source = context.bench, context.source
    if not read_settings().timing_seconds:
        return None
    try:
        latency = bench.recall(source, model, "latency")
        energy = bench.recall(source, model, "energy") if "energy" in job.meters else None
    except ExportError as error:
        context.reporter.warn(f"latency was not measured, because {error}")
        return None
    return Speed(
        target=job.target,
        hardware=bench.runtime.hardware,
        runtime=bench.runtime.name,
        speedup=1 / latency.ratio,
        latency=latency,
        energy=energy,
    )


def with_sizes(outcome: Outcome, before: Model, after: Model) -> Outcome:
    """With each side's deployed file, unless ONNX cannot express the model."""
    sides = {}
    for side, model in (("before", before), ("after", after)):
        if file := deployed(model):
            fields = {"file": file[0], "size_mb": file[1] / 1e6}
            sides[side] = getattr(outcome, side).model_copy(update=fields)
    return outcome.model_copy(update=sides)


def with_speed(outcome: Outcome, speed: Speed | None) -> Outcome:
    if speed is None:
        return outcome
    sides = {
        side: getattr(outcome, side).model_copy(
            update={
                "latency_ms": getattr(speed.latency, side),
                "latency_spread_ms": getattr(speed.latency, f"{side}_spread"),
                "energy_mj": speed.energy and getattr(speed.energy, side),
            }
        )
        for side in ("before", "after")
    }
    return outcome.model_copy(update={**sides, "speed": speed})
