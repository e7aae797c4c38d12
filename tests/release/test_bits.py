"""The release's own source, from git, beside today's on this machine."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.jobs.albums import write_clean
from tests.jobs.samples import write_cifar, write_mnist
from tests.processes import outcome, run, under
from tests.release import program

pytestmark = pytest.mark.slow
RELEASE = "4b6566c"
ROOT = Path(__file__).parents[2]
# Each line is a command. One launch runs them all, since the start takes longer than most.
COMMANDS = """
import runpy, sys, torch
for line in sys.argv[1:]:
    module, *sys.argv[1:] = line.split()
    torch.backends.mkldnn.enabled = True
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
print("source", sys.modules["instep"].__file__)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip(f"this copy has no git history back to {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "src"


def run_all(source, workers, *commands):
    Path("commands.py").write_text(COMMANDS)
    path = f"{source}{os.pathsep}{os.environ['PYTHONPATH']}"
    output = run(*under("instep", workers, "commands.py", *commands), env={"PYTHONPATH": path})
    assert str(source / "instep" / "__init__.py") in output


def test_exact_mode_has_the_releases_bits_at_another_size(release):
    write_mnist(Path("data"))
    write_cifar(Path("data"))
    write_clean("photos")
    commands = {
        "model": "tests.exact_model",
        "toy": "instep train toy --exact --epochs 2 --precision bf16 --out",
        "mnist": "instep train mnist --exact --sync allreduce --epochs 2 --data data --out",
        "cifar10": "instep train cifar10 --exact --data data --out",
        "images": "instep train images --exact --data photos --image-size 32 --epochs 1 --out",
        "inception": "instep train inception --exact --samples 4 --global-batch 4 "
        "--micro-batch 2 --out",
    }
    for name, source, workers in [("then", release, 1), ("now", ROOT / "src", 2)]:
        run_all(source, workers, *(f"{line} {name}/{job}" for job, line in commands.items()))
    for job in commands:
        assert outcome(f"now/{job}") == outcome(f"then/{job}"), job


def test_every_strategy_has_the_releases_bits_and_each_resumes_the_other(release):
    script, today = f"tests.release.program {','.join(program.MODES)}", ROOT / "src"
    run_all(release, 3, f"{script} then 11", f"{script} mixed 4")
    run_all(today, 3, f"{script} now 11", f"{script} mixed 8")
    run_all(release, 3, f"{script} mixed 11")
    for mode in program.MODES:
        assert outcome(f"now/{mode}") == outcome(f"mixed/{mode}") == outcome(f"then/{mode}"), mode
