"""An exception in one worker's pass is raised on all, and a loop may catch it and go on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from tests.processes import error_on, on_all, rows
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, sizes, train
from tests.trials import Trial, momentum

pytestmark = [pytest.mark.warm, pytest.mark.any_device]
DATA = points(36)


class Unpicklable(ArithmeticError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def failing_on(row, error):
    def loss_fn(model, batch):
        loss = cross_entropy(model, batch)
        if (batch[0].cpu() == DATA.tensors[0][row]).all(1).any():
            raise error()
        return loss

    return loss_fn


def skipping(world, trial, kind, **options):
    trainer, caught = trial.trainer(world, **options), 0
    for epoch in trainer.epochs(1):
        for batch in epoch:
            try:
                trainer.step(batch)
            except kind:
                caught += 1
                assert all(parameter.grad is None for parameter in trainer.model.parameters())
    return trainer.model.state_dict(), caught, trainer.steps


@sizes
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("row", "kind", "error"),
    [
        (23, torch.OutOfMemoryError, lambda: torch.OutOfMemoryError("out of memory")),
        (12, Unpicklable, lambda: Unpicklable(1, 2)),
    ],
)
def test_nothing_of_the_step_is_applied_and_the_next_one_works(workers, exact, row, kind, error):
    trial = Trial(failing_on(row, error), data=DATA, micro_batch=2)
    weights, caught, steps = zip(*on_all(workers, skipping, trial, kind, exact=exact), strict=True)
    model = mlp()
    assert_close(weights, plain_loop(model, momentum(model), cross_entropy, [DATA[:12], DATA[24:]]))
    assert (caught, steps) == ((1,) * workers, (2,) * workers)


def test_nor_do_its_statistics_or_its_buckets_stay(transport):
    def make():
        return nn.Sequential(
            mlp(outputs=750), mlp(inputs=750, hidden=750), nn.BatchNorm1d(3).double()
        )

    kept = torch.utils.data.Subset(DATA, [*range(12), *range(24, 36)])
    without = on_all(2, skipping, Trial(cross_entropy, make, kept), KeyError)
    results = on_all(2, skipping, Trial(failing_on(23, KeyError), make, DATA), KeyError)
    assert_close([weights for weights, _, _ in results], without[0][0], tolerance=0)


def test_the_first_pass_of_a_global_loss_may_fail_too():
    forward = lambda m, b: failing_on(23, KeyError)(m, b).expand(len(b[0]))  # noqa: E731
    trial = Trial(instep.GlobalLoss(forward, lambda m, losses: losses.mean()), data=DATA)
    assert [result[1:] for result in on_all(3, skipping, trial, KeyError)] == [(1, 2)] * 3


def test_a_replica_that_fails_alone_skips_its_step():
    trial = Trial(failing_on(23, KeyError), data=DATA, options={"sync": instep.LocalSGD(3)})
    results = on_all(2, lambda world: skipping(world, trial, KeyError, run_dir="run"))
    assert [result[1:] for result in results] == [(0, 3), (1, 3)]
    assert_close([weights for weights, _, _ in results], results[0][0], tolerance=0)
    assert [row["step"] for row in rows("run")] == [1, 2, 3]


def test_uncaught_it_is_one_traceback_from_the_worker_that_raised(capfd):
    trial = Trial(failing_on(23, lambda: KeyError("planted")), data=DATA)
    message = error_on(3, lambda world: train(trial.trainer(world)), kind=instep.WorkerError)
    assert message.startswith("worker 2 on ") and message.count("Traceback") == 1
    assert "raise error()" in message and capfd.readouterr().err == ""


def test_our_own_errors_are_raised_on_every_worker():
    def work(world):
        def loss_fn(model, batch):
            return cross_entropy(model, batch) if world.rank else None

        def metrics(model, batch):
            return {"x": "text" if world.rank else 1}

        _, caught, _ = skipping(world, Trial(loss_fn, data=DATA), instep.UsageError)
        with pytest.raises(instep.UsageError, match="is a str"):
            instep.evaluate(world, mlp(), metrics, instep.Loader(DATA, 12))
        return caught

    assert on_all(2, work) == [3, 3]


@pytest.mark.slow
def test_it_ends_the_job_where_the_others_wait_in_a_collective_of_their_own(capfd):
    def loss_fn(model, batch):
        loss = failing_on(23, lambda: KeyError("planted"))(model, batch)
        dist.barrier()
        return loss

    trial = Trial(loss_fn, data=DATA, micro_batch=6)
    message = error_on(2, lambda world: train(trial.trainer(world)), timeout=12)
    assert message.startswith("worker 1 on ") and "planted" in message
