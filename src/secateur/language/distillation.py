"""The `distill` step for a decoder: low-rank changes to its matrices, trained on a teacher's KL.

Only the changes have gradients and an optimiser's state (LoRA; Hu et al., 2021), and
each layer is computed again for the pass backward. So it needs little more memory than scoring.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from secateur.language.context import LanguageContext
from secateur.language.corpus import Passage
from secateur.language.decoder import Decoder
from secateur.language.forward import DecoderLayer, FinalNorm, OutputLayer, embed, final_states
from secateur.language.model import LanguageModel
from secateur.language.scoring import DecoderScorer
from secateur.span import Span
from secateur.spec.errors import DivergedError, MismatchError
from secateur.spec.training import Distill, Review, TrainResult

_RANK = 32
_REACH = 0.5
"""The share of the first batch's loss that a step at the peak rate would remove, by its slope.

That sets the rate (Polyak, 1969). A fixed one is ruinous for one model and idle for the next.
"""
_SPREAD = 0.1  # of the random factor. The smaller it is, the more a step changes that factor.
_PASSAGES, _BATCH = 256, 2
_WARM_UP = 4  # steps. Their rates do not depend on the length, so they can be timed to settle it.
_MOST_EPOCHS = 100
_OUTPUT_TOKENS = 128


class _LowRankChanges:
    """For each matrix of the layers, W + scale * up @ down."""

    def __init__(self, model: Decoder, context: LanguageContext) -> None:
        self._model, self._device = model, context.device
        self.norm = FinalNorm(model, context.device)
        random = torch.Generator().manual_seed(context.seed)
        self.scales, self.factors = dict[str, float](), dict[str, Tensor]()
        for name, (rows, columns) in model.matrices.items():
            if name.startswith("blk."):
                self.scales[name] = float(model.tensor(name).square().mean().sqrt()) / _SPREAD
                down = _SPREAD * torch.randn(_RANK, columns, generator=random)
                self.factors[f"{name}.down"] = down
                self.factors[f"{name}.up"] = torch.zeros(rows, _RANK)
        self.factors = {n: f.to(self._device).requires_grad_() for n, f in self.factors.items()}

    @torch.no_grad()
    def forward(self, ids: Tensor) -> list[Tensor]:
        """Each layer's input, and the last one's output."""
        states = [embed(self._model, ids[None], self._device)]
        for index in range(self._model.architecture.layers):
            states.append(self._layer(index, states[-1]))
        return states

    def backward(self, inputs: Sequence[Tensor], gradient: Tensor | None) -> None:
        """From the gradient of the last layer's output."""
        for index, x in reversed([*enumerate(inputs)]):
            self._layer(index, x.requires_grad_()).backward(gradient)
            gradient = x.grad

    def slope(self) -> float:
        """Of the loss along Adam's first step, which moves every number by the rate."""
        return sum(float(f.grad.abs().sum()) for f in self.factors.values() if f.grad is not None)

    @torch.no_grad()
    def merged(self) -> dict[str, Tensor]:
        weights = dict(self._model.weights)
        for name, scale in self.scales.items():
            change = scale * self.factors[f"{name}.up"] @ self.factors[f"{name}.down"]
            weights[name] = (weights[name] + change.cpu()).to(weights[name].dtype)
        return weights

    def _layer(self, index: int, x: Tensor) -> Tensor:
        layer = DecoderLayer(self._model, index, self._device)
        prefix = layer.prefix

        def changed(name: str, x: Tensor, y: Tensor) -> Tensor:
            down, up = (self.factors[f"{prefix}{name}.{each}"] for each in ("down", "up"))
            return y + F.linear(F.linear(x, down) * self.scales[prefix + name], up)

        layer.tap = changed
        return layer(x)


