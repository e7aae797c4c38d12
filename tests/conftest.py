import functools
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from instep.launcher import server
from tests import devices, exact_model, warm
from tests.processes import on_all

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=200
)
settings.load_profile("seeded")

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# The tests compare with references on the CPU, and take a GPU only where they are told to.
if not devices.is_real():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A pool of compiler processes would outlive its test.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# Each worker would otherwise import these again, to unpickle a test's function.
server._START = f"import hypothesis, pytest, importlib.metadata; {server._START}"


def _sample(items):
    """Of a test's cases in a module marked `sampled(n)`, all but each nth go to the slow tier."""
    seen = Counter()
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            seen[key := (item.path, item.originalname)] += 1
            if hasattr(item, "callspec") and seen[key] % mark.args[0] != 2 % mark.args[0]:
                item.add_marker(pytest.mark.slow)


def _thin(items):
    """Of the cases of a test marked `thinned(n)`, all but each nth go to the long tier."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("thinned"):
            if seen[key := (item.path, item.originalname)] % mark.args[0]:
                item.add_marker(pytest.mark.long)
            seen[key] += 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """On a device only the tests that suit one run, on up to two workers, and by one transport."""

    def suits(item):
        given = getattr(getattr(item, "callspec", None), "params", {})
        is_marked = item.get_closest_marker("any_device") and not item.get_closest_marker(
            "cpu_only"
        )
        return is_marked and given.get("workers", 1) <= 2 and given.get("transport") != "gloo"

    if os.environ.get(devices.VARIABLE):
        config.hook.pytest_deselected(items=[item for item in items if not suits(item)])
        items[:] = filter(suits, items)
    else:
        _sample(items)
        _thin(items)


@pytest.fixture(params=["shared memory", "gloo"])
def transport(request, monkeypatch):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "1" if request.param == "shared memory" else "0")
    return request.param


@pytest.fixture
def real_data():
    if "INSTEP_TEST_DATA" not in os.environ:
        pytest.skip("INSTEP_TEST_DATA does not name a folder with MNIST and CIFAR-10")
    return Path(os.environ["INSTEP_TEST_DATA"])


@pytest.fixture(scope="session")
def namespaces():
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this system allows no mount namespace")


def _strays():
    """This test run's processes, but for `launch`'s server and the warm workers."""
    running = getattr(sys.modules.get("instep.launcher.function"), "_server", None)
    kept = {os.getpid(), running and running._process.pid, *warm.pids()}
    found = []
    for process in psutil.process_iter():
        try:
            ours = process.environ().get("INSTEP_TEST_RUN") == str(os.getpid())
            if ours and process.pid not in kept and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except psutil.Error:
            continue
    return found


def _shared_memory_files():
    # Python unlinks a semaphore just after making it, and a kill may fall in between.
    return {path for path in Path("/dev/shm").glob("*") if not path.name.startswith("sem.")}


@pytest.fixture(autouse=True)
def warm_workers(request, monkeypatch):
    # A warm worker's output goes to the test that started it, so it cannot be captured.
    wanted = request.node.get_closest_marker("warm") and "capfd" not in request.fixturenames
    monkeypatch.setattr(warm, "allowed", bool(wanted))


@pytest.fixture(scope="session", autouse=True)
def warm_workers_end():
    yield
    warm.close_all()


@pytest.fixture(autouse=True)
def leaves_nothing_behind(tmp_path, monkeypatch):
    """Every test runs in a folder of its own, and no process or shared memory outlives it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INSTEP_TEST_RUN", str(os.getpid()))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    before = _shared_memory_files()
    yield
    deadline = time.monotonic() + 5
    while (strays := _strays()) and time.monotonic() < deadline:
        time.sleep(0.05)
    commands = [process.cmdline() for process in strays]
    for process in strays:
        process.kill()
    assert not commands
    assert _shared_memory_files() <= before


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The exact model's fingerprint and log after so many epochs, from one unbroken worker."""

    @functools.cache
    def result(epochs=3):
        folder = tmp_path_factory.mktemp("unbroken")
        (fingerprint,) = on_all(1, exact_model.train, folder, epochs, exact=True)
        return fingerprint, (folder / "metrics.jsonl").read_bytes()

    return result
