"""Bare losses that read what their own passes have changed."""

import copy
import itertools
from collections import deque
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import instep
from tests.processes import error_on, on_all
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, train
from tests.trainer.test_module_state import Layer
from tests.trials import Trial, momentum

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]


def warming_up(layer, x):
    layer.calls += 1
    return x * (1 + layer.calls / 100)


def cooling(layer, x):
    layer.temperature *= 0.9
    return x / layer.temperature


def switching_on(layer, x):
    layer.calls += 1
    return x * 2 if layer.calls > 3 else x


def reversing_gradients(layer, x):
    layer.calls += 1
    y = layer.linear(x)
    return y.detach() + (y - y.detach()) * -layer.calls / 10


def with_layer(function, **attributes):
    def make():
        torch.manual_seed(0)
        layer = Layer(function, linear=nn.Linear(6, 6).double(), **attributes)
        return nn.Sequential(layer, nn.Linear(6, 3).double())

    return make


@pytest.mark.parametrize(("workers", "micro_batch"), [(2, 4), (1, 4), (3, None), (3, 6)])
@pytest.mark.parametrize(
    "make",
    [
        with_layer(warming_up, calls=0),
        with_layer(warming_up, calls=0, buffers={"unused": torch.ones(2)}),
        with_layer(cooling, temperature=2.0),
        with_layer(switching_on, calls=0),
        with_layer(reversing_gradients, calls=0),
    ],
    ids=["a count", "beside a buffer", "a decay", "a threshold", "in the gradient alone"],
)
def test_a_count_of_calls_moves_once_a_step(make, workers, micro_batch):
    # The last batch is too small to split.
    Trial(make_model=make, data=points(25), micro_batch=micro_batch).assert_right(workers)


class Annealer:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return min(1, self.calls / 10)


def in_a_closure():
    calls = 0

    def annealer():
        nonlocal calls
        calls += 1
        return min(1, calls / 10)

    return annealer


def in_a_global():
    def annealer():
        global CALLS
        CALLS += 1
        return min(1, CALLS / 10)

    annealer.__globals__["CALLS"] = 0
    return annealer


def in_a(container):
    def annealer():
        container[0] += 1
        return min(1, container[0] / 10)

    return annealer


class Slotted(Annealer):
    __slots__ = ("calls",)


def in_a_class():
    class Shared:
        calls = 0

        def __call__(self):
            Shared.calls += 1
            return min(1, Shared.calls / 10)

    return Shared()


def in_turns():
    def annealer():
        annealer.is_odd = not annealer.is_odd
        return 1 + annealer.is_odd

    annealer.is_odd = False
    return annealer


def scaled_by(annealer):
    return lambda model, batch: F.cross_entropy(model(batch[0]) * annealer(), batch[1])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Annealer, {}),
        (Annealer, {"capture": True}),
        (in_a_closure, {}),
        (in_a_global, {}),
        (in_a_class, {}),
        (in_turns, {}),
        (Slotted, {}),
        (lambda: in_a([0]), {}),
        (lambda: in_a({0: 0}), {}),
    ],
)
def test_so_does_one_that_the_loss_holds(make, options):
    weights = on_all(2, lambda w: train(Trial(scaled_by(make()), options=options).trainer(w), 2))
    assert_close(weights, Trial(scaled_by(make())).plain())


def centred(logits, kept):
    result, kept.value = logits - kept.value, 0.9 * kept.value + 0.1 * logits.detach().mean(0)
    return result


def centred_in_place(logits, kept):
    result = logits - torch.as_tensor(kept.value).clone()
    kept.value[...] += 0.1 * logits.detach().mean(0).numpy()
    return result


def scaled_by_an_average(logits, kept):
    size = logits.abs().mean().item()
    kept.value = size if kept.value is None else 0.9 * kept.value + 0.1 * size
    return logits / kept.value


def scaled_as_the_first(logits, kept):
    kept.value = kept.value or logits.abs().mean().item()
    return logits / kept.value


def against_a_bank(logits, kept):
    result = logits - kept.value[0]
    kept.value[0] += logits.detach().mean(0)
    return result


