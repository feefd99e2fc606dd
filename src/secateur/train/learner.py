"""One device's copy of the model, and how it takes an optimiser step."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from secateur.data.batch import Batch
from secateur.evaluation.inference import in_float32
from secateur.evaluation.teacher import Teacher
from secateur.memory import is_out_of_memory
from secateur.model.graph import leaves, map_leaves
from secateur.model.inputs import channels_last
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.training import Layout, Precision, Training
from secateur.train.hints import Hint, HintingTeacher, expose
from secateur.train.losses import JointLoss, MixedBatch
from secateur.train.optimizer import (
    build_optimizer,
    frozen_layers,
    frozen_norms,
    layer_rates,
    rate_factor,
    steady_tensors,
)
from secateur.train.plan import TrainingPlan

_SHUFFLE, _DROPOUT, _MIXUP = range(3)  # independent streams of the job's seed
_MIXED_SHARE = 0.6  # of a recovery's batches
_KEPT_BYTES = 2**28  # of the teacher's answers


@dataclass(frozen=True)
class Mode:
    """How the forward and backward passes are computed."""

    layout: Layout = "contiguous"
    precision: Precision = "float32"

    @classmethod
    def of(cls, step: Training) -> "Mode":
        """The step's own, with the plainest for what it leaves open."""
        return cls(
            "contiguous" if step.layout == "auto" else step.layout,
            "float32" if step.precision == "auto" else step.precision,
        )

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.layout == "channels_last" else torch.contiguous_format

    def autocast(self, device: torch.device) -> torch.autocast:
        if self.precision == "float32":
            return torch.autocast(device.type, enabled=False)
        return torch.autocast(device.type, getattr(torch, self.precision))


class _Student(nn.Module):
    """The model with its loss, so that DDP waits only for the gradients that the loss has."""

    def __init__(self, model: Model, loss: JointLoss, hint: Hint | None) -> None:
        super().__init__()
        # A shallow copy shares the weights, and leaves the model that is reviewed its own outputs.
        self.model = expose(copy.copy(model), hint.pooled) if hint else model
        self.loss, self.hint = loss, hint

    def forward(
        self, mixed: MixedBatch, taught: Any, features: Tensor | None, mode: Mode
    ) -> Tensor:
        try:
            with mode.autocast(mixed.batch.main_input.device):
                output = self.model(*mixed.batch.inputs)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InvalidRequestError(
                "batch_size: a batch norm of this model cannot train on one image at a time; "
                "each device needs a batch of at least 2, and the memory for it"
            ) from None
        label, teacher = self.loss.sums(
            in_float32(output[0] if self.hint else output), taught, mixed
        )
        if self.hint and features is not None:
            teacher = teacher + self.hint.sum(output[1], features, mixed.batch)
        return torch.stack([label, teacher])


