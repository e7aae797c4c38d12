import sys
import threading

from instep import tracebacks
from tests.processes import run


def test_another_threads_line_is_read():
    arrived, leave = threading.Lock(), threading.Lock()
    arrived.acquire(), leave.acquire()
    thread = threading.Thread(target=lambda: (arrived.release(), leave.acquire()))
    thread.start()
    arrived.acquire()
    line, is_debugging = tracebacks.sample(thread.ident)
    leave.release()
    thread.join()
    assert line.startswith("test_tracebacks.py:11 (thread = ") and not is_debugging
    assert tracebacks.sample(thread.ident) == ("an unknown line", False)


SAMPLING_AMONG_FINALIZERS = """
import gc, threading, time
from instep import tracebacks

main = threading.get_ident()

class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        time.sleep(1e-4)  # Lets the main thread return from the frames that are being read.

def watch():
    for _ in range(500):
        Cycle()
        assert tracebacks.sample(main)[0] != "an unknown line"
    print("done", gc.isenabled())

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

gc.set_threshold(10)
(thread := threading.Thread(target=watch)).start()
while thread.is_alive():
    descend(300)
    descend(40)
"""


def test_a_collection_during_a_sample_does_not_crash_the_process():
    assert "done True" in run(sys.executable, "-c", SAMPLING_AMONG_FINALIZERS)
