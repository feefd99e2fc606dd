"""Quantisation-aware training, with straight-through gradients (Jacob et al., 2018).

It starts from the calibrated weights, and the grids stay as calibration chose them.
"""

from dataclasses import replace

import torch

from secateur.context import Context
from secateur.evaluation.holdout import merit
from secateur.model.editing import GraphEditor
from secateur.model.graph import Stored, Value, map_leaves
from secateur.model.module import Model
from secateur.model.quantization import ROUND_ROWS, Quantization
from secateur.quantize.gptq import highest_code
from secateur.quantize.int8 import with_quantization
from secateur.spec.training import Distill, Train, TrainResult
from secateur.train.steps import fit

_RATE = 0.02  # of a typical step between codes; Adam moves a weight by about its rate each time


def train_quantized(
    model: Model, step: Train | Distill, context: Context
) -> tuple[Model, TrainResult]:
    """The model with its quantised form trained, if the holdout finds that better."""
    form = model.quantization
    assert form is not None
    options: dict[str, object] = {"precision": "float32"} if step.precision == "auto" else {}
    if isinstance(step, Distill) and step.recovery is None:
        options["recovery"] = False  # the grids were calibrated on plain samples
    if step.lr is None and step.optimizer != "sgd" and form.weights:
        steps = torch.stack([weight.scales.float().median() for weight in form.weights.values()])
        options["lr"] = float(f"{_RATE * steps.median():.1e}")
    teacher = context.ancestor or with_quantization(model, None)
    trained, result = fit(
        _trainable(model, form), step.model_copy(update=options), replace(context, ancestor=teacher)
    )
    if result.start and result.kept and merit(result.kept) < merit(result.start):
        context.reporter.warn(
            "training with simulated rounding did not beat calibration on the holdout, so the "
            "calibrated weights are delivered; try more epochs, or a lower `lr`"
        )
        return model, result
    return with_quantization(model, _updated(form, trained, model)), result


def _trainable(model: Model, form: Quantization) -> Model:
    """The quantised graph, with nodes that round its weights."""
    simulated = Model(form.graph, form.all_tensors(model.tensors()), model.card)
    editor, rounded = GraphEditor(simulated), dict[object, Value]()
    for name, weight in form.weights.items():
        scales = editor.store("scales", weight.scales.float().flatten())
        zeros = editor.store("zeros", torch.zeros(weight.scales.numel(), dtype=torch.int32))
        blocks = editor.call("reshape.default", Stored(name), [weight.scales.numel(), -1])
        bounds = -weight.limit, highest_code(weight.limit)
        blocks = editor.call(ROUND_ROWS, blocks, scales, zeros, 0, *bounds)
        rounded[Stored(name)] = editor.call("reshape.default", blocks, list(weight.codes.shape))
    for node in form.graph.nodes:
        editor.append(node.with_args(**map_leaves(lambda x: rounded.get(x, x), dict(node.args))))
    student = editor.finish()
    student.masks = {
        name: mask
        for name, mask in model.masks.items()
        if name in form.graph.roles and mask.shape == student.tensor(name).shape
    }
    return student


def _updated(form: Quantization, trained: Model, source: Model) -> Quantization:
    learnt, floats, weights = trained.tensors(), source.tensors(), {}
    for name, old in form.weights.items():
        codes = learnt[name].reshape(*old.scales.shape, -1) / old.scales.float()[..., None]
        codes = codes.round().clamp(-old.limit, highest_code(old.limit))
        weights[name] = replace(old, codes=codes.to(torch.int8).reshape(old.codes.shape))
    known = floats | dict(form.tensors)
    tensors = {
        name: learnt[name].to(known[name].dtype)
        for name in (form.graph.roles.keys() & learnt.keys()) - weights.keys()
        if name in form.tensors or not torch.equal(learnt[name], floats[name])
    }
    return replace(form, weights=weights, tensors=tensors, file=None)
