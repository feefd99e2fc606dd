"""Editing a decoder matrix by matrix, each refitted first to make up for the edits before it.

Two streams of hidden states go through the layers side by side: the teacher's, and that of the
model as it is being edited. Only those and one layer of each are on the device at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from secateur.language.context import LanguageContext
from secateur.language.corpus import Passage
from secateur.language.decoder import Decoder
from secateur.language.forward import BRANCHES, DecoderLayer, FinalNorm, Sublayer, embed
from secateur.language.rounding import Hessian, mirrored
from secateur.memory import release_memory
from secateur.model.products import gram, linear, product

_CHECKING = 4  # one passage in so many checks the refit that the others suggest


class LayerEdit(ABC):
    """What is done to the layers, and how that is kept."""

    def touches(self, index: int) -> bool:
        return True

    def narrow(
        self, layer: DecoderLayer, branch: Sublayer, mixed: Iterable[Tensor]
    ) -> Tensor | None:
        """Cut the branch, and give the inputs of its writer that stay."""
        return None

    @abstractmethod
    def settle(self, layer: DecoderLayer, name: str, weight: Tensor, hessian: Hessian) -> None:
        """Give the layer its final matrix, near the refitted `weight`."""

    @abstractmethod
    def saved(self, layer: DecoderLayer) -> dict[str, Tensor]:
        """What was made of a finished layer, by the names within it."""

    @abstractmethod
    def restore(self, layer: DecoderLayer, saved: dict[str, Tensor]) -> None: ...


class LeastSquares:
    """Least squares of some targets on a matrix's inputs, from sums over two sets of passages."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self.products = torch.zeros(2, inputs, inputs, device=device)
        self.pulls = torch.zeros(2, outputs, inputs, device=device)
        self.tokens = [0, 0]

    def add(self, place: int, inputs: Tensor, targets: Tensor) -> None:
        part, inputs = int(place % _CHECKING == _CHECKING - 1), inputs.flatten(0, 1)
        gram(inputs, into=self.products[part])
        self.pulls[part] += product(targets.flatten(0, 1).T, inputs)
        self.tokens[part] += len(inputs)

    def refit_reader(self, weight: Tensor) -> tuple[Tensor, Hessian]:
        """Where the targets are what its inputs lack of the teacher's."""
        return self._refit(weight, torch.stack([product(weight, each) for each in self.pulls]))

    def refit_writer(self, weight: Tensor) -> tuple[Tensor, Hessian]:
        """Where the targets are its outputs."""
        given = torch.stack([linear(weight, mirrored(each)) for each in self.products])
        return self._refit(weight, self.pulls - given)

    def _refit(self, weight: Tensor, pulls: Tensor) -> tuple[Tensor, Hessian]:
        """`pulls` are the sums of each miss in the outputs times the inputs.

        Much of a miss is noise that no weights foresee, and fitting it would add error at every
        layer. So the change is scaled to what a fit on one set gains on the other.
        """
        release_memory()  # the peak is here, on top of the gaps that the passages have left
        trial = Hessian.of(self.products[0], self.tokens[0]).solve(pulls[0])
        gain = (trial * pulls[1]).sum()
        cost = (linear(trial, mirrored(self.products[1])) * trial).sum()
        trust = (gain / cost).nan_to_num(1).clamp(0, 1)
        hessian = Hessian.of(self.products.sum(0), sum(self.tokens))
        return weight + trust * hessian.solve(pulls.sum(0)), hessian


class Reconstruction:
    def __init__(
        self, teacher: Decoder, passages: Sequence[Passage], context: LanguageContext
    ) -> None:
        self._teacher, self._context = teacher, context
        self._theirs = [embed(teacher, each.ids[None], context.device) for each in passages]
        self._ours = list(self._theirs)

    @torch.no_grad()
    def run(self, edit: LayerEdit, kept: Sequence[int]) -> list[dict[str, Tensor]]:
        """What the edit made of each of the `kept` layers. A snapshot follows every one."""
        context, count, made = self._context, self._teacher.architecture.layers, []
        for index in range(count):
            context.reporter.progress(f"layer {index + 1} of {count}", index / count)
            theirs, ours = (DecoderLayer(self._teacher, index, context.device) for _ in range(2))
            saved = context.recall(key := f"layer {index}") if edit.touches(index) else {}
            if index in kept and saved is None:
                for branch in BRANCHES:
                    self._repair(theirs, ours, branch, edit)
                made.append(context.keep(key, edit.saved(ours)))
                continue
            self._theirs = [theirs(x) for x in self._theirs]
            if index in kept:
                edit.restore(ours, saved)
                self._ours = [ours(x) for x in self._ours]
                made.append(saved)
        return made

    def final_products(self) -> tuple[Tensor, int]:
        """After `run`: the sum of x xᵀ over the output layer's inputs, and their count."""
        states = FinalNorm(self._teacher, self._context.device)(torch.cat(self._ours, 1)[0])
        return states.T @ states, len(states)

    def _repair(
        self, theirs: DecoderLayer, ours: DecoderLayer, branch: Sublayer, edit: LayerEdit
    ) -> None:
        width, device = self._teacher.architecture.width, self._context.device
        drift, aims, scales = LeastSquares(width, width, device), [], []
        for place, (h, x) in enumerate(zip(self._theirs, self._ours, strict=True)):
            normed, wanted = ours.norm(branch.norm, x), theirs.norm(branch.norm, h)
            drift.add(place, normed, wanted - normed)
            written = theirs.linear(branch.writer, theirs.mix(branch, wanted))
            self._theirs[place] = h = h + theirs.norm(branch.closing_norm, written)
            # Unless a norm follows it, a writer can also make up for what the stream lacks.
            aim, whole = (written, written) if theirs.has(branch.closing_norm) else (h - x, h)
            aims.append(aim)
            # The next norm makes errors relative. Unscaled, a few huge tokens would decide all.
            scales.append(whole.square().mean(2, keepdim=True).add(1e-12).rsqrt())
        readers = {
            f"{m}.weight": ours.weights[f"{m}.weight"] for m in branch.readers if ours.has(m)
        }
        stacked, hessian = drift.refit_reader(torch.cat([*readers.values()]))
        for name, weight in zip(readers, stacked.split([*map(len, readers.values())]), strict=True):
            edit.settle(ours, name, weight, hessian)

        mixed = [ours.mix(branch, ours.norm(branch.norm, x)) for x in self._ours]
        if (stay := edit.narrow(ours, branch, map(torch.mul, mixed, scales))) is not None:
            mixed = [each[..., stay] for each in mixed]
        weight = ours.weights[name := f"{branch.writer}.weight"]
        bias = ours.weights.get(f"{branch.writer}.bias", 0)
        fit = LeastSquares(weight.shape[1], width, device)
        for place, (x, aim, scale) in enumerate(zip(mixed, aims, scales, strict=True)):
            fit.add(place, x * scale, (aim - bias) * scale)
        edit.settle(ours, name, *fit.refit_writer(weight))
        self._ours = [x + ours.write(branch, m) for x, m in zip(self._ours, mixed, strict=True)]