def against_a_queue(logits, kept):
    result = logits - torch.cat([*kept.value, torch.zeros(1, 3)]).mean(0)
    kept.value.append(logits.detach())
    return result


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (centred, lambda: torch.zeros(3)),
        (centred_in_place, lambda: np.zeros(3)),
        (scaled_by_an_average, lambda: None),
        (scaled_as_the_first, lambda: None),
        (against_a_bank, lambda: torch.zeros(400_000, 3)),
        (against_a_queue, list),
        (against_a_queue, lambda: deque(maxlen=2)),
        (lambda logits, kept: logits * next(kept.value), lambda: itertools.count(1)),
    ],
)
def test_anything_else_that_the_loss_remembers_is_named(function, make):
    kept = SimpleNamespace(value=make())
    trial = Trial(lambda model, batch: F.cross_entropy(function(model(batch[0]), kept), batch[1]))
    assert "reads SimpleNamespace.value" in trial.stop(2)


def test_the_checks_add_nothing_to_the_totals_that_a_loss_keeps():
    def work(world):
        labels, kept = [], {"rows": 0, "inputs": 0, "classes": torch.zeros(3)}

        def loss_fn(model, batch):
            labels.extend(batch[1].tolist())
            kept["rows"] += len(batch[1])
            kept["inputs"] = kept["inputs"] + batch[0].sum()
            kept["classes"] += batch[1].bincount(minlength=3)
            return F.cross_entropy(F.dropout(model(batch[0])), batch[1])

        train(Trial(loss_fn, data=points(36)).trainer(world), 25)  # Past the second check.
        return torch.tensor([len(labels), kept["rows"], kept["inputs"], *kept["classes"]])

    x, y = points(36).tensors
    expected = 25 * torch.tensor([36, 36, x.sum(), *y.bincount()])
    torch.testing.assert_close(sum(on_all(2, work)), expected)


def test_a_count_that_starts_behind_a_flag_cannot_go_back_and_is_named():
    def starting(layer, x):
        if not layer.is_ready:
            layer.temperature, layer.is_ready = 2.0, True
        return cooling(layer, x)

    make = with_layer(starting, temperature=1.0, is_ready=False)
    assert "reads Layer.temperature" in Trial(make_model=make).stop(2)


def test_the_checks_do_not_set_off_what_the_script_does_at_a_late_count():
    def work(world):
        calls = 0

        def loss_fn(model, batch):
            nonlocal calls
            if (calls := calls + 1) > 1000:
                Path("final.pt").touch()
            return cross_entropy(model, batch)

        train(Trial(loss_fn).trainer(world))
        return Path("final.pt").exists()

    assert on_all(2, work) == [False, False]


def test_a_sharded_models_loss_may_count_and_log_on_one_worker():
    def work(world):
        annealer, log = Annealer(), {"calls": 0}

        def loss_fn(model, batch):
            log["calls"] += world.rank
            return scaled_by(annealer)(model, batch)

        trainer = Trial(loss_fn, lambda: instep.shard(world, mlp(), units=[nn.Linear])).trainer(
            world
        )
        return {name: each.full_tensor() for name, each in train(trainer, 2).items()}

    assert_close(on_all(2, work), Trial(scaled_by(Annealer())).plain())


def test_a_noisy_loss_may_keep_a_log():
    def work(world):
        seen, numbers, total = [], itertools.count(), 0

        def loss_fn(model, batch):
            nonlocal total
            loss = F.cross_entropy(F.dropout(logits := model(batch[0])), batch[1])
            seen.append((next(numbers), loss.item()))
            total = total + logits.detach().sum(0)
            return loss

        return train(Trial(loss_fn).trainer(world))

    assert_close(on_all(2, work), on_all(1, work)[0])


def counting_samples(layer, x):
    layer.seen += len(x)
    return x * (1 + layer.seen / 100)


def averaging(layer, x):
    scaled, layer.seen = x / layer.seen, 0.9 * layer.seen + 0.1 * x.abs().mean().item()
    return scaled


