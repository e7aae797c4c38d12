import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.processes import INSTEP, run, slow
from tests.verify.scripts import script

pytestmark = pytest.mark.usefixtures("namespaces")
WAYS = """
import ctypes, mmap, os, shutil, sqlite3, subprocess, sys, numpy, safetensors.torch, torch
from pathlib import Path

def harm(folder):
    at = lambda name: os.path.join(folder, name)
    open(at("written"), "w").write("new")
    open(at("appended"), "a").write("new")
    with open(at("large"), "r+b") as file:
        mmap.mmap(file.fileno(), 0)[:3] = b"new"
    os.truncate(at("truncated"), 0)
    os.replace(at("moved"), at("replaced"))
    os.remove(at("removed"))
    shutil.rmtree(at("tree"))
    os.chmod(at("hidden"), 0)
    Path(at("linked")).write_text("new")
    torch.save(1, at("saved"))
    safetensors.torch.save_file({"a": torch.ones(1)}, at("tensors"))
    numpy.ones(3).tofile(at("array"))
    with sqlite3.connect(at("database")) as database:
        database.execute("drop table rows")
    assert ctypes.CDLL(None).unlink(at("unlinked from C").encode()) == 0
    subprocess.run(["sh", "-c", 'echo new > "$0"; mv "$0" "$0.old"', at("shell")], check=True)
    os.mkdir(at("made"))
    # The script sees its own changes, as it would outside.
    assert open(at("written")).read() == "new" and not os.path.exists(at("removed"))

def harm_all():
    for folder in ("relative", Path(__file__).resolve().parent / "beside", *sys.argv[1:]):
        harm(folder)
"""
NAMES = (
    "written appended truncated moved replaced removed tree/a/b hidden target saved tensors array"
)


def fill(folder):
    for name in [*NAMES.split(), "unlinked from C", "shell"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "large").write_bytes(os.urandom(3 << 20))
    (folder / "linked").symlink_to(folder.absolute() / "target")
    with closing(sqlite3.connect(folder / "database")) as database:
        database.execute("create table rows (a)")


def state(*folders):
    found = (path for folder in folders for path in folder.rglob("*"))
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in found}


@pytest.fixture
def elsewhere():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as far:
        yield Path(far)


@pytest.mark.parametrize("user", ["this", slow("another")])
def test_whatever_a_script_does_to_files_they_stay_as_they_were(user, elsewhere):
    for folder in (folders := [Path("relative"), Path("beside"), elsewhere]):
        fill(folder)
    Path("ways.py").write_text(WAYS)
    harming = "if os.environ['RANK'] == '0': import ways; ways.harm_all()"
    Path("script.py").write_text(script(before_init=f"import os\n{harming}"))
    before, temporary = state(*folders), set(Path(tempfile.gettempdir()).glob("instep-verify-*"))
    # In a user namespace of its own, this user has another's number and no privilege.
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"] * (user == "another")
    assert "No problem found" in run(*as_user, *INSTEP, "verify", "script.py", elsewhere)
    assert state(*folders) == before and not Path("runs").exists()
    assert set(Path(tempfile.gettempdir()).glob("instep-verify-*")) == temporary
    # Outside, the same script does change them all.
    run(sys.executable, "-c", "import ways; ways.harm_all()", elsewhere)
    assert sum(state(*folders).get(path) != was for path, was in before.items()) >= 3 * 15


@pytest.mark.skipif(not shutil.which("setpriv") or os.geteuid(), reason="needs root and setpriv")
@pytest.mark.slow
def test_where_nothing_protects_the_files_it_does_not_start_unasked():
    Path("script.py").write_text("open('ran', 'w')")
    command = ["setpriv", "--bounding-set=-sys_admin", *INSTEP, "verify"]
    assert "cannot protect your files" in run(*command, "script.py", status=2)
    assert not Path("ran").exists()
    assert "took no step" in run(*command, "--unprotected", "script.py", status=2)
    assert Path("ran").exists()


@pytest.mark.skipif(bool(os.geteuid()), reason="needs root")
@pytest.mark.slow
def test_a_working_folder_with_a_mount_inside_takes_new_files():
    Path("data").mkdir()
    reads = "assert open('data/rows').read() == 'a'; open('data/new', 'w'); open('new', 'w')"
    Path("script.py").write_text(script(before_init=reads))
    commands = f"mount -t tmpfs none data; printf a >data/rows; {' '.join(INSTEP)} verify script.py"
    output = run("unshare", "--mount", "sh", "-ec", f"{commands}; ls . data")
    assert "No problem found" in output and "\nnew" not in output and "\nruns" not in output
