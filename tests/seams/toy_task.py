"""A task that reads one output as the number of a class, as for ratings."""

import numpy as np

from secateur.tasks.base import Task
from secateur.tasks.metric import Metric


class Ordinal(Task):
    @classmethod
    def fits(cls, model):
        return model.output_shape[1:] == (1,)

    def count_classes(self, model):
        return 4

    def loss(self, output, batch):
        return (output[:, 0] - batch.labels).square()

    def decide(self, output):
        return output[:, 0].round().long()

    def metric(self):
        return WithinHalf()


class WithinHalf(Metric):
    name = "within_half"

    def statistics(self, output, batch):
        return (output[:, 0] - batch.labels).abs()

    def score_of(self, rows):
        return float(np.mean(rows < 0.5))