@pytest.mark.parametrize("function", [counting_samples, averaging])
def test_a_number_that_depends_on_the_samples_is_named(function):
    assert "reads Layer.seen" in Trial(make_model=with_layer(function, seen=1)).stop(2)


def test_so_is_a_count_that_micro_batches_later_move_in_different_ways():
    def skipping(layer, x):
        layer.calls += 1 if layer.calls < 4 else int(x[0, 0] > 0)
        return x * (1 + layer.calls / 100)

    trial = Trial(make_model=with_layer(skipping, calls=0))
    assert "reads Layer.calls" in error_on(2, lambda world: train(trial.trainer(world), 3))


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_so_is_one_that_an_evaluation_moves(call):
    def work(world):
        train(trainer := Trial(make_model=with_layer(warming_up, calls=0)).trainer(world))
        getattr(trainer, call)(lambda m, b: {"top": m(b[0]).amax(1)}, instep.Loader(points(36), 12))

    assert f"reads Layer.calls, which {call}" in error_on(2, work)


def test_numbers_that_the_loss_does_not_read_are_left_alone():
    def metering(layer, x):
        layer.seen += len(x)
        return x

    def work(world):
        make = lambda: nn.Sequential(Layer(metering, seen=0), mlp())  # noqa: E731
        train(trainer := Trial(cross_entropy, make).trainer(world), 2)
        return trainer.model[0].seen

    assert sum(on_all(2, work)) == 60


def with_an_outlier(row):
    x, y = points(96).tensors
    x[row] *= 50
    return TensorDataset(x, y)


def under_a_float(x, kept):
    kept.value = max(kept.value, x.abs().max().item())
    return x / kept.value


def under_the_last_float(x, kept):
    result, kept.value = x / kept.value, max(kept.value, x.abs().max().item())
    return result


def under_a_tensor(x, kept):
    kept.value = torch.maximum(kept.value, x.abs().max())
    return x / kept.value


def under_a_tensor_in_place(x, kept):
    return x / kept.value.clamp_(min=x.abs().max())


@pytest.mark.thinned(3)
@pytest.mark.parametrize(("workers", "row"), [(2, 9), (1, 93), (3, 89), (2, 21)])
@pytest.mark.parametrize("in_a_layer", [False, True])
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (under_a_float, lambda: 10.0),
        (under_the_last_float, lambda: 10.0),
        (under_a_tensor, lambda: torch.tensor(10.0).double()),
        (under_a_tensor_in_place, lambda: torch.tensor(10.0).double()),
    ],
)
def test_a_running_maximum_stops_the_step_that_first_moves_it(
    function, make, in_a_layer, workers, row
):
    def work(world):
        kept = SimpleNamespace(value=make())
        layer = Layer(lambda own, x: function(x, own if in_a_layer else kept), value=make())
        trial = Trial(make_model=lambda: nn.Sequential(layer, mlp()), data=with_an_outlier(row))
        with pytest.raises(instep.UsageError, match=r"reads \w+\.value"):
            train(trainer := trial.trainer(world))
        return trainer.steps

    assert on_all(workers, work) == [row // 12] * workers


@pytest.mark.parametrize("workers", [1, 2])
def test_a_float_from_the_first_samples_is_named_on_any_number_of_workers(workers):
    kept = SimpleNamespace(value=None)
    trial = Trial(lambda m, b: F.cross_entropy(scaled_as_the_first(m(b[0]), kept), b[1]))
    assert "reads SimpleNamespace.value" in trial.stop(workers)


def test_running_class_counts_are_named_though_the_parts_add_up():
    counts = torch.zeros(3)

    def loss_fn(model, batch):
        counts.add_(batch[1].bincount(minlength=3))
        # Only a whole step's labels reach the bound.
        return F.cross_entropy(model(batch[0]) + (counts - 4).clamp(min=0), batch[1])

    data = TensorDataset(points(36).tensors[0], torch.arange(36) % 3)
    assert "reads counts" in Trial(loss_fn, data=data, batch=36, micro_batch=3).stop(2)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loss_that_steps_the_rate_is_told_to_do_so_in_the_loop(by_hand):
    def work(world):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)

        def loss_fn(model, batch):
            if by_hand:
                optimizer.param_groups[0]["lr"] *= 0.99
            else:
                scheduler.step()
            return cross_entropy(model, batch)

        trial = Trial(loss_fn, lambda: model, make_optimizer=lambda _: optimizer)
        with pytest.raises(instep.UsageError, match="in the loop"):
            train(trainer := trial.trainer(world))
        return trainer.steps, optimizer.param_groups[0]["lr"]

    assert on_all(2, work) == [(0, 0.1)] * 2


