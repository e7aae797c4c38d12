"""Every failure or stall is one short message with the worker, the line and the cause."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import instep
from instep.comm.watchdog.diagnosis import diagnose
from tests.processes import Running, error_on, on_all, slow, under, wait_until
from tests.reference import cross_entropy, mlp, points, sgd

pytestmark = pytest.mark.sampled(3)


def training(world, before_step):
    model, loader = mlp(), instep.Loader(points(40), 4)
    trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, progress=False)
    for epoch in trainer.epochs(1):
        for index, batch in enumerate(epoch):
            action = before_step(trainer) if index == 3 else None
            if action == "leave":
                return
            if action != "skip":
                trainer.step(batch)


def on_worker(rank, action):
    return lambda trainer: action(trainer) if trainer.world.rank == rank else None


def dividing(trainer):
    return 1 / 0


def dying(trainer):
    Path("time").write_text(str(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_one_worker_raises(rank, transport, capfd):
    message = error_on(3, training, on_worker(rank, dividing), kind=instep.WorkerError)
    assert message.startswith(f"worker {rank} on ") and message.endswith("division by zero")
    assert "return 1 / 0" in message
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_one_worker_is_killed(rank, transport, capfd):
    message = error_on(3, training, on_worker(rank, dying), kind=instep.WorkerError)
    assert time.time() - float(Path("time").read_text()) < 5
    assert message.startswith(f"worker {rank} on ") and "killed by SIGKILL" in message
    assert capfd.readouterr().err == ""


def test_a_signal_that_has_no_name_is_given_by_its_number():
    number = signal.SIGRTMIN + 1
    killing = on_worker(1, lambda trainer: os.kill(os.getpid(), number))
    assert f"was killed by signal {number}" in error_on(2, training, killing)


def test_a_busy_worker_ends_too_when_another_fails():
    def before_step(trainer):
        return dividing(trainer) if trainer.world.rank else time.sleep(1000)

    assert "division by zero" in error_on(2, training, before_step)


def sleeping(trainer):
    time.sleep(1000)


def stopping(trainer):
    time.sleep(1.5); os.kill(os.getpid(), signal.SIGSTOP)  # noqa: E702  # fmt: skip


@pytest.mark.parametrize(
    ("rank", "action", "words", "transport"),
    [
        (1, sleeping, "is stuck or slow at test_watchdog.py:", "gloo"),
        slow(0, sleeping, "is stuck or slow at test_watchdog.py:", "shared memory"),
        slow(
            1,
            stopping,
            "does not answer (stopped, or frozen), last seen at test_watchdog.py:",
            "shared memory",
        ),
        slow(
            0,
            stopping,
            "does not answer (stopped, or frozen), last seen at test_watchdog.py:",
            "gloo",
        ),
    ],
    indirect=["transport"],
)
@pytest.mark.slow
@pytest.mark.thinned(3)
def test_a_stall_is_warned_of_and_then_ends_the_job(rank, action, words, transport, capfd):
    message = error_on(2, training, on_worker(rank, action), timeout=5, kind=instep.WorkerError)
    warning = capfd.readouterr().err
    assert warning.count("instep:") == 1
    assert words in message
    for text in (warning, message):
        assert f"worker {rank} on " in text and "(time.sleep(" in text
        assert "in step at test_watchdog.py:" in text and "(trainer.step(batch))" in text


def evaluating(trainer):
    trainer.evaluate(lambda model, batch: {"one": 1}, trainer.loader)


def exporting(trainer):
    trainer.export("model.pt")


def waiting(trainer):
    trainer.world.barrier()


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (evaluating, "worker 0: evaluate at test_watchdog.py:"),
        (exporting, "worker 0: export at test_watchdog.py:"),
        (waiting, "worker 0: barrier at test_watchdog.py:"),
        (lambda trainer: "skip", "worker 0: step (epoch 0, batch 4) of 4 samples at test_watchdog"),
        (lambda trainer: "leave", "worker 0: gather at processes.py:"),
        (lambda trainer: sys.exit(), "worker 0: the end of the script"),
    ],
)
@pytest.mark.slow
@pytest.mark.thinned(2)
def test_a_call_that_only_one_worker_makes(action, words, transport):
    message = error_on(3, training, on_worker(0, action))
    assert words in message
    assert "workers 1 and 2: step" in message and "(trainer.step(batch))" in message


def test_different_calls_on_one_channel():
    def work(world):
        return world.barrier() if world.rank else world.broadcast(1)

    message = error_on(2, work, kind=instep.MismatchError)
    assert "worker 0: broadcast at" in message and "worker 1: barrier at" in message


@pytest.mark.slow
def test_main_first_outlasts_the_timeout_but_not_worker_0():
    def work(world, then):
        with world.main_first():
            if world.is_main:
                then(world)
        return world.rank

    def for_an_hour_by_the_watchdogs_clock(world):
        relay = world.job.watchdog.relay
        wait_until(lambda: relay.statuses()[1].call.unlimited)
        judged = []

        def an_hour_later(statuses, timeout):
            judged.append(diagnose([replace(s, unchanged=3600) for s in statuses], timeout))
            return judged[-1]

        with mock.patch("instep.comm.watchdog.relay.diagnose", an_hour_later):
            wait_until(lambda: len(judged) > 1)

    assert on_all(2, work, for_an_hour_by_the_watchdogs_clock) == [0, 1]
    assert "killed by SIGKILL" in error_on(2, work, dying)
    assert time.time() - float(Path("time").read_text()) < 5


SCRIPT = """
import os, signal, sys, time
import instep
world = instep.init()
world.barrier()
if world.rank == 1:
    time.sleep(1.5)
    open("time", "w").write(str(time.time()))
    {action}
