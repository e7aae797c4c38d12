import os
import pty
import subprocess
import termios
from contextlib import suppress

import pytest

from tests.processes import INSTEP

pytestmark = pytest.mark.slow


def test_a_terminal_gets_one_bar_for_the_whole_job():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [*INSTEP, "train", "toy", "-w", "2", "--epochs", "40"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as job:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert job.returncode == 0
    (bar,) = [line for line in shown.decode().split("\r\n") if "█" in line]
    assert (
        " left" in bar
        and "step 1280/1280  recent loss " in bar.split("\r")[-1]
        and "samples/s" in bar
    )