class Learner:
    """Trains a copy of `model`.

    Everything random in a step comes from the seed and the step's number, so the state holds no
    generator. It does reseed torch's global one: call it under `torch.random.fork_rng`.
    """

    def __init__(
        self,
        model: Model,
        plan: TrainingPlan,
        mode: Mode,
        device: torch.device,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self.plan, self.mode, self.device = plan, mode, device
        self._rank, self._world = shard
        self.iteration = 0
        self.passes = plan.passes
        """The parts into which this device's share of a step is split."""
        self.model = copy.deepcopy(model).to(device)
        self.model.masks = {name: mask.to(device) for name, mask in model.masks.items()}
        self._prepare_parameters()
        self._quicken_norms()
        self.optimizer = build_optimizer(self.model, plan.options, plan.lr, plan.weight_decay)
        self._scaler = torch.GradScaler(device.type, enabled=mode.precision == "float16")
        self._teacher = plan.teacher and (
            HintingTeacher(plan.teacher, plan.card, device, plan.hint)
            if plan.hint
            else Teacher(plan.teacher, plan.card, device)
        )
        hint = plan.hint and replace(plan.hint, columns=plan.hint.columns.to(device))
        self._student: nn.Module = _Student(self.model, plan.loss, hint)

    def share(self) -> None:
        """Start averaging gradients with the other devices, which call this too."""
        # Each device keeps batch-norm statistics of its own, and the first one's are delivered.
        # Looking for unused parameters serves auxiliary heads, and also stops DDP from reordering
        # its sums after the first step, which a resumed run would do at another moment.
        shared = DistributedDataParallel(self._student, find_unused_parameters=True)
        shared.broadcast_buffers = False  # as an argument, its name depends on torch's version
        self._student = shared

    def batches(self, until: int | None = None) -> Iterator[Batch]:
        """This device's share of each step that remains."""
        plan, until = self.plan, until or self.plan.iterations
        while self.iteration < until:
            epoch, start = divmod(self.iteration, plan.per_epoch)
            batches = plan.split.batches(
                plan.step_size,
                seed=self._seed(_SHUFFLE, epoch if plan.answers is None else 0),
                augment=plan.augment,
                start=start,
                shard=(self._rank, self._world),
                device=self.device,
            )
            yield from islice(batches, min(plan.per_epoch - start, until - self.iteration))

    def step(self, batch: Batch) -> dict[str, Tensor | float]:
        """Learn from a batch, and say how it went. Nothing here waits for a GPU."""
        plan = self.plan
        terms = self.backward(batch)
        doubtful = self.mode.precision == "bfloat16" and self.device.type == "cpu"
        if doubtful and not self.gradient_norm().isfinite():
            # It has float32's range, so a faulty oneDNN kernel is likelier than an overflow.
            self.mode = replace(self.mode, precision="float32")
            terms = self.backward(batch)
        factor = rate_factor(plan.options, self.iteration, plan.iterations)
        norm = self._update(factor)
        self.iteration += 1
        with torch.no_grad():
            plan.hook.after_step(self.model, self.optimizer, self.iteration / plan.iterations)
            for name, mask in self.model.masks.items():
                self.model.tensor(name).masked_fill_(~mask, 0)
        values: dict[str, Tensor | float] = {
            "loss": plan.loss.combine(terms),
            "lr": plan.lr * factor,
            "grad_norm": norm,
        }
        if 0 < plan.loss.teacher_weight < 1:
            values |= {"label_loss": terms[0], "teacher_loss": terms[1]}
        return {**values, **plan.hook.values()}

    @torch.no_grad()
    def look(self, batch: Batch) -> Tensor:
        """The loss on the next step's batch, which is passed over unlearnt."""
        self._set_modes()
        mixed = self._mix(batch)
        parts = enumerate(mixed.parts(self.passes))
        sums = [self._student(part, *self._taught(part, n), self.mode) for n, part in parts]
        self.iteration += 1
        totals = self.plan.loss.totals(mixed).clamp(min=1e-12)
        return self.plan.loss.combine(torch.stack(sums).sum(0) / totals)

    def backward(self, batch: Batch) -> Tensor:
        """Fill the gradients, in more passes if memory runs out. Gives the loss's two terms."""
        self._set_modes()
        mixed = self._mix(batch)
        totals = self._summed(self.plan.loss.totals(mixed)).clamp(min=1e-12)
        while True:
            try:
                return self._summed(self._accumulate(mixed, totals)) / totals
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.passes >= len(mixed.batch):
                raise InvalidRequestError(
                    "there is not enough memory to train on even one image at a time; freeze "
                    "some layers, lower `precision` or the input size, or use a larger device"
                )
            self.passes = min(2 * self.passes, len(mixed.batch))

    def gradient_norm(self) -> Tensor:
        gradients = [parameter.grad for parameter in self.model.parameters()]
        return nn.utils.get_total_norm([g for g in gradients if g is not None])

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": self.iteration,
            "passes": self.passes,
            "model": self.model.state_dict(),
            "masks": self.model.masks,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "hook": self.plan.hook.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self.passes = state["iteration"], state["passes"]
        self.model.load_state_dict(state["model"])
        self.model.masks = {name: mask.to(self.device) for name, mask in state["masks"].items()}
        self.optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])
        self.plan.hook.load_state_dict(state["hook"])

    def _prepare_parameters(self) -> None:
        for parameter in self.model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=self.mode.memory_format)
        options, layers = self.plan.options, self.model.layers()
        frozen = frozen_layers(self.model, options)
        self._frozen = [self.model.tensor(name) for layer in frozen for name in layers[layer]]
        self._frozen_norms = frozen_norms(self.model, frozen)
        # Layers that will be released keep their gradients, since DDP fixes its set at the start.
        if options.freeze and options.freeze.steps is None:
            for tensor in self._frozen:
                tensor.requires_grad_(False)
        asked = layer_rates(self.model, options)
        for name in steady_tensors(self.model) if self.plan.recovery else ():
            if name not in asked:
                self.model.tensor(name).requires_grad_(False)

    def _quicken_norms(self) -> None:
        """A momentum meant for a long run would leave the statistics far behind in a short one."""
        least = min(0.1, 20 / self.plan.iterations)
        for module in self.model.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                module.momentum = max(module.momentum or 0.1, least)

    @property
    def _freezing(self) -> bool:
        freeze = self.plan.options.freeze
        return freeze is not None and (freeze.steps is None or self.iteration < freeze.steps)

    def _set_modes(self) -> None:
        self.model.train()
        recovery = self.plan.recovery
        for module in self._frozen_norms if self._freezing else ():
            module.eval()
        for module in self.model.modules() if self.plan.keeps_statistics else ():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                module.eval()
        dropout = self.plan.options.dropout
        for module in () if dropout or (dropout is None and not recovery) else self.model.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                module.eval()

    def _seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence([self.plan.seed, *keys]).generate_state(1)[0])

    def _mix(self, batch: Batch) -> MixedBatch:
        random = np.random.default_rng(self._seed(_MIXUP, self.iteration))
        if self.mode.layout == "channels_last":
            batch = replace(batch, inputs=channels_last(batch.inputs))
        if alpha := self.plan.options.mixup:
            return MixedBatch.of(batch, random.beta(alpha, alpha))
        chance, share, *place = random.random(4).tolist()
        if self.plan.splicer and chance < self.plan.loss.teacher_weight:
            return MixedBatch.of(self.plan.splicer(batch, random))
        if self.plan.mixes and chance < _MIXED_SHARE / 2:
            return MixedBatch.cut(batch, share, place)
        return MixedBatch.of(batch, share if self.plan.mixes and chance < _MIXED_SHARE else 1)

    def _accumulate(self, mixed: MixedBatch, totals: Tensor) -> Tensor:
        seed = self._seed(_DROPOUT, self.iteration, self._rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
        self.optimizer.zero_grad()
        *early, last = mixed.parts(self.passes)
        with getattr(self._student, "no_sync", nullcontext)():
            sums = [self._pass(part, place, totals) for place, part in enumerate(early)]
        return torch.stack([*sums, self._pass(last, len(early), totals)]).sum(0)

    def _taught(self, part: MixedBatch, place: int) -> tuple[Any, Tensor | None]:
        """The teacher's outputs and features, which are kept where the batch will come again."""
        kept = self.plan.answers
        share = self._rank, self._world, self.passes, place
        key = self.iteration % self.plan.per_epoch, share, self.mode
        if kept is not None and key in kept:
            return kept[key]
        with self.mode.autocast(self.device):
            taught = self._teacher.teach(part.batch) if self._teacher else (None, None)
        size = sum(tensor.nbytes for tensor in leaves(taught) if tensor is not None)
        if kept is not None and len(kept) * size < _KEPT_BYTES:
            kept[key] = map_leaves(lambda x: x if x is None else x.clone(), taught)
        return taught

    def _pass(self, part: MixedBatch, place: int, totals: Tensor) -> Tensor:
        sums = self._student(part, *self._taught(part, place), self.mode)
        # DDP takes the mean over devices, and `totals` has divided by all of them already.
        loss = self.plan.loss.combine(sums / totals) * self._world
        try:
            self._scaler.scale(loss).backward()
        except (RuntimeError, MemoryError) as error:
            exchanging = getattr(self._student, "require_backward_grad_sync", False)
            if exchanging and is_out_of_memory(error):
                raise InvalidRequestError(
                    "a device ran out of memory while exchanging gradients, where a step cannot "
                    "be taken again; lower `batch_size` and raise `accumulate`"
                ) from error
            raise
        return sums.detach()

    def _update(self, factor: float) -> Tensor:
        """Take the optimiser's step. Gives the norm, before clipping, of the gradients it used."""
        for tensor in self._frozen if self._freezing else ():
            tensor.grad = None
        for name, mask in self.model.masks.items():
            if (gradient := self.model.tensor(name).grad) is not None:
                gradient.masked_fill_(~mask, 0)
        self._scaler.unscale_(self.optimizer)
        norm = self.gradient_norm()
        if limit := self.plan.options.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), limit, norm)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return norm

    def _summed(self, values: Tensor) -> Tensor:
        if isinstance(self._student, DistributedDataParallel):
            distributed.all_reduce(values)
        return values
