"""Training one case with instep and with the plain loop, for the tests of ordinary code."""

from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch.utils.data import DataLoader

import instep
from tests.processes import on_all
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, train


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.5)


@dataclass
class Trial:
    loss_fn: Any = cross_entropy
    make_model: Any = mlp
    data: Any = field(default_factory=lambda: points(30))
    batch: int = 12
    micro_batch: int | None = 4
    make_optimizer: Any = momentum
    collate_fn: Any = None
    options: dict = field(default_factory=dict)

    def trainer(self, world, **more):
        model = self.make_model()
        sizes = {"micro_batch": self.micro_batch, "collate_fn": self.collate_fn}
        loader = instep.Loader(self.data, self.batch, **sizes)
        options = {"progress": False} | self.options | more
        return instep.Trainer(
            world, model, self.make_optimizer(model), self.loss_fn, loader, **options
        )

    def run(self, workers, **init):
        """Every worker's weights after two epochs, and the summary's warnings."""

        def work(world):
            trainer = self.trainer(world)
            return train(trainer, 2), trainer.summary["warnings"]

        weights, warnings = zip(*on_all(workers, work, **init), strict=True)
        assert_close(weights, weights[0], tolerance=0)
        return weights, warnings[0]

    def plain(self, loss_fn=None, make_model=None):
        model = (make_model or self.make_model)()
        batches = [*DataLoader(self.data, self.batch, collate_fn=self.collate_fn)] * 2
        return plain_loop(model, self.make_optimizer(model), loss_fn or self.loss_fn, batches)

    def assert_right(self, workers, plain_loss=None, plain_model=None, **init):
        weights, warnings = self.run(workers, **init)
        assert warnings == []
        assert_close(weights, self.plain(plain_loss, plain_model))

    def stop(self, workers, kind=instep.UsageError):
        """The message with which every worker stops, while it still has the first weights."""

        def work(world):
            trainer = self.trainer(world)
            with pytest.raises(kind) as caught:
                train(trainer)
            return trainer.model.state_dict(), str(caught.value)

        weights, messages = zip(*on_all(workers, work), strict=True)
        assert_close(weights, self.make_model().state_dict(), tolerance=0)
        assert len(set(messages)) == 1
        return messages[0]
