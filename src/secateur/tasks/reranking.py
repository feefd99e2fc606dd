"""One score for a query and a passage, by which the query's candidates are ordered."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from secateur.data.batch import Batch
from secateur.data.retrieval import RetrievalRows
from secateur.data.split import Split
from secateur.model.module import Model
from secateur.spec.models import Card
from secateur.spec.pairing import is_pair_scorer
from secateur.tasks.base import Side, Task
from secateur.tasks.class_scores import from_logits, to_logits
from secateur.tasks.heads import vector_width
from secateur.tasks.metric import Metric
from secateur.tasks.ranking import Auroc
from secateur.tasks.regression import Spearman, are_flags
from secateur.tasks.retrieval import by_score, changed_rankings, ranking_metrics


class Reranking(Task):
    @classmethod
    def fits(cls, model: Model) -> bool:
        text = model.card.text
        return bool(text and text.joins_pairs) and vector_width(model) in (1, 2)

    @classmethod
    def plausible(cls, model: Model) -> bool:
        return False  # it looks like any classifier of pairs

    def scores(self, output: Any) -> Tensor:
        """(N, 1): the logit of relevance. Of two outputs, the second stands for relevant."""
        logits = to_logits(self.main(output), self.card).flatten(1)
        return logits.diff() if logits.shape[1] == 2 else logits

    def metric(self) -> Metric:
        return Spearman(self._pairs)

    def metrics_for(self, split: Split) -> list[Metric]:
        """Pairs that are not grouped by query have only an order among them all."""
        overall = [self.metric(), Auroc(self._relevance)]
        if isinstance(samples := split.samples, RetrievalRows):
            return [*ranking_metrics(samples, self.scores, by_score), *overall]
        return overall[::-1] if are_flags(split) else overall[:1]

    def loss(self, output: Any, batch: Batch) -> Tensor:
        logits, grades = self._pairs(output, batch)
        losses = functional.binary_cross_entropy_with_logits(
            logits, grades.clamp(0, 1), reduction="none"
        )
        return losses[:, 0]

    def divergence(self, output: Any, reference: Any, batch: Batch) -> Tensor:
        """The logits' squared error. Probabilities would flatten the order of poor candidates."""
        return (self.scores(output) - self.scores(reference)).square()[:, 0] / 2

    def shape_noise(self, noise: Tensor, output: Tensor, batch: Batch, is_main: bool) -> Tensor:
        return noise * is_main

    def as_labels(self, output: Any, batch: Batch) -> Tensor:
        return self.scores(output)

    def align_teacher(self, teacher: Card) -> Callable[[Any], Any]:
        """A teacher is bound to no data, and so may still be known as a regressor of pairs."""
        if not is_pair_scorer(teacher):
            super().align_teacher(teacher)
        theirs = Reranking(teacher)

        def align(output: Any) -> Tensor:
            logits = theirs.scores(output)
            two = self.card.activation == "softmax"
            return from_logits(functional.pad(logits, (1, 0)) if two else logits, self.card)

        return align

    def previews(self, before: Side, after: Side, split: Split) -> dict[str, Any]:
        return changed_rankings(before, after) or super().previews(before, after, split)

    def _pairs(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.labels is not None
        return self.scores(output), batch.labels.reshape(len(batch), 1).float()

    def _relevance(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, grades = self._pairs(output, batch)
        return logits, grades > 0
