"""The JSON files of a Hugging Face folder: the source's, brought up to date with the model."""

import json
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from safetensors.torch import save_file

from secateur.data.image_processors import inert_settings
from secateur.loading.huggingface.networks import Blueprint, read_blueprint
from secateur.loading.huggingface.preprocessing import image_card
from secateur.loading.huggingface.repository import CONFIG, FolderRepository
from secateur.model.module import Model
from secateur.native.calling import SENTENCE_HEAD, token_embeddings
from secateur.spec.models import Card, ModelOptions
from secateur.spec.text import TOKENIZER_FILE

_PROCESSOR = "preprocessor_config.json"


def write_settings(model: Model, folder: Path) -> tuple[Blueprint, list[str]]:
    """All but the network's config and weights. Gives its blueprint, and what is lacking."""
    card, notes = model.card, []
    assert card.pretrained
    for name, text in card.pretrained.settings.items():
        content = json.loads(text)
        is_tool = name.startswith(("tokenizer", "pre", "processor"))
        write_json(folder / name, inert_settings(content) if is_tool else content)
    blueprint = read_blueprint(FolderRepository(folder), ModelOptions())
    if blueprint.head:
        _set_labels(blueprint.config, card)
    if card.tokenizer:
        (folder / TOKENIZER_FILE).write_text(card.tokenizer, "utf-8")
        _write_sentence_modules(model, folder)
    elif blueprint.takes_text:
        notes.append("The model was captured without its tokenizer; save that into the folder.")
    else:
        notes += _write_processor(card, blueprint, folder)
    return blueprint, notes


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _set_labels(config: Any, card: Card) -> None:
    """A new head has got its names from the data, and `keep_classes` has fewer."""
    if card.classes and card.num_classes and not card.detections:
        unnamed = [f"LABEL_{index}" for index in range(card.class_offset)]
        names = [*unnamed, *card.classes][-card.num_classes :]  # one logit is its positive class
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}
    problems = {"multilabel": "multi_label_classification", "regression": "regression"}
    if config.num_labels > 1 and card.task in problems:
        config.problem_type = problems[card.task]


def _write_sentence_modules(model: Model, folder: Path) -> None:
    """The pooling and the layers behind it, at their new widths."""
    tokens, entries = token_embeddings(model), read_json(folder / "modules.json")
    if tokens is None:
        if len(entries) > 1:  # the embedder has become a classifier
            for name in ("modules.json", "config_sentence_transformers.json"):
                (folder / name).unlink(missing_ok=True)
        return
    if entries:
        numbered = [{"idx": n, "name": str(n)} | entry for n, entry in enumerate(entries)]
        write_json(folder / "modules.json", numbered)
    for place, entry in enumerate([*entries][1:], -1):  # the pooling, and then the head's layers
        path = FolderRepository(folder).find(f"{entry['path']}/{CONFIG}")
        if path is None:
            continue
        prefix = f"{SENTENCE_HEAD}.{place}."
        tensors = model.tensors().items()
        state = {k.removeprefix(prefix): t.contiguous() for k, t in tensors if k.startswith(prefix)}
        sizes = dict.fromkeys(
            ["word_embedding_dimension", "embedding_dimension"], model.shapes[tokens].shape[-1]
        )
        if (weight := state.get("linear.weight")) is not None:
            sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
        elif (weight := state.get("norm.weight")) is not None:
            sizes = {"dimension": len(weight)}
        write_json(path, {name: sizes.get(name, old) for name, old in read_json(path).items()})
        if state:
            save_file(state, path.with_name("model.safetensors"))


def _write_processor(card: Card, blueprint: Blueprint, folder: Path) -> list[str]:
    """The source's own, but for what the model's options have overridden."""
    nested = read_json(folder / "processor_config.json").get("image_processor")
    given = nested or read_json(folder / _PROCESSOR)
    source = image_card(
        FolderRepository(folder), blueprint.config, ModelOptions(), dense=blueprint.dense
    )
    framing = {"input_size", "resize", "crop", "interpolation", "channel_order"}
    reframed = card.model_dump(include=framing) != source.model_dump(include=framing)
    if not given and card.mean is None:
        return ["The model came without an image processor; save one into the folder."]
    changes: dict[str, Any] = {}
    if not given or (reframed and not blueprint.dense):
        if card.resize == "letterbox" or card.channel_order != "rgb" or card.crop > 1:
            return ["No image processor frames images as the model's options say; do so yourself."]
        given, changes = {}, _framing(card)
    if card.mean and (changes or (card.mean, card.std) != (source.mean, source.std)):
        changes |= {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
        changes |= {"image_mean": card.mean, "image_std": card.std}
    (folder / "processor_config.json").unlink(missing_ok=True)
    write_json(folder / _PROCESSOR, inert_settings(given) | changes)
    return []


def _framing(card: Card) -> dict[str, Any]:
    """For the processor of BiT, which can resize and crop, and does nothing else."""
    _, height, width = card.input_size
    stretched = {"height": round(height / card.crop), "width": round(width / card.crop)}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": stretched
        if card.resize == "stretch"
        else {"shortest_edge": max(stretched.values())},
        "resample": Resampling[card.interpolation.upper()].value,
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_normalize": False,
    }
