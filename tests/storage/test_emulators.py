"""Whole runs on the stores of Azure and Google. `test_object_store.py` has S3."""

import os
import re
import signal

import pytest

from tests import emulators
from tests.processes import INSTEP, Running, outcome, run, saved_steps, under, worker_pids

pytestmark = pytest.mark.slow
MODEL = ["-m", "tests.exact_model"]


@pytest.mark.parametrize("store", [emulators.azure, emulators.google])
def test_a_run_is_killed_and_resumed_with_the_same_bits(store, unbroken):
    with store() as bucket:
        url = f"{bucket}/a run"
        job = Running(*under("instep", 2, *MODEL, url, "--checkpoint-every", 1, "--pause", 0.2))
        job.wait_for("step 6 on")
        os.kill(worker_pids(job.output)[0], signal.SIGKILL)
        last = job.finish(1).count(" on 2 workers")
        resumed = run(*under("instep", 3, *MODEL, url, "--checkpoint-every", 1))
        assert last - 2 <= int(re.search(r"resuming at step (\d+)", resumed)[1]) <= last + 1
        assert outcome(url) == unbroken() and saved_steps(url) == [10, 11, 12]
        missing = run(*INSTEP, "checkpoints", url.replace(emulators.BUCKET, "nowhere"), status=1)
        assert "'nowhere', which does not exist" in missing


def test_azure_says_at_once_that_it_refuses_the_key():
    with emulators.azure() as bucket:
        port = re.findall(r":(\d+)/", os.environ["AZURE_STORAGE_CONNECTION_STRING"])[0]
        wrong = {"AZURE_STORAGE_CONNECTION_STRING": emulators.azure_account(port, b"wrong")}
        output = run(*under("python", 1, *MODEL, f"{bucket}/run"), status=1, env=wrong)
    assert "refuses these keys" in output and "keeps trying" not in output
