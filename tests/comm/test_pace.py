import random
import re
import time

import pytest

import instep
from instep.comm.watchdog import pace
from instep.comm.watchdog.pace import Pace, Paces, SlowWorkers
from instep.tracking import meter
from tests.processes import on_all, rows, slow
from tests.reference import OneByOne, cross_entropy, mlp, points, sgd, train


def named(windows):
    """Each window has, for each worker, its seconds of computing and loading, and its samples."""
    judge = SlowWorkers()
    summaries = (pace.merged(Paces.of(Pace(r, *p)) for r, p in enumerate(w)) for w in windows)
    return [(number, lag) for number, each in enumerate(summaries, 1) for lag in judge.add(each)]


@pytest.mark.parametrize("workers", [2, 3, 500])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_a_fifth_slower_is_named_once_and_noise_is_not(workers, seed):
    noise = random.Random(seed)

    def run(extra):
        return [
            [(noise.gauss(1 + extra * (rank == 1), 0.03), 0.01, 8) for rank in range(workers)]
            for _ in range(100)
        ]

    ((window, lag),) = named(run(0.2))
    assert window * pace.WINDOW_SECONDS <= 40 and lag.rank == 1 and 0.12 < lag.share < 0.3
    assert named(run(0)) == []


@pytest.mark.parametrize(
    "workers",
    [
        [(3, 0, 12), (3, 0, 12), (2, 0, 8)],
        [(2.5, 0, 8), (1.5, 0, 4)],
        [(1, 0, 4), (0.1, 0, 0)],
    ],
    ids=["a larger share", "a fixed cost for fewer samples", "an idle worker"],
)
def test_uneven_shares_name_nobody(workers):
    assert named([workers] * 20) == []


def test_a_few_slow_spells_name_nobody():
    even, uneven = [(1, 0, 4)] * 2, [(1, 0, 4), (3, 0, 4)]
    assert named(([uneven] * 5 + [even] * 3) * 5) == []


class Slow(OneByOne):
    seconds = 0

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return super().__getitem__(index)


@pytest.mark.parametrize("where", ["computing", slow("loading data")])
@pytest.mark.slow
@pytest.mark.thinned(2)
def test_the_note_says_who_and_where(where, capfd):
    def work(world):
        meter.WINDOW_SECONDS = 0.2
        model, data = mlp(), Slow(points(8))
        extra = 0.03 * (world.rank == 1)
        data.seconds = extra / 2 * (where != "computing")

        def loss_fn(model, batch):
            time.sleep(0.03 + extra * (where == "computing"))
            return cross_entropy(model, batch)

        loader = instep.Loader(data, 4)
        train(instep.Trainer(world, model, sgd(model), loss_fn, loader, run_dir="run"), 40)

    on_all(2, work)
    found = re.findall(
        r"worker (\d) on \S+ is steadily \d+% slower.* in ([\w ]+)\.", capfd.readouterr().err
    )
    assert found == [("1", where)]
    assert [e["rank"] for e in rows("run", "timeline.jsonl") if e["event"] == "slow worker"] == [1]
