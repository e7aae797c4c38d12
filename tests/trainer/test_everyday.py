"""Ordinary code around the training that a check or a measurement must not disturb."""

import random
import weakref
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import UnidentifiedImageError
from torch.optim import lr_scheduler
from torch.utils.data import default_collate

import instep
from instep.base.generators import generators_in
from tests.data import test_agreement
from tests.processes import error_on, on_all, slow
from tests.reference import cross_entropy, mlp, points

pytestmark = pytest.mark.warm


def stepped(world, optimizer_and_model, steps, after=lambda _: None, loader=None, **options):
    (optimizer, model), loader = optimizer_and_model, loader or instep.Loader(points(40), 8)
    trainer = instep.Trainer(
        world, model, optimizer, cross_entropy, loader, progress=False, **options
    )
    for batch in trainer.batches(steps):
        trainer.step(batch)
        after(trainer.steps)
    return optimizer.param_groups[0]["lr"]


def made(model=None):
    return torch.optim.SGD((model := model or mlp()).parameters(), 0.1, 0.9), model


def test_an_evaluation_may_take_gradients_and_add_up_square_tables():
    def metrics(_, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad((x.square().sum(1) + x[:, 0]).sum(), x)
        tables = {"table": instep.Sum(torch.eye(4)), "array": instep.Sum(np.eye(3))}
        return {"slope": slope.norm(dim=1)} | tables

    found, _ = on_all(
        2, instep.evaluate, mlp(), metrics, instep.Loader(points(16), 8, micro_batch=4)
    )
    assert found["slope"] == pytest.approx(metrics(None, points(16).tensors)["slope"].mean().item())
    assert found["table"].equal(4 * torch.eye(4).double()) and found["array"].trace() == 12


def test_overriding_a_plateaus_patience_keeps_what_it_has_taken_off_the_rate():
    def work(world, patience):
        optimizer, _ = both = made()
        warm = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience, factor=0.5)
        options = {"state": {"warm": warm, "plateau": plateau}, "override": ["plateau"]}
        return stepped(
            world,
            both,
            8,
            lambda n: warm.step() if n <= 2 else plateau.step(1),
            run_dir="r",
            **options,
        )

    assert on_all(1, work, 0) == on_all(1, work, 5) == [pytest.approx(0.1 / 32)]


def test_one_cycle_goes_on_under_a_second_trainer_and_refuses_another_end():
    def work(world, factor):
        both = made()
        cycle = lr_scheduler.OneCycleLR(both[0], 0.1, 20, final_div_factor=factor)
        for steps in (3, 6):
            stepped(world, both, steps, lambda _: cycle.step(), state={"cycle": cycle}, run_dir="r")
        return cycle.last_epoch

    assert on_all(1, work, 1e4) == [6]
    assert 'override=["lr"]' in error_on(1, work, 1, kind=instep.CheckpointError)


def test_a_count_of_samples_in_a_buffer_is_stopped_in_micro_batches_of_two():
    def work(world):
        (model := mlp()).register_buffer("seen", torch.tensor(0))
        model.register_forward_pre_hook(lambda m, given: m.seen.add_(len(given[0])) is None or None)
        stepped(world, made(model), 2, loader=instep.Loader(points(40), 8, micro_batch=2))

    assert '{"seen": "sum"}' in error_on(1, work)


NOISE = np.random.default_rng()


class Settings:
    noise = np.random.default_rng()


@dataclass(slots=True)
class Slotted:
    noise: object


class ThroughAHelper:
    def __getitem__(self, index):
        return self.load()

    def load(self):
        return NOISE.random()


@pytest.mark.parametrize(
    "holder",
    [
        lambda rows: [NOISE.random() for _ in rows],
        lambda: Settings.noise.random(),
        ThroughAHelper(),
        lambda: test_agreement.SHARED.random(),
        lambda noise=NOISE: noise.random(),
        Slotted(NOISE),
        [weakref.proxy(Settings()), NOISE],
        OrderedDict(noise=NOISE),
        random.Random(0).random,
    ],
)
def test_a_generator_is_found_where_scripts_keep_it(holder):
    assert len(generators_in(holder)) == 1


def test_a_stream_may_hold_an_unseeded_generator():
    class Noisy(torch.utils.data.IterableDataset):
        def __init__(self):
            self.noise = np.random.default_rng()

        def __iter__(self):
            return ((x + self.noise.random(), y) for x, y in points(16))

    def work(world):
        stepped(world, both := made(), 4, loader=instep.Loader(Noisy(), 8, micro_batch=4))
        return instep.fingerprint(both[1])

    assert set(on_all(2, work, exact=True)) == set(on_all(1, work, exact=True))


def test_a_collate_functions_error_keeps_its_class():
    def collate(rows):
        raise UnidentifiedImageError("no image")

    def work(world):
        with pytest.raises(UnidentifiedImageError, match="no image"):
            stepped(world, made(), 1, loader=instep.Loader(points(8), 8, collate_fn=collate))
        return True

    assert all(on_all(2, work))


@pytest.mark.parametrize("num_workers", [0, slow(1)])
@pytest.mark.parametrize(
    ("join", "kind"),
    [(default_collate, IndexError), (torch.stack, RuntimeError), (max, ValueError)],
)
def test_a_field_that_a_micro_batch_lacks_stops_the_run_with_advice(join, kind, num_workers):
    def collate(rows):
        join([row[2] for row in rows if row[2]])
        return default_collate([row[:2] for row in rows])

    def work(world):
        rows = [(x, y, torch.tensor(i == 0)) for i, (x, y) in enumerate(points(8))]
        loader = instep.Loader(rows, 8, collate_fn=collate, num_workers=num_workers)
        with pytest.raises(instep.DataError, match=r"(?s)may lack.*in collate") as caught:
            stepped(world, made(), 1, loader=loader)
        return isinstance(caught.value, kind)

    assert all(on_all(2, work))


def test_map_draws_anew_between_two_loops_and_alike_after_a_resume():
    def work(world, folder, rounds):
        (optimizer, model), loader, drawn = made(), instep.Loader(points(80), 8), []
        trainer = instep.Trainer(world, model, optimizer, cross_entropy, loader, run_dir=folder)
        for number in range(trainer.steps // 2, rounds):
            drawn += trainer.map(lambda *_: torch.rand(()).item(), [0])
            for batch in trainer.batches(2 * number + 2):
                trainer.step(batch)
        return drawn

    (whole,) = on_all(1, work, None, 4)
    assert len(set(whole)) == 4 and on_all(2, work, "r", 2)[0] + on_all(1, work, "r", 4)[0] == whole
