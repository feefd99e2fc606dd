"""Loading a checkpoint into an architecture, strictly, from exactly one of its sets of weights."""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor, nn

from secateur.architectures.catalog import Architecture, Variant
from secateur.formats.archives import StoredTensor
from secateur.formats.checkpoints import Checkpoint
from secateur.formats.reparametrised import resolved
from secateur.model.limits import MAX_TENSOR_BYTES, MAX_WEIGHT_SETS, check_limit
from secateur.spec.base import suggest
from secateur.spec.errors import InvalidModelError
from secateur.spec.models import MAX_CLASSES, ModelOptions

# Wrappers add their name to keys at any depth, as in `features.module.0.weight`.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# Counters that batch norm and the profiler thop keep. No output depends on them.
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")


@dataclass(frozen=True)
class WeightSet:
    """The tensors of one dict in the file whose keys share a prefix."""

    place: str
    prefix: str

    @property
    def label(self) -> str:
        return f"{self.place}.{self.prefix}".strip(".")


def fill(
    architecture: Architecture, variant: Variant, checkpoint: Checkpoint, options: ModelOptions
) -> tuple[nn.Module, list[str]]:
    """The architecture with the checkpoint's weights, and notes on what was left aside."""
    module = architecture.build(variant)
    wanted = {name.rpartition(".")[2] for name in module.state_dict()}
    given, checkpoint = checkpoint, {at: resolved(held, wanted) for at, held in checkpoint.items()}
    sets = _find_sets(checkpoint, module, str(architecture.card.architecture))
    chosen = _choose(sets, checkpoint, options.weights_key)
    inside, outside = _divide(checkpoint[chosen.place], chosen, sets)

    saved = replace(variant, auxiliary=any(key.lower().startswith("aux") for key in inside))
    if options.num_classes is None:
        saved = replace(saved, num_classes=_head_width(module, inside, variant.num_classes))
    if saved != variant:
        module = architecture.build(saved)

    unused = [key for key in inside if key.startswith(architecture.unused)]
    _load(module, {key: inside[key] for key in inside if key not in unused})

    notes = [f"Took the weights under {chosen.place!r}."] if chosen.place else []
    if chosen.prefix:
        notes.append(f"Stripped the prefix {chosen.prefix!r} from the checkpoint's keys.")
    if computed := [key for key in checkpoint[chosen.place] if key not in given[chosen.place]]:
        notes.append(f"Computed {listing(computed)} from pruning masks or weight norm.")
    if ignored := outside + unused:
        notes.append(f"Ignored tensors that are no part of the model: {listing(ignored)}.")
    if others := {place.split(".")[0] for place in checkpoint if place != chosen.place} - {""}:
        notes.append(f"Ignored the other tensors under {listing(sorted(others))}.")
    return module, notes


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    every = [f"{name!r:.120}" for name in names]
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest


def _plain(key: str) -> str:
    """A key without wrappers' names, and with `norm.1.bias` as `norm1.bias` (torch before 0.4)."""
    bare = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
    return re.sub(r"\b(norm|conv)\.(\d\.\w+)$", r"\1\2", bare)


def _find_sets(checkpoint: Checkpoint, module: nn.Module, architecture: str) -> list[WeightSet]:
    """Every prefix under which the architecture's parameters are found, or most of them."""
    if not checkpoint:
        raise InvalidModelError("it holds no tensors; save model.state_dict() with torch.save")
    wanted = {_plain(name) for name, _ in module.named_parameters()}
    longest = 2 * max(name.count(".") + 1 for name in wanted) + 1  # with wrappers in between
    votes = Counter[WeightSet]()
    for place, tensors in checkpoint.items():
        for key in tensors:
            parts = key.split(".")
            for start in range(max(len(parts) - longest, 0), len(parts)):
                if parts[start] not in _WRAPPERS and _plain(".".join(parts[start:])) in wanted:
                    votes[WeightSet(place, "".join(f"{part}." for part in parts[:start]))] += 1
    if not votes:
        largest = max(checkpoint.values(), key=len)
        raise InvalidModelError(
            f"none of its keys ({listing(largest, 3)}) is one of {architecture}'s "
            f"({listing(module.state_dict(), 3)}); check `architecture`"
        )
    best = max(votes.values())
    sets = [found for found, count in votes.items() if 2 * count > best]
    check_limit("sets of weights", len(sets), MAX_WEIGHT_SETS)
    return sets


