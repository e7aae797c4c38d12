"""Workers that stay alive from one test to the next, since starting them takes most of the time.

A module opts in with `pytestmark = pytest.mark.warm`. That suits tests of what is computed, and
not those that change their process or that rely on a new one.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import cloudpickle
import psutil

import instep
from instep.launcher.function import pickled

#: Set for each test by `conftest.py`.
allowed = False
_pools = {}


def _serve(address):
    with Client(address) as connection:
        while task := connection.recv_bytes():
            folder, work = cloudpickle.loads(task)
            os.chdir(folder)
            connection.send_bytes(cloudpickle.dumps(work()))


def _descendants():
    return {process.pid for process in psutil.Process().children(recursive=True)}


class _Pool:
    def __init__(self, workers):
        before = _descendants()
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/s") as listener:
            launching = ThreadPoolExecutor(1)
            self.job = launching.submit(instep.launch, _serve, listener.address, workers=workers)
            self._connections = [listener.accept() for _ in range(workers)]
        self.pids = _descendants() - before

    def run(self, work):
        task = pickled((os.getcwd(), work))
        for connection in self._connections:
            connection.send_bytes(task)
        replies = [connection.recv_bytes() for connection in self._connections]
        return cloudpickle.loads(replies[0])  # `work` gathers, so any worker's will do.

    def close(self):
        for connection in self._connections:
            connection.send_bytes(b"")
        self.job.result()


def run(work, workers):
    key = workers, os.environ.get("INSTEP_SHARED_MEMORY", "1"), os.environ.get("INSTEP_TEST_DEVICE")
    pool = _pools.pop(key, None) or _Pool(workers)
    try:
        result = pool.run(work)
    except (EOFError, ConnectionError) as lost:
        # What a launch of these workers would have raised.
        raise pool.job.exception() or lost from None
    _pools[key] = pool
    return result


def pids():
    return {pid for pool in _pools.values() for pid in pool.pids}


def close_all():
    while _pools:
        _pools.popitem()[1].close()
