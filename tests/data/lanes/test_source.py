"""Training on a `Stream`: each row once, and the same bits however the run is spread and broken."""

import os
import random
import shutil
import time
from functools import partial
from itertools import count, islice
from pathlib import Path

import pytest
import torch
from torch import nn

import instep
from tests.data.lanes import corpus
from tests.data.lanes.corpus import EVEN, FEW, UNEVEN, noisy, run, seen
from tests.processes import error_on, on_all, outcome, rows, slow, summary
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, sgd, train

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]


def assert_one_result(make_stream, expected, kills=False):
    run(1, make_stream, "one")
    first, second = seen("one")
    assert sorted(first) == sorted(second) == list(expected) and first != second
    run(2, make_stream, "two", num_workers=2)
    stops = {1, len(rows("one")) // 3, len(rows("one")) * 3 // 4}
    for workers, steps in zip((3, 1, 2), sorted(stops), strict=False):
        run(workers, make_stream, "broken", steps=steps, num_workers=workers % 2 * 2)
    if kills:
        with pytest.raises(instep.WorkerError, match="SIGKILL"):
            dying = partial(corpus.train, folder="broken", dies_at=max(stops) + 2)
            instep.launch(lambda: dying(instep.init(exact=True), make_stream), workers=2)
    run(3, make_stream, "broken")
    assert outcome("two") == outcome("broken") == outcome("one")


LAYOUTS = {"even": EVEN, "fewer files than lanes": FEW, "uneven, and one empty": UNEVEN}
QUICK = [("jsonl", "uneven, and one empty"), ("parquet", "fewer files than lanes")]
CASES = [(kind, layout) for kind in ("jsonl", "parquet", "jsonl.gz", "tar") for layout in LAYOUTS]


@pytest.mark.parametrize(("kind", "layout"), [c if c in QUICK else slow(*c) for c in CASES])
@pytest.mark.thinned(3)
def test_files(kind, layout):
    on_all(1, lambda _: corpus.write(kind, LAYOUTS[layout]))
    kills = (kind, layout) not in QUICK
    assert_one_result(partial(corpus.stream, kind), range(sum(LAYOUTS[layout])), kills)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "tar"])
@pytest.mark.thinned(3)
def test_a_filter_that_drops_most_rows_and_a_map_that_draws(kind):
    on_all(1, lambda _: corpus.write(kind, [900, 2000, 0, 700, 10]))
    assert_one_result(partial(corpus.stream, kind, keeps=19), range(0, 3610, 19), kills=True)


def interleaved(found):
    import datasets

    halves = [found.filter(lambda row, n=n: row["id"] % 2 == n) for n in (0, 1)]
    return datasets.interleave_datasets(halves)


PIPELINES = {
    "blocks": lambda found: found,
    "its own shuffle": lambda found: found.shuffle(seed=0, buffer_size=50),
    "a batched map": lambda found: found.map(lambda rows: rows, batched=True, batch_size=70),
    "torch's format": lambda found: found.with_format("torch"),
    "whole batches of a map": lambda found: found.map(
        lambda rows: rows, batched=True, batch_size=325, drop_last_batch=True
    ),
    "interleaved": interleaved,
    "skip and take": lambda found: found.skip(0).take(1300),
}


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.thinned(2)
def test_a_data_sets_pipeline_resumes_within_a_file(pipeline):
    on_all(1, lambda _: corpus.write("jsonl.gz", [300, 400, 300, 300]))

    def make_dataset():
        return PIPELINES[pipeline](corpus.dataset("jsonl.gz"))

    def make_stream():
        return instep.Stream(make_dataset(), window=30)

    run(1, make_stream, "one", epochs=1)
    for workers, steps in ((2, 40), (1, 95), (2, None)):
        run(workers, make_stream, "broken", epochs=1, steps=steps)
    (plain,) = on_all(1, lambda _: [int(row["id"]) for row in make_dataset()])
    assert sorted(*seen("one")) == sorted(plain) and len(plain) >= 1299
    assert outcome("broken") == outcome("one")


def shuffled_and_divided(lane, lanes):
    random.shuffle(numbers := list(range(150)))
    return (noisy({"id": number}) for number in numbers[lane::lanes])


class Counting:
    """It could not be replayed: each reading leaves a trace."""

    def __init__(self, lane, lanes, end=150):
        self.next, self.lanes, self.end = lane, lanes, end

    def __iter__(self):
        while self.next < self.end:
            self.next += self.lanes
            with open("read", "a") as trace:
                trace.write(".")
            yield noisy({"id": self.next - self.lanes})

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class ShufflingInAGenerator(Counting):
    def __iter__(self):
        random.shuffle(numbers := list(range(self.end)))
        yield from (row | {"id": numbers[row["id"]]} for row in super().__iter__())


