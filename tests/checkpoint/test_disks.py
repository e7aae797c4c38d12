"""Two hosts on this machine, each with a folder of its own as its disk."""

import shutil
from pathlib import Path

import pytest
import torch

import instep
from tests import transformer
from tests.checkpoint import test_format
from tests.checkpoint.test_stores import flip
from tests.processes import INSTEP, Running, free_port, on_all, outcome, summary
from tests.reference import assert_close

pytestmark = pytest.mark.slow


SCRIPT = """
import sys, instep
from tests import transformer
from tests.checkpoint import test_format
world, disk = instep.init(exact={exact}), sys.argv[1]
{call}
"""


def on_hosts(call, disks, workers=2, status=0):
    """The first host's output. `call` is Python that may use `world` and `disk`."""
    Path("script.py").write_text(SCRIPT.format(exact="diloco" not in call, call=call))
    flags = ["-w", workers, "-n", 2, "--master", f"127.0.0.1:{free_port()}"]
    jobs = [
        Running(*INSTEP, "run", *flags, "-nr", rank, "script.py", disk)
        for rank, disk in enumerate(disks)
    ]
    first, _ = (job.finish(status) for job in jobs)
    return first


@pytest.fixture
def whole():
    on_all(1, lambda world: transformer.train(world, "whole", 3, layout=None), exact=True)
    return outcome("whole")


@pytest.mark.thinned(2)
def test_a_sharded_run_needs_all_its_disks_in_any_order(whole):
    on_hosts("transformer.train(world, disk, 1)", "ab")
    refusal = on_hosts("transformer.train(world, disk)", "ac", workers=1, status=1)
    assert "needs the disks of all its hosts" in refusal
    on_hosts("transformer.train(world, disk, 2)", "ba", workers=1)
    on_hosts("transformer.train(world, disk, 3, layout=None)", "ab", workers=1)
    assert outcome("a") == outcome("b") == whole


@pytest.mark.long
def test_with_per_host_any_one_disk_is_enough(whole):
    call = "transformer.train(world, disk, {}, layout=dict(per_host=True))"
    on_hosts(call.format(1), "ab")
    shutil.rmtree("a")
    on_hosts(call.format(2), "ab")
    on_all(3, transformer.train, "b", 3, exact=True)
    assert outcome("b") == whole


@pytest.mark.long
def test_per_host_outside_exact_mode_trains_alike():
    call = "transformer.train(instep.init(), disk, 1, layout=dict(per_host=True))"
    on_hosts(call, ["run", "run"])
    on_all(1, lambda world: transformer.train(world, "whole", 1, layout=None))
    assert summary("run")["metrics"] == pytest.approx(summary("whole")["metrics"], rel=1e-4)


def test_each_disk_has_every_replica_and_mends_a_damaged_file_from_the_other():
    on_hosts("test_format.training(world, disk, 'diloco', 4)", "ab", workers=1)
    for path in Path("a/checkpoints/data").glob("*worker-0-0.safetensors"):
        flip(path, -3)
    assert "damaged" not in on_hosts(
        "test_format.training(world, disk, 'diloco', 7)", "ab", workers=1
    )
    shutil.rmtree("a")
    on_hosts("test_format.training(world, disk, 'diloco', 9)", "ab", workers=1)
    expected, _ = on_all(2, test_format.training, "whole", "diloco", 9)
    assert_close([torch.load("a/model.pt"), torch.load("b/model.pt")], expected, 0)
    assert instep.SavedRun("a").checkpoint().steps == 9


def test_a_checkpoint_that_only_one_disk_had_committed_stays_whole():
    call = "transformer.train(world, disk, {}, keep=instep.Keep(None))"
    on_hosts(call.format(1), "ab", workers=1)
    last = max(Path("b/checkpoints").glob("*-step-*"))
    pieces = list(Path("b/checkpoints/data").glob(f"{last.name[:6]}-*"))
    shutil.rmtree(last)
    on_hosts(call.format(2), "ab", workers=1)
    assert last.exists() and pieces and all(each.exists() for each in pieces)
