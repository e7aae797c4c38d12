"""What a process that is not part of the job can do at the job's own ports, on loopback."""

import os
import pickle
import socket
import sys
import threading
from base64 import b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from PIL import Image

import instep
from instep.comm.collectives.objects import Messenger, pickled
from instep.comm.plain_data import load_plain_data
from instep.comm.secret import Secret, find_secret
from instep.jobs.images.listing import Listing
from instep.launcher.worker import Script
from tests.processes import INSTEP, Running, free_port, outcome, slow, under, wait_until
from tests.simulation import Links

MODEL = ["-m", "tests.exact_model", "run"]


class Calls:
    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


def making_a_file():
    return Calls(os.mkdir, os.path.abspath("planted"))


@pytest.fixture(autouse=True)
def nothing_is_planted():
    yield
    assert not Path("planted").exists()


def listening(job):
    family = (top := psutil.Process(job.process.pid)).children(recursive=True)
    found = (each for process in (top, *family) for each in process.net_connections("tcp"))
    return {each.laddr.port for each in found if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("launcher", ["instep", slow("torchrun"), slow("openmpi")])
@pytest.mark.slow
@pytest.mark.thinned(2)
def test_a_pickle_sent_to_each_port_does_nothing(launcher, unbroken):
    job = Running(*under(launcher, 2, *MODEL, "--pause", 1, "--hurry", "go"))
    job.wait_for("step 1 on")
    ports = listening(job)
    assert len(ports) >= 3
    data = pickle.dumps(making_a_file())
    for port in ports:
        for message in (data, data + b"\n", (len(data).to_bytes(8) + data).ljust(1024)):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 2) as connection:
                connection.sendall(message)
    Path("go").touch()
    job.finish()
    assert outcome("run") == unbroken()


def by_hand(rank, port, *arguments, **variables):
    place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_PORT": port} | variables
    env = {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
    return Running(sys.executable, *arguments, env=env)


@pytest.mark.slow
def test_a_stranger_who_comes_first_is_turned_away_and_the_job_goes_on(unbroken):
    port, here = free_port(), {"HOME": Path.cwd()}
    first = by_hand(0, port, *MODEL, **here)
    Path("stranger.py").write_text("import instep; instep.init(exact=True, timeout=60)")
    stranger = by_hand(1, port, "stranger.py", **here | {"HOME": Path.cwd() / "other"})
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))
    wait_until(lambda: any(key.endswith("/absent") for key in store.list_keys()))
    second = by_hand(1, port, *MODEL, **here)
    assert "without this job's secret" in stranger.finish(1)
    first.finish(), second.finish()
    assert outcome("run") == unbroken()


@pytest.mark.slow
def test_hosts_that_share_no_secret_train_and_run_none_of_each_others_code(unbroken):
    Path("script.py").write_text(
        "import instep\nfrom tests import exact_model\nfrom tests.comm.test_strangers import *\n"
        "exact_model.train(world := instep.init(exact=True), 'run')\n"
        "world.broadcast(making_a_file())"
    )
    command = *INSTEP, "run", "-n", 2, "-w", 1, "--master", f"127.0.0.1:{free_port()}", "-nr"
    jobs = [Running(*command, n, "script.py", env={"HOME": f"{Path.cwd()}/{n}"}) for n in range(2)]
    assert "has sent a posix.mkdir" in "".join(job.finish(None) for job in jobs[::-1])
    assert outcome("run") == unbroken()


@pytest.mark.slow
def test_a_pickle_in_the_list_of_elastic_hosts_is_not_run():
    port = free_port()
    flags = ["-n", "1:2", "-nr", 0, "-w", 1, "--master", f"127.0.0.1:{port}"]
    job = Running(*INSTEP, "run", *flags, *MODEL, "--pause", 1, "--epochs", 30)
    job.wait_for("step 1 on")
    store = dist.TCPStore("127.0.0.1", port)
    planted = b64encode(pickle.dumps(making_a_file()))
    store.set("torch.rendezvous.instep", planted)
    output = job.finish(1)
    assert "A stranger has written" in output and "Traceback" not in output, output


def test_a_message_with_another_signature_is_not_passed_on():
    queues = {}
    ours, theirs = (
        Messenger(Links(rank, queues, Counter), [0, 1], rank, Secret(key))
        for rank, key in enumerate([b"ours", b"theirs"])
    )
    theirs.send({0: pickled(making_a_file())})
    with pytest.raises(instep.WorkerError, match="is a stranger's"):
        ours.receive([1])


def test_plain_data_is_all_that_workers_usually_send():
    sent = [1, 2.5, "a", b"b", None, {1}, range(3), OrderedDict(a=(1j,)), KeyError("a")]
    sent += [torch.bfloat16, torch.Size([2]), np.float32(2), instep.UsageError("a")]
    sent += [torch.arange(6.0).view(2, 3).T.bfloat16(), np.eye(2), np.array(["a"])]
    sent += [Path("a"), np.str_("a"), defaultdict(float), deque([1]), Listing(Path(), ["a"])]
    sent += [torch.eye(2).to_sparse(1)]
    assert repr(load_plain_data(pickled(sent))) == repr(sent)
    Image.new("RGB", (2, 3), "teal").save("a.png")
    assert load_plain_data(pickled(Image.open("a.png"))).getpixel((1, 2)) == (0, 128, 128)


def test_plain_data_runs_nothing():
    torch.save(making_a_file(), "inner", _use_new_zipfile_serialization=False)
    Path("script.py").write_text("open('planted', 'w')")
    for sent in [
        making_a_file(),
        Calls(eval, "open('planted', 'w')"),
        Calls(torch.storage._load_from_bytes, Path("inner").read_bytes()),
        np.array([making_a_file()], dtype=object),
        Script("script.py", ()),
    ]:
        with pytest.raises((instep.UsageError, pickle.UnpicklingError)):
            load_plain_data(pickled(sent))


def test_workers_that_start_together_make_one_secret_that_only_their_user_reads(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    found = SimpleQueue()
    threads = [threading.Thread(target=lambda: found.put(find_secret({}, True))) for _ in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    (secret,) = {found.get() for _ in threads}
    (file,) = Path(".cache/instep").iterdir()
    assert secret == Secret(file.read_bytes(), True) and file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o644)
    assert find_secret({}, True) != secret
    assert find_secret({"INSTEP_SECRET": "a"}, False) == Secret(b"a", True)