def growing_a_table(layer, x):
    rows = 2 + int(x.abs().max())
    if layer.table is None or len(layer.table) < rows:
        layer.table = torch.arange(rows).double().cos()
    return x * layer.table[1]


def keeping_a_mask_by_shape(layer, x):
    if layer.shape != x.shape:
        layer.shape, layer.mask = x.shape, torch.full_like(x, 0.5)
    return x * layer.mask


def keeping_a_buffer_by_shape(layer, x):
    if layer.mask is None or layer.mask.shape != x.shape:
        layer.mask = torch.full_like(x, 0.5)
    return x * layer.mask


def test_a_cache_may_be_a_buffer_that_starts_as_none():
    def make():
        layer = Layer(keeping_a_buffer_by_shape)
        layer.register_buffer("mask", None, persistent=False)
        return nn.Sequential(layer, mlp())

    Trial(make_model=make).assert_right(2)


def noting_the_largest(layer, x):
    layer.largest = max(layer.largest, x.abs().max().item())
    return x


@pytest.mark.parametrize(
    "attributes",
    [
        {"function": growing_a_table, "table": None},
        {"function": keeping_a_mask_by_shape, "shape": None, "mask": None},
        {"function": noting_the_largest, "largest": 10.0},
    ],
    ids=lambda each: each["function"].__name__,
)
def test_a_cache_or_a_record_may_change_late(attributes):
    data = Subset(with_an_outlier(70), range(91))
    make = lambda: nn.Sequential(Layer(**attributes), mlp())  # noqa: E731
    Trial(make_model=make, data=data).assert_right(2)


def test_a_step_that_runs_again_counts_once_in_what_the_loss_keeps():
    def work(world):
        kept = {"rows": 0, "outliers": 0, "their size": 0.0}

        def loss_fn(model, batch):
            kept["rows"] += len(batch[1])
            for size in (each for each in batch[0].abs().amax(1).tolist() if each > 10):
                kept["outliers"] += 1
                kept["their size"] += size
            return cross_entropy(model, batch)

        train(Trial(loss_fn, data=with_an_outlier(71)).trainer(world), 3)
        return torch.tensor(list(kept.values()), dtype=torch.float64)

    size = with_an_outlier(71)[71][0].abs().max()
    torch.testing.assert_close(sum(on_all(2, work)), 3 * torch.tensor([96, 1, size]).double())


def from_a_threshold_on(loss, kept):
    kept.calls += 1
    return loss * (0.3 if kept.calls > 12 else 1.0)


def at_every_eighth_call(loss, kept):
    kept.calls += 1
    return loss + loss / 2 if kept.calls % 8 == 0 else loss


def over_a_full_window(loss, kept):
    kept.losses.append(loss.item())
    return loss / np.mean(kept.losses[-10:]) if len(kept.losses) > 10 else loss


def reading_late(function, **options):
    kept = SimpleNamespace(calls=0, losses=[])
    return Trial(lambda m, b: function(cross_entropy(m, b), kept), data=points(120), **options)


@pytest.mark.parametrize("function", [from_a_threshold_on, at_every_eighth_call])
def test_a_count_that_matters_late_is_right_with_one_call_a_step(function):
    weights = on_all(3, lambda world: train(reading_late(function).trainer(world), 2))
    assert_close(weights, reading_late(function).plain())


