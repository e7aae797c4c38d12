"""What can happen to a run's folder, and what is said then."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest

import instep
from instep.storage import lease
from instep.storage.locations import open_folder
from tests import exact_model
from tests.processes import error_on, on_all, outcome, rows


def training(world, folder="run", epochs=3, after_step=None):
    return exact_model.train(world, folder, epochs, 0, after_step, checkpoint_every=3)


def test_half_a_line_in_the_timeline_spoils_no_other():
    on_all(1, training, "run", 1, exact=True)
    with open("run/timeline.jsonl", "a") as timeline:
        timeline.write('{"event": "spe')
    on_all(1, training, exact=True)
    lines = Path("run/timeline.jsonl").read_text().splitlines()
    lines.remove('{"event": "spe')
    assert [each["step"] for each in map(json.loads, lines) if each["event"] == "start"] == [0, 4]


def test_a_folder_that_is_deleted_in_mid_run_is_named_and_not_made_again():
    def delete(trainer):
        if trainer.steps == 2 and trainer.world.is_main:
            shutil.rmtree("run")

    message = error_on(2, training, "run", 3, delete, exact=True, kind=instep.CheckpointError)
    assert "deleted or moved" in message and "intact" not in message
    assert "worker 1" not in message and not Path("run").exists()


@pytest.mark.parametrize(
    ("folder", "cause"),
    [("file", "A file is there"), ("file/run", "is a file, and not"), ("n" * 300, "name too long")],
    ids=["a file", "within a file", "too long"],
)
def test_a_path_that_cannot_be_a_folder(folder, cause):
    Path("file").write_text("kept")
    message = error_on(2, training, folder, exact=True, kind=instep.CheckpointError)
    assert cause in message and "intact" not in message and "worker 1" not in message
    assert Path("file").read_text() == "kept"


def test_without_flock_a_killed_job_does_not_block_the_next(unbroken):
    def work(world, dies):
        def after_step(trainer):
            assert Path("run/.lease").exists()
            if dies and trainer.steps == 5:
                os.kill(os.getpid(), signal.SIGKILL)

        with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "not implemented")):
            training(world, after_step=after_step)

    assert "SIGKILL" in error_on(1, work, True, exact=True)
    on_all(2, work, False, exact=True)
    assert outcome("run") == unbroken() and not Path("run/.lease").exists()


def test_a_lease_from_another_host_holds_while_it_is_renewed_and_no_longer(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    folder = open_folder(".").plain
    with mock.patch.object(lease, "_process_table", return_value="another host"):
        far = lease.Lease(folder)
    near, never = lease.Lease(folder), threading.Event()
    with mock.patch("threading.Thread"):  # So that it is renewed only when this test says.
        assert far.acquire()
    with mock.patch("time.sleep", lambda _: far.renew_unless(never)):
        assert not near.acquire()
    assert near.acquire()
    with pytest.raises(instep.CheckpointError, match="Another job has taken over"):
        far.verify()
    far.renew_unless(never)
    far.release()
    near.verify()
    near.release()
    assert not Path(".lease").exists()


def test_any_fsspec_url_can_hold_a_run(unbroken):
    def work(world):
        for epochs in (1, 3):
            training(instep.init(exact=True), "memory://runs/first", epochs)
        return outcome("memory://runs/first"), len(rows("memory://runs/first"))

    assert on_all(1, work, exact=True) == [(unbroken(), 12)] and not list(Path().iterdir())


def test_a_file_url_is_a_local_folder():
    on_all(1, training, f"file://{Path.cwd()}/run", 1, exact=True)
    assert os.listdir() == ["run"] and Path("run/model.pt").exists()