def _choose(sets: list[WeightSet], checkpoint: Checkpoint, key: str | None) -> WeightSet:
    labels = [found.label for found in sets]
    if key is not None:
        key = key.strip(".")
        exact = [found for found in sets if found.label == key]
        sets = exact or [found for found in sets if f".{key}." in f".{found.label}."]
        if not sets:
            raise InvalidModelError(
                f"it has no weights under the weights_key {key!r}; {suggest(key, labels)}"
            )

    def content(found: WeightSet) -> set[StoredTensor]:
        return {t for name, t in checkpoint[found.place].items() if name.startswith(found.prefix)}

    first = content(sets[0])
    if any(content(other) != first for other in sets[1:]):
        raise InvalidModelError(
            f"it holds several sets of weights ({listing((s.label for s in sets), 10)}); "
            "choose one with `weights_key`"
        )
    return sets[0]


def _divide(
    tensors: Mapping[str, StoredTensor], chosen: WeightSet, sets: list[WeightSet]
) -> tuple[dict[str, StoredTensor], list[str]]:
    """Split a dict into the chosen set, with its prefix stripped, and the other keys."""
    nested = tuple(
        other.prefix
        for other in sets
        if other.place == chosen.place and len(other.prefix) > len(chosen.prefix)
    )
    inside, outside = {}, []
    for key, tensor in tensors.items():
        if key.startswith(chosen.prefix) and not key.startswith(nested):
            inside[key.removeprefix(chosen.prefix)] = tensor
        else:
            outside.append(key)
    return inside, outside


def _head_width(module: nn.Module, saved: Mapping[str, StoredTensor], stock: int) -> int:
    """Infer the checkpoint's class count from the last axis where `module` has `stock` classes."""
    shapes = {_plain(key): tensor.shape for key, tensor in saved.items()}
    for key, tensor in reversed(module.state_dict().items()):
        for own, theirs in zip(tensor.shape, shapes.get(_plain(key), ()), strict=False):
            if own == stock != theirs and 0 < theirs <= MAX_CLASSES:
                return theirs
    return stock


def _load(module: nn.Module, saved: Mapping[str, StoredTensor]) -> None:
    own = module.state_dict(keep_vars=True)
    known = {_plain(key): key for key in [*dict(module.named_buffers()), *own]}
    stored = {key if key in own else known.get(_plain(key), key): t for key, t in saved.items()}
    for key, tensor in stored.items():
        if key in own and not key.endswith(_COUNTERS):
            _check_fit(key, tensor, own[key])

    # Through torch's own loader, whose hooks know the older names of some layers. They are
    # offered unknown keys only where something is missing, so that a surplus costs no memory.
    stored = {key: tensor for key, tensor in stored.items() if not key.endswith(_COUNTERS)}
    complete = all(key in stored or key.endswith(_COUNTERS) for key in own)
    spare = [key for key in stored if key not in own and complete]
    check_limit("bytes of tensors", sum(t.nbytes for t in stored.values()), MAX_TENSOR_BYTES)
    state = OrderedDict((key, t.read()) for key, t in stored.items() if key not in spare)
    state._metadata = {"": {"version": module._version}}  # type: ignore[attr-defined]
    try:
        missing, surplus = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InvalidModelError(f"{' '.join(str(error).split()):.400}") from error

    # safetensors stores a shared tensor under only one of its names.
    loaded = {id(tensor) for key, tensor in own.items() if key not in missing}
    missing = [key for key in missing if id(own[key]) not in loaded and not key.endswith(_COUNTERS)]
    surplus = [key for key in [*spare, *surplus] if key not in known.values()]
    if missing:
        raise InvalidModelError(
            f"it lacks {listing(missing)}; check `architecture`, and that all weights were saved"
        )
    if surplus:
        raise InvalidModelError(
            f"it has tensors for which the architecture has no place ({listing(surplus)}); "
            "check `architecture`: the weights may be a deeper network's"
        )


def _check_fit(key: str, saved: StoredTensor, own: Tensor) -> None:
    if saved.shape != own.shape:
        raise InvalidModelError(
            f"its {key!r} has the shape {list(saved.shape)}, and the architecture needs "
            f"{list(own.shape)}; check `architecture`, `input_size` and `num_classes`"
        )
    if own.is_floating_point() and not saved.dtype.is_floating_point:
        raise InvalidModelError(
            f"its {key!r} is of type {saved.dtype}; send weights that are not quantised"
        )
