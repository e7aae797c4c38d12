import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import instep
from tests.processes import error_on, on_all
from tests.reference import assert_close, cross_entropy, mlp, points, sgd, train

pytestmark = pytest.mark.warm


def make(world, model=None, loader=None, optimizer=None, loss_fn=cross_entropy, **options):
    model = model or mlp()
    loader = instep.Loader(points(8), 4) if loader is None else loader
    return instep.Trainer(world, model, optimizer or sgd(model), loss_fn, loader, **options)


@pytest.mark.parametrize(
    ("differs", "words"),
    [
        (
            lambda r: {"model": mlp(hidden=8 + r)},
            "0.weight: float64[8, 6] on worker 0, but float64[9, 6]",
        ),
        (lambda r: {"model": mlp()[: 3 - r]}, "2.weight: float64[3, 8] on worker 0, but none"),
        (lambda r: {"loader": instep.Loader(points(8 + r), 4)}, "length: 8 on worker 0, but 9"),
        (
            lambda r: {"loader": instep.Loader(points(8), 4 + r)},
            "global_batch: 4 on worker 0, but 5",
        ),
        (lambda r: {"run_dir": None if r else "run"}, "run_dir: True on worker 0, but False"),
    ],
)
@pytest.mark.slow
def test_workers_that_differ_are_told_in_what(differs, words):
    work = lambda world: make(world, **differs(world.rank))  # noqa: E731
    assert words in error_on(2, work, kind=instep.MismatchError)


def test_all_workers_start_from_worker_0s_weights():
    results = on_all(3, lambda world: make(world, mlp(seed=world.rank)).model.state_dict())
    assert_close(results, mlp(seed=0).state_dict(), tolerance=0)


def exact_loader():
    return instep.Loader(points(8), 4, micro_batch=2)


@pytest.mark.parametrize(
    ("exact", "wrong", "words"),
    [
        (False, lambda: {"loader": DataLoader(points(8))}, "instep.Loader(dataset, global_batch="),
        (False, lambda: {"model": nn.parallel.DistributedDataParallel(mlp())}, "model.module"),
        (False, lambda: {"buffers": {"*.counts": "sum"}}, "matches none of the model's buffers"),
        (False, lambda: {"buffers": {"*": "add"}}, "Choose from sum, mean"),
        (False, lambda: {"override": ["rate"]}, "some of lr, momentum"),
        (False, lambda: {"optimizer": sgd(mlp())}, "none of the model's parameters"),
        (False, lambda: {"loss_fn": nn.CrossEntropyLoss()}, "def loss_fn(model, batch)"),
        (False, lambda: {"loader": instep.Loader(points(3), 4, drop_last=True)}, "no steps"),
        (False, lambda: {"on_nonfinite": "ignore"}, '"raise" or "skip"'),
        (False, lambda: {"sync": instep.LocalSGD}, "sync must be"),
        (False, lambda: {"checkpoint_every": 0}, "checkpoint_every"),
        (False, lambda: {"state": {"best": 0.5}}, "keep it in a dict"),
        (False, lambda: {"state": {"best": {"net": mlp()}}}, "state['best'] holds torch.nn"),
        (False, lambda: {"config": {"net": mlp()}}, "JSON"),
        (False, lambda: {"precision": "fp16", "sync": instep.AllReduce("int8")}, '"bf16"'),
        (True, dict, "no micro_batch"),
        (
            True,
            lambda: {"loader": exact_loader(), "sync": instep.LocalSGD(2)},
            "part of the algorithm",
        ),
        (True, lambda: {"loader": exact_loader(), "sync": instep.AllReduce("bf16")}, "compress"),
    ],
)
@pytest.mark.slow
def test_what_cannot_work_is_refused_at_the_start(exact, wrong, words):
    assert words in error_on(1, lambda world: make(world, **wrong()), exact=exact)


def test_idle_workers_are_pointed_out(capfd):
    on_all(3, lambda world: train(make(world, loader=exact_loader())))
    assert capfd.readouterr().err.count("1 of the 3 workers will idle") == 1


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda trainer, batch: list(batch), "unpack it in loss_fn"),
        (
            lambda trainer, batch: trainer.step((torch.ones(1),)),
            "batch that its epoch has just given",
        ),
        (lambda trainer, batch: trainer.update(), "backward before each update"),
        (lambda trainer, batch: trainer.clip_grad_norm(1), "between backward and"),
        (
            lambda trainer, batch: trainer.step(batch, optimizer=sgd(mlp())),
            "not one of those that were given",
        ),
        (lambda trainer, batch: trainer.save(), "run_dir"),
        (lambda trainer, batch: trainer.log(model=mlp()), "log's model is a Sequential"),
        (lambda trainer, batch: list(trainer.loader), "trainer.epochs(n)"),
    ],
)
@pytest.mark.slow
def test_misuse_inside_the_loop_says_what_to_write(misuse, words):
    def work(world):
        trainer = make(world)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                misuse(trainer, batch)

    assert words in error_on(1, work, kind=instep.UsageError)
