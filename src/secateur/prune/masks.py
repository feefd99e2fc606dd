"""The `mask` step: unstructured, N:M or column sparsity by magnitude, one-shot or gradual."""

import copy

import torch
from torch import Tensor

from secateur.channels.columns import column_masks, column_norms
from secateur.context import Context
from secateur.model.graph import Stored
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.masking import Mask, MaskedWeight, MaskResult
from secateur.spec.patterns import select
from secateur.train.plan import Hook
from secateur.train.steps import fit, settled

_INCREMENTS = 50


def mask(model: Model, step: Mask, context: Context) -> tuple[Model, MaskResult]:
    """Add to the model's masks. What an earlier mask holds at zero stays there."""
    masked = copy.deepcopy(model)
    chosen = _grow_masks(masked, step, 1.0)
    if not chosen:
        raise InvalidRequestError(
            f"the pattern {step.kind} fits none of the chosen layers; widen `include`, or choose "
            "another pattern"
        )
    training = None
    if step.during is not None:
        at_once = step.kind == "zeros"  # they are zero already, and must not grow back
        hook = None if at_once else GrowingMask(step)
        masked, training = fit(masked if at_once else model, step.during, context, hook)
    held = {name: int((~keep).sum()) for name, keep in masked.masks.items()}
    weights = [
        MaskedWeight(name=name, size=masked.tensor(name).numel(), masked=held.get(name, 0))
        for name in chosen
    ]
    context.reporter.log("masks change no shape, so MACs and dense latency stay as they were")
    return masked, MaskResult(
        pattern=step.kind,
        sparsity=sum(weight.masked for weight in weights) / sum(weight.size for weight in weights),
        weights=tuple(weights),
        skipped=tuple(name for name in _weights(model, step) if name not in chosen),
        training=training,
        plan=(step.plain(during=settled(step.during, training)),),
    )


class GrowingMask(Hook):
    """Gradual magnitude pruning on the cubic schedule of Zhu and Gupta (2017), with no regrowth."""

    def __init__(self, step: Mask) -> None:
        self._step = step
        self._increment = 0

    def after_step(self, model: Model, optimizer: torch.optim.Optimizer, done: float) -> None:
        increment = int(_INCREMENTS * min(1.0, done / self._step.ramp))
        if increment > self._increment:
            self._increment = increment
            _grow_masks(model, self._step, 1 - (1 - increment / _INCREMENTS) ** 3)

    def settled(self, done: float) -> bool:
        return self._increment == _INCREMENTS

    def state_dict(self) -> dict[str, int]:
        return {"increment": self._increment}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._increment = state["increment"]


@torch.no_grad()
def _grow_masks(model: Model, step: Mask, share: float) -> list[str]:
    """Mask in place up to `share` of the target sparsity, and return the weights' names."""
    # The optimiser has just moved masked weights too, and they must rank as the zeros they are.
    _apply(model)
    masks = _choose(model, step, share)
    for name, keep in masks.items():
        keep = keep.to(model.tensor(name).device)
        if not keep.all():
            model.masks[name] = keep & model.masks.get(name, keep)
    _apply(model)
    return list(masks)


def _apply(model: Model) -> None:
    for name, keep in model.masks.items():
        model.tensor(name).masked_fill_(~keep, 0)


def _choose(model: Model, step: Mask, share: float) -> dict[str, Tensor]:
    sparsity = share * (step.sparsity or 0)
    if step.kind == "columns":
        return _columns(model, step, sparsity)
    weights = _weights(model, step)
    if step.kind == "zeros":
        return {name: weight != 0 for name, weight in weights.items()}
    if step.n_of_m:
        return _n_of_m(model, weights, *step.n_of_m, share)
    if step.scope == "layer" or not weights:
        return {name: _strongest(weight.abs(), sparsity) for name, weight in weights.items()}
    sizes = [weight.abs().flatten() for weight in weights.values()]
    for size in sizes:
        size[size.argmax()] = torch.inf  # keep one, or a whole layer could be zeroed
    keep = _strongest(torch.cat(sizes), sparsity).split([len(size) for size in sizes])
    return {name: k.view(w.shape) for (name, w), k in zip(weights.items(), keep, strict=True)}


def _layers(model: Model, step: Mask) -> list[str]:
    layers = model.layers()
    excluded = select(layers, step.exclude, "exclude")
    included = layers if step.include is None else select(layers, step.include, "include")
    return [layer for layer in included if layer not in excluded]


def _weights(model: Model, step: Mask) -> dict[str, Tensor]:
    """The chosen layers' weights of two or more dimensions, less position tables and tokens."""
    used = [node.args.get("weight") for node in model.graph.nodes]
    parameters = model.layers()
    return {
        name: model.tensor(name)
        for layer in _layers(model, step)
        for name in parameters[layer]
        if model.tensor(name).ndim >= 2 and (name.endswith("weight") or Stored(name) in used)
    }


def _strongest(sizes: Tensor, sparsity: float) -> Tensor:
    """A mask that drops the smallest `sparsity` share, but keeps at least one. Ties go by index."""
    flat = sizes.flatten()
    count = max(1, len(flat) - round(sparsity * len(flat)))
    least = flat.kthvalue(len(flat) - count + 1).values
    above, tied = flat > least, flat == least
    return (above | (tied & (tied.cumsum(0) <= count - above.sum()))).view(sizes.shape)


def _n_of_m(
    model: Model, weights: dict[str, Tensor], n: int, m: int, share: float
) -> dict[str, Tensor]:
    """N:M masks (Mishra et al., 2021) along the input channels, as sparse tensor cores need."""
    transposed = [node["weight"] for node in model.graph.nodes if "conv_transpose" in node.kind]
    masks = {}
    for name, weight in weights.items():
        axis = 0 if Stored(name) in transposed else 1
        if weight.shape[axis] % m:
            continue
        sizes = weight.abs().movedim(axis, -1).unflatten(-1, (-1, m))  # (..., runs, m)
        safe = sizes.argsort(dim=-1, descending=True, stable=True)[..., :n]
        keep = _strongest(sizes.scatter(-1, safe, torch.inf), share * (m - n) / m)
        masks[name] = keep.flatten(-2).movedim(-1, axis).contiguous()
    return masks


def _columns(model: Model, step: Mask, sparsity: float) -> dict[str, Tensor]:
    norms, layers = column_norms(model), _layers(model, step)
    if step.include is None:  # the first layer's columns are the colours of the image
        norms = dict(list(norms.items())[1:])
    keep = {layer: _strongest(norms[layer], sparsity) for layer in layers if layer in norms}
    return column_masks(model, keep)
