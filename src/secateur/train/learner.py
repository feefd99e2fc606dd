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
from secateur.model.inputs import channels_last
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.spec.training import Layout, Precision
from secateur.train.hints import Hint, HintingTeacher, expose
from secateur.train.losses import JointLoss, MixedBatch
from secateur.train.optimizer import build_optimizer, frozen_layers, frozen_norms, rate_factor
from secateur.train.plan import TrainingPlan

_SHUFFLE, _DROPOUT, _MIXUP = range(3)  # independent streams of the job's seed


@dataclass(frozen=True)
class Mode:
    """How the forward and backward passes are computed."""

    layout: Layout = "contiguous"
    precision: Precision = "float32"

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
            with mode.autocast(mixed.batch.images.device):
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
        self._student: nn.Module = _Student(self.model, plan.loss, plan.hint)

    def share(self) -> None:
        """Start averaging gradients with the other devices, which call this too."""
        # Each device keeps batch-norm statistics of its own, and the first one's are delivered.
        # Looking for unused parameters serves auxiliary heads, and also stops DDP from reordering
        # its sums after the first step, which a resumed run would do at another moment.
        shared = DistributedDataParallel(self._student, find_unused_parameters=True)
        shared.broadcast_buffers = False  # as an argument, its name depends on torch's version
        self._student = shared

    def batches(self) -> Iterator[Batch]:
        """This device's share of each step that remains."""
        plan = self.plan
        while self.iteration < plan.iterations:
            epoch, start = divmod(self.iteration, plan.per_epoch)
            batches = plan.split.batches(
                plan.step_size,
                seed=self._seed(_SHUFFLE, epoch),
                augment=plan.options.augment,
                start=start,
                shard=(self._rank, self._world),
                device=self.device,
            )
            yield from islice(
                batches, min(plan.per_epoch - start, plan.iterations - self.iteration)
            )

    def step(self, batch: Batch) -> dict[str, float]:
        """Learn from a batch, and say how it went."""
        plan = self.plan
        terms = self.backward(batch)
        if self.mode.precision == "bfloat16" and not self.gradient_norm().isfinite():
            # It has float32's range, so a faulty kernel is likelier than an overflow.
            self.mode = replace(self.mode, precision="float32")
            terms = self.backward(batch)
        factor = rate_factor(plan.options, self.iteration, plan.iterations)
        norm = self._update(factor)
        self.iteration += 1
        with torch.no_grad():
            plan.hook.after_step(self.model, self.optimizer, self.iteration / plan.iterations)
            for name, mask in self.model.masks.items():
                self.model.tensor(name).masked_fill_(~mask, 0)
        values = {"loss": plan.loss.combine(terms).item(), "lr": plan.lr * factor}
        if 0 < plan.loss.teacher_weight < 1:
            values |= {"label_loss": terms[0].item(), "teacher_loss": terms[1].item()}
        # With loss scaling an overflow is routine: the step is skipped and the scale lowered.
        if norm.isfinite() or not self._scaler.is_enabled():
            values["grad_norm"] = norm.item()
        return values | plan.hook.values()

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
        for module in self._frozen_norms if self._freezing else ():
            module.eval()
        for module in self.model.modules() if self.plan.keeps_statistics else ():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                module.eval()
        for module in () if self.plan.options.dropout else self.model.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                module.eval()

    def _seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence([self.plan.seed, *keys]).generate_state(1)[0])

    def _mix(self, batch: Batch) -> MixedBatch:
        mix = 1.0
        if alpha := self.plan.options.mixup:
            mix = np.random.default_rng(self._seed(_MIXUP, self.iteration)).beta(alpha, alpha)
        if self.mode.layout == "channels_last":
            batch = replace(batch, inputs=channels_last(batch.inputs))
        return MixedBatch.of(batch, mix)

    def _accumulate(self, mixed: MixedBatch, totals: Tensor) -> Tensor:
        seed = self._seed(_DROPOUT, self.iteration, self._rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
        self.optimizer.zero_grad()
        *early, last = mixed.parts(self.passes)
        with getattr(self._student, "no_sync", nullcontext)():
            sums = [self._pass(part, totals) for part in early]
        return torch.stack([*sums, self._pass(last, totals)]).sum(0)

    def _pass(self, part: MixedBatch, totals: Tensor) -> Tensor:
        with self.mode.autocast(self.device):
            taught = self._teacher.teach(part.batch) if self._teacher else (None, None)
        sums = self._student(part, *taught, self.mode)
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
