"""What an embedder puts before its queries and its documents."""

import json
from collections.abc import Mapping
from typing import Any

from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card

_SETTINGS = "config_sentence_transformers.json"
_DOCUMENT = "document", "passage", "corpus"  # as sentence-transformers looks for them


def named_prompts(prompts: Mapping[Any, str | None]) -> dict[str, Any]:
    """The fields of `TextCard` that these prompts state."""
    fields = {"query_prompt": prompts["query"] or ""} if "query" in prompts else {}
    if documents := [prompts[name] for name in _DOCUMENT if name in prompts]:
        fields["document_prompt"] = next(filter(None, documents), "")
    return fields


def with_prompts(card: Card, prompts: Mapping[Any, str]) -> Card:
    """The user's prompts in place of the source's, in the settings that are written back too."""
    text, fields = card.text, named_prompts(prompts)
    if text is None or text.joins_pairs:
        raise InvalidRequestError("prompts: only an embedder of texts takes them; leave them out")
    if any(fields.values()) and not text.pools_prompts:
        raise InvalidRequestError(
            "prompts: the model would leave them out of its pooling (`include_prompt` is false), "
            "which is not followed; leave them out"
        )
    kept = card.pretrained
    settings = json.loads(kept.settings.get(_SETTINGS, "{}")) if kept else {}
    stated = {name.removesuffix("_prompt"): prompt for name, prompt in fields.items()}
    settings["prompts"] = {**(settings.get("prompts") or {}), **prompts, **stated}
    # With no default among them, plain texts are what will be searched.
    fields["prompt"] = (
        settings["prompts"].get(settings.get("default_prompt_name") or "document") or ""
    )
    if kept:
        kept = kept.model_copy(
            update={"settings": kept.settings | {_SETTINGS: json.dumps(settings)}}
        )
    return card.model_copy(update={"text": text.model_copy(update=fields), "pretrained": kept})
