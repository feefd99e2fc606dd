"""The README of a Hugging Face folder: what was measured, and how the folder differs from that."""

import json
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader

from secateur.loading.huggingface import PREFIX
from secateur.model.module import Model
from secateur.model.quantization import checksum
from secateur.native.calling import token_embeddings
from secateur.spec.jobs import Outcome
from secateur.spec.pretrained import Evidence

_PIPELINES = {
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "ImageClassification": "image-classification",
    "SemanticSegmentation": "image-segmentation",
    "ObjectDetection": "object-detection",
    "DepthEstimation": "depth-estimation",
}


def attach_evidence(model: Model, outcome: Outcome) -> None:
    """Have a job's figures travel with its model, in `model.safetensors` too, for its card."""
    if model.card.pretrained:
        evidence = Evidence(
            checksum=checksum(model.tensors().values()),
            verdict=outcome.verdict or "",
            before=outcome.before,
            after=outcome.after,
        )
        kept = model.card.pretrained.model_copy(update={"evidence": evidence})
        model.card = model.card.model_copy(update={"pretrained": kept})


def model_card(
    model: Model, kind: str | None, head: str | None, onnx: Sequence[str], notes: Sequence[str]
) -> str:
    """`kind` is the class that loads the folder's weights, if it has any."""
    evidence = model.card.pretrained and model.card.pretrained.evidence
    if evidence and evidence.checksum != checksum(model.tensors().values()):
        evidence = None
    source = (model.card.architecture or "").removeprefix(PREFIX).partition("@")[0]
    embeds = token_embeddings(model) is not None
    metadata = {
        "library_name": "sentence-transformers" if embeds else "transformers",
        "pipeline_tag": "sentence-similarity" if embeds else _PIPELINES.get(head or ""),
        "base_model": source if "/" in source else None,
        "tags": ["secateur"],
    }
    templates = Environment(
        loader=PackageLoader(__package__, ""), trim_blocks=True, keep_trailing_newline=True
    )
    return templates.get_template("model_card.md.jinja").render(
        metadata={name: json.dumps(value) for name, value in metadata.items() if value},
        source=source,
        evidence=evidence,
        embeds=embeds,
        kind=kind,
        onnx=onnx,
        notes=notes,
    )