world.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "action", "words"),
    [
        ("instep", "1 / 0", "ZeroDivisionError"),
        ("instep", "os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
        ("torchrun", "1 / 0", "ZeroDivisionError"),
        ("torchrun", "world.gather(1)", "worker 1: gather at script.py:9"),
        ("openmpi", "1 / 0", "ZeroDivisionError"),
        ("mpich", "sys.exit()", "worker 1: the end of the script"),
    ],
)
@pytest.mark.thinned(4)
def test_the_user_reads_the_cause_once_under_each_launcher(launcher, action, words):
    Path("script.py").write_text(SCRIPT.format(action=action))
    job = Running(*under(launcher, 2, "script.py"))
    output = job.finish(status=None)
    assert output.count(words) == 1 and "script.py" in output, output
    assert "connection" not in output.lower()
    if launcher == "instep":
        assert time.time() - float(Path("time").read_text()) < 5
        assert job.process.returncode == 1 and len(output.splitlines()) < 40


@pytest.mark.parametrize("workers", [slow(1), 2, slow(3)])
@pytest.mark.slow
def test_workers_that_all_wait_for_something_else_get_a_warning_with_the_line(workers, capfd):
    def waiting_for_a_file_server(trainer):
        wait_until(lambda: Path("warned").exists(), pause=0.3)

    def before_step(trainer):
        note, trainer.world.note = (
            trainer.world.note,
            lambda text: (note(text), Path("warned").touch()),
        )
        waiting_for_a_file_server(trainer)

    on_all(workers, training, before_step, timeout=4)
    output = capfd.readouterr().err
    assert output.count("without using the processor") == 1 and "(time.sleep(pause))" in output


@pytest.mark.slow
def test_workers_that_all_compute_for_long_get_none(capfd):
    def computing(trainer):
        until = time.monotonic() + 3.5
        while time.monotonic() < until:
            pass

    on_all(1, training, computing, timeout=4)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.long
def test_any_worker_can_stop_at_a_breakpoint_for_longer_than_the_timeout():
    Path("script.py").write_text(
        "import torch, instep, time\nworld = instep.init(timeout=10)\nworld.barrier()\n"
        "if world.rank == 1:\n    breakpoint()\n    time.sleep(1)\n"
        "world.barrier()\nworld.print('went on')\n"
    )
    command = list(map(str, under("instep", 3, "script.py")))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as job:
        assert "script.py(" in job.stdout.readline()
        time.sleep(11)
        output, _ = job.communicate("p world.rank * 42\ncontinue\n", timeout=30)
    assert job.returncode == 0 and "(worker 1) 42" in output and "went on" in output
    assert "instep:" not in output