@pytest.mark.parametrize(
    ("function", "name", "steps"),
    [
        (from_a_threshold_on, "calls", 4),
        (at_every_eighth_call, "calls", 2),
        (over_a_full_window, "losses", 3),
    ],
)
def test_a_total_that_matters_late_stops_the_first_step_that_reads_it(function, name, steps):
    def work(world):
        with pytest.raises(instep.UsageError, match=f"reads SimpleNamespace.{name}"):
            train(trainer := reading_late(function).trainer(world))
        return trainer.steps

    assert on_all(1, work) == [steps]


def test_so_does_one_that_the_loop_switches_on():
    def work(world):
        kept = SimpleNamespace(weight=0.0, centre=torch.zeros(3))

        def loss_fn(model, batch):
            logits = model(batch[0])
            kept.centre = 0.9 * kept.centre + 0.1 * logits.detach().mean(0)
            return F.cross_entropy(logits - kept.weight * kept.centre, batch[1])

        trainer = Trial(loss_fn).trainer(world)
        with pytest.raises(instep.UsageError, match=r"reads SimpleNamespace\.centre"):
            for batch in trainer.batches(20):
                kept.weight = float(trainer.steps >= 9)
                trainer.step(batch)
        return trainer.steps

    assert on_all(2, work) == [9, 9]


def test_a_place_that_the_first_samples_make_is_named():
    def centring(layer, x):
        if not hasattr(layer, "mean"):
            layer.mean = x.mean(0)
        return x - layer.mean

    first = {}
    scaled = Trial(lambda m, b: (loss := cross_entropy(m, b)) / first.setdefault(0, loss.item()))
    assert "reads the item 0" in scaled.stop(2)
    assert "reads Layer.mean" in Trial(make_model=with_layer(centring)).stop(2)


@pytest.mark.parametrize("guard", ["table", "calls"])
def test_a_cache_that_the_first_pass_makes_is_left_alone(guard):
    def caching(layer, x):
        if not hasattr(layer, guard):
            layer.table, layer.calls = torch.arange(6).double().cos(), 0
        layer.calls += 1
        return x * layer.table

    Trial(make_model=with_layer(caching)).assert_right(2)


def test_a_variable_in_another_of_the_scripts_files_is_named():
    def work(world):
        file = ModuleType("statistics_of_mine")
        file.__file__, file.value = "statistics_of_mine.py", 1.0
        script = {"F": F, "kept": file}
        code = """def loss_fn(model, batch):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            kept.value = 0.9 * kept.value + 0.1 * loss.item()
            return loss / kept.value"""
        exec(compile(code, "train.py", "exec"), script)
        train(Trial(script["loss_fn"]).trainer(world))

    assert "reads value" in error_on(2, work)


def with_a_moving_teacher(teacher):
    def loss_fn(model, batch):
        for theirs, own in zip(teacher.parameters(), model.parameters(), strict=True):
            theirs.data.lerp_(own.data, 0.1)
        return cross_entropy(model, batch) + F.mse_loss(model(batch[0]), teacher(batch[0]))

    return loss_fn


def test_a_teacher_that_the_loss_moves_must_be_in_state_and_move_once_a_step():
    def work(world, is_named=True):
        teacher = copy.deepcopy(mlp()).requires_grad_(False)
        trial = Trial(with_a_moving_teacher(teacher), data=points(480), micro_batch=6)
        return train(trial.trainer(world, state={"teacher": teacher} if is_named else {}), 2)

    plain = Trial(with_a_moving_teacher(mlp().requires_grad_(False)), data=points(480)).plain()
    assert_close(on_all(2, work), plain)
    assert "writes to the parameter teacher." in error_on(1, work)
    assert "weights of a Linear that is no part" in error_on(2, lambda w: work(w, False))