@pytest.mark.slow
def test_a_function_with_a_state_may_shuffle_before_its_first_row():
    make_stream = partial(instep.Stream, partial(ShufflingInAGenerator, end=600), window=30)
    for steps in (30, 45, None):
        run(2, make_stream, "run", epochs=1, steps=steps)
    assert sorted(*seen("run")) == list(range(600))


@pytest.mark.slow
def test_a_reader_whose_order_changes_is_refused():
    def unseeded(*_):
        return ({"id": number} for number in random.Random().sample(range(10**9), 90))

    corpus.write("tar", FEW)
    shuffling = partial(
        instep.Stream, lambda p: corpus.read_tar(p).shuffle(9), files=["files/00.tar"]
    )
    assert "webdataset's shuffle" in error_on(1, corpus.train, shuffling, None)
    with pytest.raises(instep.DataError, match="again gave other samples"):
        run(1, partial(instep.Stream, unseeded, files=["a"]), None, steps=1)
    run(1, partial(instep.Stream, unseeded, window=11), "run", steps=4)
    with pytest.raises(instep.DataError, match="again gave other samples"):
        run(1, partial(instep.Stream, unseeded, window=11), "run", steps=5)


@pytest.mark.any_device
@pytest.mark.parametrize("source", [slow(shuffled_and_divided), Counting])
def test_a_function(source):
    assert_one_result(lambda: instep.Stream(source, window=30), range(150))


def test_workers_read_only_their_lanes_and_a_resume_does_not_replay():
    def make_stream():
        return instep.Stream(partial(Counting, end=2200), window=30)

    run(3, make_stream, "run", epochs=1, steps=180)
    before = os.path.getsize("read")
    run(2, make_stream, "run", epochs=1)
    # Each lane reads its window again, and at most two blocks of 32.
    assert before < 1.1 * 180 * 11 and os.path.getsize("read") - before < 220 + 4 * 75


def test_a_sharded_model():
    corpus.write("jsonl", UNEVEN)
    run(1, partial(corpus.stream, "jsonl"), "whole")
    run(3, partial(corpus.stream, "jsonl"), "run", shards=True, steps=4)
    run(2, partial(corpus.stream, "jsonl"), "run", shards=True)
    assert outcome("run") == outcome("whole")


def of_lengths(lengths):
    data = points(sum(lengths))
    return lambda lane, _: (data[sum(lengths[:lane]) + row] for row in range(lengths[lane]))


@pytest.mark.any_device
@pytest.mark.parametrize("drop_last", [False, True])
def test_lanes_that_end_unevenly_give_the_plain_loops_gradient(drop_last):
    lengths = [2, 9, 0 + 2 * drop_last, 6]

    def work(world):
        model = mlp().insert(1, nn.BatchNorm1d(8).double().eval())
        stream = instep.Stream(of_lengths(lengths))
        loader = instep.Loader(stream, 8, micro_batch=2, drop_last=drop_last)
        return train(instep.Trainer(world, model, sgd(model), cross_entropy, loader))

    lanes = [list(of_lengths(lengths)(lane, 4)) for lane in range(4)]
    steps = [[row for lane in lanes for row in lane[2 * n : 2 * n + 2]] for n in range(5)]
    batches = map(torch.utils.data.default_collate, steps[: 1 if drop_last else 5])
    model = mlp().insert(1, nn.BatchNorm1d(8).double().eval())
    assert_close(on_all(3, work), plain_loop(model, sgd(model), cross_entropy, batches))


@pytest.mark.any_device
def test_batch_norm_counts_the_steps_after_lane_0_has_ended_and_a_long_tail_is_noted(capfd):
    def work(world):
        model = mlp().insert(1, nn.BatchNorm1d(8).double())
        loader = instep.Loader(instep.Stream(of_lengths([4, 40])), 4, micro_batch=2)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader)
        return int(train(trainer, 2)["1.num_batches_tracked"])

    assert on_all(2, work) == [40, 40]
    assert capfd.readouterr().err.count("the last 18 of the epoch's 20 steps were smaller") == 1


@pytest.mark.any_device
@pytest.mark.parametrize("workers", [1, 3])
def test_evaluate_and_predict_take_each_row_once(workers):
    corpus.write("jsonl", UNEVEN)

    def work(world):
        found = []
        for sizes in ({"micro_batch": 3, "num_workers": 2}, {}):
            loader = instep.Loader(
                corpus.stream("jsonl"), 11, shuffle=True, drop_last=True, **sizes
            )
            means = instep.evaluate(world, mlp(), lambda _, batch: {"id": batch["id"]}, loader)
            ids, handed = instep.predict(world, mlp(), lambda _, batch: batch["id"], loader), []
            instep.predict(world, mlp(), lambda _, batch: batch["id"], loader, each=handed.append)
            assert not world.is_main or torch.equal(torch.cat(handed), ids)
            found.append((means["id"], sorted(ids.tolist())))
        return found

    assert on_all(workers, work) == [[(43.0, list(range(87)))] * 2] * workers


