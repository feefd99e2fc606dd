"""A job's request as its row keeps it: as it was submitted, in whichever release."""

from typing import Any, get_args

from secateur.spec.compression import CutKind
from secateur.spec.service import JobRequest


def dump(request: JobRequest) -> dict[str, Any]:
    steps = [step.model_dump(mode="json", exclude_unset=True) for step in request.steps]
    return {**request.model_dump(mode="json"), "steps": steps}


def load(stored: dict[str, Any]) -> JobRequest:
    return JobRequest.parse({**stored, "steps": [_in_todays_terms(s) for s in stored["steps"]]})


def _in_todays_terms(step: dict[str, Any]) -> dict[str, Any]:
    """`compress` once had an option `decompose`, where false took `ranks` out of `cuts`."""
    step = dict(step)
    if step.pop("decompose", True) is False:
        cuts = get_args(CutKind) if step.get("cuts") is None else step["cuts"]
        step["cuts"] = [kind for kind in cuts if kind != "ranks"]
    return step
