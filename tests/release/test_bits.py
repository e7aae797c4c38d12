"""The release's own source, from git, beside today's on this machine."""

import os
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import instep
from tests.jobs.albums import write_clean
from tests.jobs.samples import write_mnist
from tests.processes import outcome, rows, run, under
from tests.reference import assert_close
from tests.release import program
from tests.test_docs import GIVEN, SET_UP, blocks

pytestmark = pytest.mark.slow
RELEASE = "1c09842"
ROOT = Path(__file__).parents[2]
# Each line is a command. One launch runs them all, since the start takes longer than most.
COMMANDS = """
import runpy, sys
for line in sys.argv[1:]:
    module, *sys.argv[1:] = line.split()
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
print("source", sys.modules["instep"].__file__)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "src", "docs"], cwd=ROOT, capture_output=True
    )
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


@pytest.mark.long
def test_exact_mode_has_the_releases_bits_at_another_size(release):
    write_mnist(Path("data"))
    write_clean("photos")
    commands = {
        "model": "tests.exact_model",
        "toy": "instep train toy --exact --epochs 2 --precision bf16 --out",
        "mnist": "instep train mnist --exact --sync allreduce --epochs 2 --data data --out",
        "images": "instep train images --exact --data photos --image-size 32 --epochs 1 --out",
        "inception": "instep train inception --exact --samples 4 --global-batch 4 "
        "--micro-batch 2 --out",
    }
    for name, source, workers in [("then", release, 1), ("now", ROOT / "src", 2)]:
        run_all(source, workers, *(f"{line} {name}/{job}" for job, line in commands.items()))
    for job in commands:
        now, then = (outcome(f"{each}/{job}") for each in ("now", "then"))
        assert now[0] == then[0] and now[1].splitlines()[1:] == then[1].splitlines()[1:], job
        # The first step's further values are added as later ones are: see CHANGELOG.md.
        assert rows(f"now/{job}")[0] == pytest.approx(rows(f"then/{job}")[0], rel=1e-6)


def test_every_strategy_resumes_a_run_of_the_release(release):
    script, today = f"tests.release.program {','.join(program.MODES)}", ROOT / "src"
    run_all(release, 3, f"{script} then 11", f"{script} mixed 4")
    run_all(today, 3, f"{script} mixed 11")
    assert outcome("mixed/exact") == outcome("then/exact")
    for mode in program.MODES:
        assert_close([torch.load(f"mixed/{mode}/model.pt")], torch.load(f"then/{mode}/model.pt"))


def test_the_code_of_the_releases_manual_still_runs(release):
    pages = [page for page in release.parent.glob("docs/**/*.md") if page.name != "format.md"]
    codes = [code for page in pages if (code := "\n".join(blocks(page, "python")))]
    assert len(codes) >= 8
    for number, code in enumerate(codes):
        os.mkdir(folder := Path(f"page{number}").absolute())
        with chdir(folder):
            if "instep.launch(" in code:
                exec(code, {"__name__": "page"})
            else:
                instep.launch(lambda code=code: exec(GIVEN + SET_UP + code, {"__name__": "page"}))