def test_the_checks_add_nothing_to_a_new_meter_or_to_a_large_table():
    def work(world):
        confusion, totals, rows = torch.zeros(200, 200), {}, 0
        in_lists = [[0] * 3 for _ in range(3)]

        def loss_fn(model, batch):
            meter.rows += len(batch[1])
            totals["rows"] = totals.get("rows", 0) + len(batch[1])
            confusion[0, :3] += batch[1].bincount(minlength=3)
            for label, guess in zip(batch[1], batch[0][:, :3].argmax(1), strict=True):
                in_lists[label][guess] += 1
            return cross_entropy(model, batch) * weight

        trainer = Trial(loss_fn, data=points(48), micro_batch=6).trainer(world)
        for epoch in trainer.epochs(17):  # The last begins with the second check.
            meter, weight = SimpleNamespace(rows=0), 1 + trainer.steps // 20
            for batch in epoch:
                trainer.step(batch)
            rows += meter.rows
            last = totals.pop("rows")
        return torch.tensor([rows, confusion.sum(), np.sum(in_lists), last])

    assert sum(on_all(2, work)).tolist() == [17 * 48] * 3 + [48]


def cached_by_epoch(x, kept):
    if kept.epoch != kept.cached:
        kept.cached, kept.temperature = kept.epoch, 0.8 * kept.temperature
    return x / kept.temperature


def a_tensor_by_epoch(x, kept):
    if kept.epoch != kept.cached:
        kept.cached, kept.shift = kept.epoch, kept.shift + kept.epoch / 4
    return x + kept.shift


def in_place_from_a_late_epoch(x, kept):
    return x.mul_(0.5) if kept.epoch >= 2 else x


def made_beside_a_set(x, kept):
    if kept.epoch and "table" not in kept.made:
        kept.made.add("table")
        kept.table = torch.arange(6).double().cos()
    return x * kept.table if kept.epoch else x


def keeping_the_last_used(x, kept):
    if len(x) in kept.masks:
        kept.order.remove(len(x))
    kept.order.append(len(x))
    mask = kept.masks.setdefault(len(x), torch.full_like(x, 0.5))
    if len(kept.order) > 2:
        del kept.masks[kept.order.pop(0)]
    return x * mask


@pytest.mark.parametrize(
    "function",
    [
        cached_by_epoch,
        a_tensor_by_epoch,
        in_place_from_a_late_epoch,
        made_beside_a_set,
        keeping_the_last_used,
    ],
)
@pytest.mark.parametrize(("workers", "micro_batch"), [(2, 3), (3, None)])
def test_a_loss_that_keeps_a_log_may_follow_the_epoch(function, workers, micro_batch):
    def work(world):
        kept = SimpleNamespace(cached=-1, temperature=2.0, shift=torch.zeros(6), table=None)
        kept.made, kept.masks, kept.order, kept.classes = set(), {}, [], np.zeros(3)

        def loss_fn(model, batch):
            np.add.at(kept.classes, batch[1].numpy(), 1)
            return F.cross_entropy(model(function(batch[0], kept)), batch[1])

        trial = Trial(loss_fn, data=points(34), micro_batch=micro_batch)
        trainer = trial.trainer(world) if world else None
        model = trainer.model if world else mlp()
        optimizer = momentum(model)
        loops = trainer.epochs(5) if world else [DataLoader(trial.data, 12)] * 5
        for kept.epoch, batches in enumerate(loops):
            for batch in batches:
                trainer.step(batch) if world else plain_loop(model, optimizer, loss_fn, [batch])
        return model.state_dict(), kept.classes

    (weights, classes), (expected, counted) = zip(*on_all(workers, work), strict=True), work(None)
    assert_close(weights, expected)
    assert sum(classes).tolist() == counted.tolist()


def test_a_frozen_table_outside_the_model_may_scale_its_rows():
    def trial():
        torch.manual_seed(0)
        table = nn.Embedding(30, 3, max_norm=0.5).double().requires_grad_(False)

        def loss_fn(model, batch):
            return F.mse_loss(model(batch[0]), table((batch[0][:, 0].abs() * 50).long() % 30))

        return Trial(loss_fn)

    weights = on_all(2, lambda world: train(trial().trainer(world), 2))
    assert_close(weights, trial().plain(), tolerance=1e-7)  # torch adds 1e-7 to a row's norm.