def distill(
    model: LanguageModel, step: Distill, context: LanguageContext
) -> tuple[LanguageModel, TrainResult]:
    teacher, device = context.teachers[step.teacher], context.device
    passages = context.corpus.training(step.images or _PASSAGES)
    batch, rate = min(step.batch_size or _BATCH, len(passages)), step.lr or 0.0
    changes = _LowRankChanges(model, context)
    optimizer = torch.optim.Adam(changes.factors.values(), betas=(0.9, 0.98))
    epochs = step.epochs or (_MOST_EPOCHS if step.minutes else 1)
    total = step.steps or math.ceil(epochs * steps_in_epoch(step, context))
    done, loss = 0, 0.0
    if saved := context.recall("training"):
        done, total, loss, rate = saved["progress"]
        optimizer.load_state_dict(saved["optimizer"])
        for name, factor in changes.factors.items():
            factor.data.copy_(saved["factors"][name])
    outputs = OutputLayer(teacher, device), OutputLayer(model, device)
    began, first = time.monotonic(), done
    while done < total:
        share = (done + 1) / _WARM_UP if done < _WARM_UP else (total - done) / (total - _WARM_UP)
        chosen = [passages[(done * batch + n) % len(passages)] for n in range(batch)]
        loss = _backward(changes, teacher, outputs, chosen, device)
        if not math.isfinite(loss):
            raise DivergedError(f"the loss is not finite after {done} steps; lower `lr`")
        rate = rate or _REACH * max(loss, 0.0) / (changes.slope() + 1e-30)
        optimizer.param_groups[0]["lr"] = rate * share
        torch.nn.utils.clip_grad_norm_(changes.factors.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        done += 1
        if step.minutes and done == _WARM_UP:
            pace = (time.monotonic() - began) / (done - first)
            total = min(total, max(done, int(60 * step.minutes / pace)))
        context.reporter.point(done, loss=loss, lr=rate * share)
        context.reporter.progress("distilling", 0.9 * done / total)
        state = {"factors": changes.factors, "optimizer": optimizer.state_dict()}
        context.keep("training", {"progress": (done, total, loss, rate), **state})

    quiet = Span(context.reporter, "", 0.95, 0.95)
    judge = DecoderScorer(teacher, context.corpus.holdout, device, quiet)
    models = model, replace(model, weights=changes.merged())
    start, end = (
        Review(iteration=n, divergence=scores.value("kl"), agreement=scores.value("agreement"))
        for n, scores in zip((0, done), (judge.score(each, quiet) for each in models), strict=True)
    )
    better = step.keep == "last" or (end.divergence or 0) < (start.divergence or 0)
    return models[better], TrainResult(
        type="distill",
        plan=(step.plain(steps=done, minutes=None, epochs=None),),
        epochs=done * batch / len(passages),
        iterations=done,
        stopped_early=False,
        loss=loss,
        chosen_by=None if step.keep == "last" else "divergence",
        start=start,
        kept=end if better else start,
        images=len(passages),
        batch_size=batch,
        accumulate=1,
        lr=rate,
        weight_decay=0,
        precision="float32",
        layout="contiguous",
        teacher=step.teacher or ("input" if teacher is context.source else "ancestor"),
        teacher_weight=1,
        recovery=step.teacher is None,
    )


def steps_in_epoch(step: Distill, context: LanguageContext) -> float:
    return max(
        1, len(context.corpus.training(step.images or _PASSAGES)) / (step.batch_size or _BATCH)
    )


def check_teacher(model: LanguageModel, step: Distill, context: LanguageContext) -> None:
    teacher = context.teachers[step.teacher]
    rows = {len(each.weights[each.head]) for each in (model, teacher)}
    if len(rows) > 1 or teacher.tokenizer.get_vocab() != model.tokenizer.get_vocab():
        raise MismatchError("teacher: it has other tokens than the model; give one of its family")


@torch.enable_grad()
def _backward(
    changes: _LowRankChanges,
    teacher: Decoder,
    outputs: tuple[OutputLayer, OutputLayer],
    passages: Sequence[Passage],
    device: torch.device,
) -> float:
    """Adds the gradient of the KL, averaged over the scored tokens, and gives that KL."""
    aims = final_states(teacher, [passage.ids for passage in passages], device)
    tokens, total = sum(int(passage.scored.sum()) for passage in passages), 0.0
    for passage, aim in zip(passages, aims, strict=True):
        *inputs, last = changes.forward(passage.ids)
        last.requires_grad_()
        for places in passage.scored.nonzero()[:, 0].split(_OUTPUT_TOKENS):
            p = outputs[0](aim[places - 1]).log_softmax(1)
            q = outputs[1](changes.norm(last[0, places - 1])).log_softmax(1)
            kl = F.kl_div(q, p, reduction="sum", log_target=True) / tokens
            kl.backward()
            total += kl.item()
        changes.backward(inputs, last.grad)
    return total
