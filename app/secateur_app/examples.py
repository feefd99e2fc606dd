"""The examples of the OpenAPI document and of docs/steps.md."""

from typing import Any

STEPS: dict[str, tuple[str, list[dict[str, Any]]]] = {
    "compress": (
        "The fastest model that loses at most one point",
        [{"type": "compress", "max_drop": 0.01, "minutes": 5}],
    ),
    "evaluate": ("Score a model", [{"type": "evaluate"}]),
    "analyze": ("See what can be pruned", [{"type": "analyze"}]),
    "prune": ("Halve the compute", [{"type": "prune", "budget": {"macs": 0.5}}]),
    "distill": (
        "Prune, then learn from the input model",
        [{"type": "prune", "budget": {"params": 0.5}}, {"type": "distill", "epochs": 2}],
    ),
    "train": ("Fine-tune on the labels", [{"type": "train", "epochs": 2, "lr": 0.001}]),
    "mask": ("Zero two weights in every four", [{"type": "mask", "pattern": "2:4"}]),
    "project": (
        "Keep the stronger half of every layer's inputs",
        [{"type": "project", "keep": {"*": 0.5}}],
    ),
    "decompose": ("Factor layers", [{"type": "decompose", "budget": {"macs": 0.7}}]),
    "resize": ("Compute on smaller images", [{"type": "resize", "size": 24}]),
    "drop_blocks": (
        "Leave out a residual block",
        [{"type": "drop_blocks", "blocks": ["layer2.1"]}],
    ),
    "merge_tokens": ("Merge a ViT's similar tokens", [{"type": "merge_tokens", "keep": 0.6}]),
    "quantize": ("Add an int8 file", [{"type": "quantize"}]),
    "profile": ("Fit a model of latency", [{"type": "profile", "samples": 8}]),
    "condense": (
        "Pick ten images a class, with no trial",
        [{"type": "condense", "images_per_class": 10, "method": "kmeans", "evaluation": None}],
    ),
}

MODEL_ID = "model_06567a1c2b3d4e5f60718293a4"
DATASET_ID = "dataset_06567a1c2b3d4e5f60718293a4"
JOB_ID = "job_06567a1c2b3d4e5f60718293a4"

JOBS = {
    name: {
        "summary": f"{name}: {summary}",
        "value": {"model": MODEL_ID, "dataset": DATASET_ID, "steps": steps},
    }
    for name, (summary, steps) in STEPS.items()
}
MODELS = {
    "pretrained": {
        "summary": "Published weights",
        "value": {"architecture": "timm:resnet18.a1_in1k", "pretrained": True},
    },
    "random": {
        "summary": "Random weights, to train",
        "value": {"architecture": "cifar_resnet20", "num_classes": 100},
    },
}
DATASETS = {"source": {"summary": "A public dataset", "value": {"source": "cifar10"}}}

PROBLEMS: dict[str, tuple[int, str]] = {
    "invalid_request": (422, "steps[0].prune: unknown field 'budgte'; did you mean 'budget'?"),
    "not_found": (404, f"there is no job {JOB_ID!r}; GET /v1/jobs lists them"),
    "in_use": (409, f"{JOB_ID} still needs this model; wait for that job, or cancel it"),
    "idempotency_key_reused": (
        422,
        f"Idempotency-Key: this key made {JOB_ID}, from a different request; use a new key",
    ),
    "no_meter": (
        422,
        "target: no worker has a GPU and 1 core(s); see what they have at /v1/workers, "
        "and start one that does or choose another target",
    ),
    "unauthorized": (401, "this API key is unknown or revoked, or has expired; use another"),
    "read_only": (403, "this API key may only read; use another"),
    "forbidden_host": (
        403,
        "without API keys, the service answers only to localhost; see `secateur keys`",
    ),
    "forbidden_origin": (403, "without API keys, the service does not answer other sites' pages"),
    "broken_body": (400, "the request broke off; send it again"),
    "method_not_allowed": (405, "there is no route PUT /v1/jobs; /docs lists them"),
    "too_large": (
        413,
        "the request is larger than the limit of 4,194,304 bytes, "
        "which SECATEUR_MAX_JSON_SIZE sets",
    ),
    "range_not_satisfiable": (416, "Range: the file has 4 bytes"),
    "queue_full": (
        429,
        "this project already has 3 jobs and uploads queued, which is the limit; "
        "wait for some to start, or cancel some",
    ),
    "too_many_streams": (
        429,
        "this API already serves 500 event streams, which is the limit; "
        "poll the job instead, or raise SECATEUR_MAX_EVENT_STREAMS",
    ),
    "internal_error": (500, "Secateur failed unexpectedly; its log has request 5f60718293a4b5c6"),
    "unavailable": (503, "not answering: broker"),
    "storage_full": (507, "the server's disk has no room for an upload of this size"),
    "quota_exceeded": (
        507,
        "this project may store 1,000 bytes; it has 900, and this would add 200. "
        "Delete models or datasets, or ask the operator for more",
    ),
}
"""Each code of a refused request, with its status and a detail."""
