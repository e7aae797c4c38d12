from pathlib import Path
from unittest.mock import Mock

import pytest

import instep
from instep.base.means import LOSS
from instep.tracking.metrics_log import MetricsLog, missing_steps
from tests.processes import on_all, rows
from tests.reference import cross_entropy, mlp, points, sgd, train

pytestmark = pytest.mark.warm


@pytest.mark.parametrize(
    "tail", [b"", b'{"step": 3, "lo', b"\0\0\0\n", b"\r\n\r\n", b'[1]\n{"step": 9}\n']
)
def test_what_a_killed_attempt_left_is_replaced(tail):
    Path("metrics.jsonl").write_bytes(b'{"step": 1}\r\n{"step": 2, "stale": 1}\n' + tail)
    log = MetricsLog(None, Mock(is_writer=True, **{"logs.path": Path()}))
    for step, loss in [(2, 0.5), (3, float("nan"))]:
        log.begin_pass(step, 0, repeat=0)
        log.add_means({LOSS: (4 * loss, 4)})
    log.write()
    assert rows(".") == [
        {"step": 1},
        {"step": 2, "epoch": 0, "loss": 0.5},
        {"step": 3, "epoch": 0, "loss": None},
    ]


@pytest.mark.parametrize("run_dir", ["run", None])
@pytest.mark.parametrize("sync", [instep.AllReduce(), instep.LocalSGD(2)], ids=repr)
def test_a_tracker_gets_every_steps_row_and_is_flushed_after_the_last(run_dir, sync):
    class Tracker(list):
        def __call__(self, row):
            self.append((row["step"], "loss" in row))

        def flush(self):
            self.append("flushed")

    def work(world):
        model, loader, tracker = mlp(), instep.Loader(points(20), 4), Tracker()
        options = {"run_dir": run_dir, "sync": sync, "trackers": [tracker]}
        train(instep.Trainer(world, model, sgd(model), cross_entropy, loader, **options))
        return list(tracker)

    seen, on_worker_1 = on_all(2, work)
    assert list(dict.fromkeys(seen)) == [*((step, True) for step in range(1, 6)), "flushed"]
    assert on_worker_1 == []


def test_missing_steps_are_those_without_a_whole_row():
    lines = [b'{"step": %d, "loss": 1}' % step for step in (0, 1, 2, 5, 7, 12)]
    log = b"\r\n".join([*lines[:4], b'{"step": 6, "lo', *lines[4:], b""])
    assert missing_steps(log, before=10) == [range(3, 5), range(6, 7), range(8, 10)]
    assert missing_steps(log, before=3) == missing_steps(b"", before=1) == []


def test_a_resume_says_which_rows_the_log_has_lost():
    def work(world, epochs):
        model, loader = mlp(), instep.Loader(points(20), 2)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, run_dir="run")
        train(trainer, epochs)
        return trainer.summary["warnings"]

    assert on_all(2, work, 1) == [[], []]
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text("".join([*lines[:2], lines[3]]))
    (warning,), _ = on_all(2, work, 2)
    assert "metrics.jsonl has lost the rows of steps 3 and 5 to 9." in warning
