"""The names, arguments and flags of release 4b6566c. Add to these lists, and never take away."""

import inspect
from operator import attrgetter
from unittest import mock

import click
import pytest

import instep
from instep.cli.main import instep as command
from tests.processes import on_all
from tests.reference import cross_entropy, mlp, points, sgd, train

SIGNATURES = {
    "init": "seed=0, *, exact=False, device=None, threads=None, timeout=600",
    "launch": "fn, *args, workers=2",
    "evaluate": "world, model, fn, loader",
    "predict": "world, model, fn, loader",
    "fingerprint": "model",
    "Mean": "value, count",
    "AllReduce": "compress=None",
    "LocalSGD": "every, *, compress=None, per_host=False",
    "DiLoCo": "every, lr=0.7, momentum=0.9, *, compress=None, per_host=False",
    "Loader": "dataset, global_batch=None, *, micro_batch=None, shuffle=False, drop_last=False,"
    "sampler=None, batch_sampler=None, collate_fn=None, num_workers=0, batch_transform=None,"
    "sharded=False",
    "Trainer": "world, model, optimizer, loss_fn, loader, *, sync=instep.AllReduce(), state=None,"
    "run_dir=None, checkpoint_every=None, precision='fp32', compile=False, on_nonfinite='raise',"
    "capture=False, config=None, tensorboard=False, trackers=(), progress=True",
    "Trainer.epochs": "self, n, *, steps=None",
    "Trainer.step": "self, batch, *, loss_fn=None, optimizer=None",
    "Trainer.backward": "self, batch, *, loss_fn=None, optimizer=None",
    "Trainer.clip_grad_norm": "self, max_norm, norm_type=2.0",
    "Trainer.update": "self, *, optimizer=None",
    "Trainer.evaluate": "self, fn, loader, model=None",
    "Trainer.predict": "self, fn, loader, model=None",
    "Trainer.log": "self, **values",
    "Trainer.set_metrics": "self, **values",
    "Trainer.save": "self",
    "Trainer.export": "self, path",
    "Trainer.finish": "self",
    "World.print": "self, *values, **options",
    "World.note": "self, text",
    "World.barrier": "self",
    "World.broadcast": "self, obj",
    "World.gather": "self, obj",
    "World.main_first": "self",
}
ERRORS = {
    "InstepError": [Exception],
    "UsageError": [instep.InstepError, ValueError],
    "NonFiniteError": [instep.InstepError, FloatingPointError],
    "DataError": [instep.InstepError],
    "CheckpointError": [instep.InstepError],
    "MismatchError": [instep.InstepError],
    "WorkerError": [instep.InstepError],
}
ATTRIBUTES = {
    "world": "rank size local_rank local_size device is_main seed exact hosts",
    "trainer": "world model loader steps summary",
    "loader": "dataset global_batch micro_batch shuffle drop_last sampler batch_sampler collate_fn "
    "num_workers batch_transform sharded",
    "epoch": "index",
    "sync": "every lr momentum compress per_host",
    "mean": "value count",
}
# A flag that takes a value ends in "=", and then has its choices, if any.
LAUNCH = "-w= --workers= -g= --gpus= -n= --nodes= -nr= --nr= --node-rank= --master= --max-restarts="
TRAINING = (
    f"{LAUNCH} --data= --out= --epochs= --nepochs= --steps= --lr= --momentum= --seed= "
    "--global-batch= --batch-size= --batch_size= --micro-batch= --exact "
    "--sync=allreduce,local-sgd,diloco --sync-every= --per-host --compress=bf16,int8 "
    "--precision=fp32,bf16,fp16 --compile --capture --no-capture --progress --no-progress "
    "--tensorboard --device=cpu,cuda --checkpoint-every= --world_size= --world-size="
)
FLAGS = {
    "": "--version",
    "run": f"{LAUNCH} -m",
    "doctor": f"{LAUNCH} --device=cpu,cuda --timeout=",
    "predict": "--csv",
    "report": "",
    "train toy": TRAINING,
    "train mnist": TRAINING,
    "train cifar10": TRAINING,
    "train inception": f"{TRAINING} --samples= --skip-unreadable",
    "train images": f"{TRAINING} --model= --pretrained --image-size= --skip-unreadable",
}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in found]


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds_alike(name):
    released = parameters(eval(f"lambda {SIGNATURES[name]}: None"))
    today = parameters(attrgetter(name)(instep))
    assert name.partition(".")[0] in instep.__all__
    assert [each for each in released if each not in today] == []
    positional = [each for each in released if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert today[: len(positional)] == positional
    assert all(each.default is not each.empty for each in today if each not in released)


@pytest.mark.parametrize("name", ERRORS)
def test_every_released_error_is_caught_as_before(name):
    assert name in instep.__all__
    assert all(issubclass(getattr(instep, name), base) for base in ERRORS[name])


def test_every_released_attribute_is_there():
    def missing(world):
        model, loader = mlp(), instep.Loader(points(4), 4)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader)
        objects = {"world": world, "trainer": trainer, "loader": loader, "mean": instep.Mean(1, 1)}
        objects |= {"sync": instep.LocalSGD(1), "epoch": next(trainer.epochs(1))}
        names = [(kind, name) for kind, names in ATTRIBUTES.items() for name in names.split()]
        return [(kind, name) for kind, name in names if not hasattr(objects[kind], name)]

    assert on_all(1, missing) == [[]]


@pytest.mark.parametrize("words", FLAGS)
def test_every_released_flag_is_taken(words):
    found = command
    for word in words.split():
        found = found.commands[word]
    options = [each for each in found.params if isinstance(each, click.Option)]
    by_name = {name: each for each in options for name in each.opts + each.secondary_opts}
    for flag in FLAGS[words].split():
        name, takes_a_value, choices = flag.partition("=")
        assert by_name[name].is_flag != bool(takes_a_value), name
        assert not choices or set(choices.split(",")) <= set(by_name[name].type.choices), name


def test_a_subclass_that_overrides_half_of_the_step_is_called():
    class Frozen(instep.Trainer):
        def update(self, **options):
            self.clip_grad_norm(0)
            super().update(**options)

    def moved(world):
        model = mlp()
        trainer = Frozen(world, model, sgd(model), cross_entropy, instep.Loader(points(4), 4))
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
        return trainer.steps, instep.fingerprint(model) != instep.fingerprint(mlp())

    assert on_all(1, moved) == [(1, False)]


def test_a_patched_half_of_the_step_is_called():
    def calls(world):
        model = mlp()
        trainer = instep.Trainer(
            world, model, sgd(model), cross_entropy, instep.Loader(points(4), 2)
        )
        with mock.patch.object(trainer, "update", wraps=trainer.update) as update:
            train(trainer)
        return update.call_count

    assert on_all(1, calls) == [2]
