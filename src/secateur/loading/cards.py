"""Fills in a model's card from its outputs, its source's metadata and the user's options."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from secateur.architectures.timm_card import from_timm
from secateur.loading.huggingface.kept import kept_from_module
from secateur.loading.prompts import with_prompts
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import UNNORMALISED, Card, ModelOptions
from secateur.tasks import with_task
from secateur.tasks.detection.recognition import with_layout
from secateur.tasks.heads import vector_width

_STATED = {"resize", "crop", "interpolation", "channel_order", "detections"}


def from_module(module: nn.Module, input_size: tuple[int, ...]) -> Card:
    """What a live module says of itself, where it is ours, timm's or Hugging Face's."""
    fields: dict[str, Any] = {}
    if isinstance(module, Model):
        fields = dict(module.card)
    elif isinstance(config := getattr(module, "pretrained_cfg", None), Mapping):
        fields = from_timm(config)
    else:  # also inside a wrapper that only picks the logits
        configs = (getattr(child, "config", None) for child in module.modules())
        labels: Any = next(filter(None, (getattr(c, "id2label", None) for c in configs)), {})
        names = [str(labels[index]) for index in sorted(labels, key=int)]
        fields = {"pretrained": kept_from_module(module)}
        if names and names[0] != "LABEL_0":
            fields["classes"] = names
    return Card(**fields | {"input_size": input_size})


def complete(model: Model, options: ModelOptions) -> Card:
    """The model's card with the options applied, less the defaults that do not fit the model."""
    if options.classes:  # they are evidence for the task
        model.card = model.card.model_copy(update={"classes": options.classes})
    model.card = with_layout(model, options)
    card = with_task(model, options.task)
    if options.prompts:
        card = with_prompts(card, options.prompts)
    width = card.num_classes
    if options.num_classes not in (None, width or vector_width(model)):
        raise InvalidRequestError(
            f"num_classes: it is {options.num_classes}, but the model has {width or 'no'} class "
            "outputs; leave it out, or cut the head with `keep_classes`"
        )
    offset = card.class_offset if options.class_offset is None else options.class_offset
    if offset and offset >= (width or 0):
        raise InvalidRequestError(
            f"class_offset: {offset} leaves none of the model's {width or 0} outputs; lower it"
        )
    named, classes = card.model_copy(update={"class_offset": offset}).class_count, options.classes
    if classes and (len(classes), width, named) == (1, 1, 2):  # one logit, named by its positive
        classes = f"not {classes[0]}", classes[0]
    if classes and len(classes) != named:
        raise InvalidRequestError(
            f"classes: there are {len(classes)} names for {named} outputs; give one name "
            "for each output, or `class_offset` for outputs that come before the first class"
        )
    known = (
        card.classes[-named:]
        if card.classes and len(card.classes) in (named, max(named, width or 0)) and named
        else None
    )
    fields = _normalisation(card, options)
    notes = [note for note in card.notes if note != UNNORMALISED]
    if fields["mean"] is None and card.weights in ("given", "captured") and card.takes_images:
        notes.append(UNNORMALISED)
    fields |= {"class_offset": offset}
    if options.resize or options.crop:
        fields["processor"] = None
    fields |= options.model_dump(include=_STATED, exclude_none=True)
    return card.model_copy(update=fields | {"classes": classes or known, "notes": tuple(notes)})


def _normalisation(card: Card, options: ModelOptions) -> dict[str, Any]:
    """A mean and a deviation for each channel, or neither."""
    channels = card.input_size[0]
    found = {}
    for name in ("mean", "std"):
        if (values := getattr(options, name)) and len(values) not in (1, channels):
            raise InvalidRequestError(
                f"{name}: there are {len(values)} values for {channels} input channels; "
                "give one, or one for each channel"
            )
        if (values := values or getattr(card, name)) and len(values) in (1, channels):
            found[name] = values * (channels // len(values))
    if not found:
        return {"mean": None, "std": None}
    return {"mean": (0.0,) * channels, "std": (1.0,) * channels} | found