@pytest.mark.any_device
def test_a_stream_that_never_ends_in_a_flat_loop_that_is_paused_and_extended():
    def work(world, folder, steps, pause=None):
        stream = instep.Stream(
            lambda lane, lanes: ({"id": n} for n in count(lane, lanes)), window=20
        )
        model, loader = nn.Linear(4, 1), instep.Loader(stream, 6, micro_batch=2, shuffle=True)
        trainer = instep.Trainer(world, model, sgd(model), corpus.loss_fn, loader, run_dir=folder)
        for batch in trainer.batches(steps):
            if trainer.steps == pause:
                break
            trainer.step(batch)
        for batch in trainer.batches(steps):
            trainer.step(batch)
        return trainer.evaluate(corpus.loss_fn, loader, batches=2)

    expected = on_all(1, work, "one", 20, exact=True)
    on_all(2, work, "run", 10, 3, exact=True)
    assert on_all(3, work, "run", 20, 14, exact=True) == expected * 3
    assert outcome("run") == outcome("one")


DAMAGE = {
    "missing": Path.unlink,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2 - 3),
    "corrupt": lambda path: path.write_bytes(b"x" * path.stat().st_size),
}


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        (kind, damage) if kind == "jsonl" else slow(kind, damage)
        for kind in ("jsonl", "parquet", "jsonl.gz", "tar")
        for damage in DAMAGE
    ],
)
def test_a_bad_file_is_named_with_its_lane_on_all_workers(kind, damage):
    def work(world):
        stream = corpus.stream(kind)
        world.barrier()
        if world.is_main:
            DAMAGE[damage](Path(f"files/05.{kind}"))
        with pytest.raises(instep.DataError) as caught:
            corpus.train(world, lambda: stream, None, num_workers=2 * (damage == "corrupt"))
        return str(caught.value)

    on_all(1, lambda _: corpus.write(kind, [60] * 8))
    (message,) = set(on_all(2, work))
    assert message.startswith("Lane ") and f"files/05.{kind}:" in message.splitlines()[0]


@pytest.mark.parametrize("kind", ["jsonl", slow("parquet")])
def test_a_resume_over_other_files_is_refused_by_name_and_over_moved_ones_is_not(kind):
    def refusal():
        message = error_on(1, corpus.train, partial(corpus.stream, kind), "run", exact=True)
        shutil.rmtree("files")
        shutil.copytree("original", "files")
        return message

    on_all(1, lambda _: corpus.write(kind, EVEN) or corpus.write(kind, [10, *EVEN], "other"))
    run(2, partial(corpus.stream, kind), "run", steps=3)
    shutil.copytree("files", "original")
    shutil.copy(f"other/09.{kind}", "files")
    assert f"09.{kind} added" in refusal()
    os.remove(f"files/04.{kind}")
    assert f"04.{kind} removed" in refusal()
    shutil.copy(f"other/03.{kind}", "files")
    assert f"03.{kind} changed" in refusal()
    Path("moved").mkdir()
    shutil.move("files", "moved")
    os.chdir("moved")
    run(1, partial(corpus.stream, kind), "../run")
    assert sorted(seen("../run")[0]) == list(range(81))


def test_a_slow_source_shows_as_loading():
    def sleepy(lane, lanes):
        return ({"id": number} for number in islice(count(), 30) if not time.sleep(0.004))

    run(1, lambda: instep.Stream(sleepy), "run", epochs=1)
    assert summary("run")["by_worker"][0]["seconds"]["loading"] >= 4 * 30 * 0.004


def test_what_a_stream_cannot_be_is_refused():
    stream = instep.Stream(shuffled_and_divided)
    for message, call in {
        "got a list": lambda: instep.Stream([1]),
        "no files": lambda: instep.Stream(open, files=[]),
        "a list in a fixed order": lambda: instep.Stream(open, files="a.txt"),
        "window": lambda: instep.Stream(open, window=0),
        "positive weight": lambda: instep.Stream.mix([stream, stream], [1, 0]),
        "no sampler": lambda: instep.Loader(stream, 4, sampler=[0]),
    }.items():
        with pytest.raises(instep.InstepError, match=message):
            call()

    def work(world):
        instep.Trainer(world, model := mlp(), sgd(model), cross_entropy, instep.Loader(stream, 4))

    assert "give its Loader a micro_batch" in error_on(1, work)
