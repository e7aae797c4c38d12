import sys
import threading

from instep import tracebacks


def test_another_threads_line_is_read():
    arrived, leave = threading.Lock(), threading.Lock()
    arrived.acquire(), leave.acquire()
    thread = threading.Thread(target=lambda: (arrived.release(), leave.acquire()))
    thread.start()
    arrived.acquire()
    line, is_debugging = tracebacks.sample(thread.ident)
    leave.release()
    thread.join()
    assert line.startswith("test_tracebacks.py:10 (thread = ") and not is_debugging
    assert tracebacks.sample(thread.ident) == ("an unknown line", False)


def test_a_frame_that_was_freed_meanwhile_is_an_unknown_line(monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", lambda: {7: object()})
    assert tracebacks.sample(7) == ("an unknown line", False)
