"""Run folders that release 4b6566c wrote, resumed by today's code. Never regenerate them.

`stopped` is `tests.release.program` on two workers after 4 steps, and `unbroken` has the release's
result after 11.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import instep
from instep.report import page
from tests.processes import rows, summary
from tests.reference import assert_close
from tests.release import program

FIXTURES = Path(__file__).parents[1] / "fixtures" / "4b6566c"


@pytest.mark.parametrize(
    ("mode", "workers"), [*((mode, 2) for mode in program.MODES), ("exact", 3)]
)
def test_a_released_run_resumes_to_the_releases_own_result(mode, workers, capfd):
    shutil.copytree(FIXTURES / mode / "stopped", "run")
    instep.launch(program.train, mode, "run", 11, workers=workers)
    assert "resuming at step 4 " in capfd.readouterr().err
    unbroken = FIXTURES / mode / "unbroken"
    assert_close([torch.load("run/model.pt")], torch.load(unbroken / "model.pt"))
    for found, row in zip(rows("run"), rows(unbroken), strict=True):
        assert found.keys() == row.keys()
        # Outside exact mode that release's evaluation drew for each worker's share.
        kept = [key for key in row if mode == "exact" or not key.startswith("eval/")]
        assert [found[key] for key in kept] == pytest.approx([row[key] for key in kept], abs=1e-9)
    assert summary("run")["samples"] == 99


def structure(value):
    if isinstance(value, dict):
        return {key: structure(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [structure(item) for item in value]
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else type(value)


def assert_has(today, released, path=()):
    """A dict may have gained keys, which the release passes over."""
    if isinstance(released, dict):
        for key in released:
            assert_has(today[key], released[key], (*path, key))
    elif isinstance(released, list):
        for index, pair in enumerate(zip(today, released, strict=True)):
            assert_has(*pair, (*path, index))
    else:
        assert today == released, path


def structure_of(folder):
    files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("[!.]*.*")}
    files = {name: path for name, path in files.items() if not name.startswith("checkpoints/")}
    readers = {".pt": torch.load, ".json": lambda path: json.loads(path.read_text())}
    return {
        name: structure(readers[path.suffix](path)) if path.suffix in readers else None
        for name, path in files.items()
    }


@pytest.mark.parametrize("mode", program.MODES)
def test_todays_run_folder_has_the_releases_files_and_keys(mode):
    instep.launch(program.train, mode, "run", 4)
    assert_has(structure_of("run"), structure_of(FIXTURES / mode / "stopped"))


def test_a_released_run_has_a_report():
    shutil.copytree(FIXTURES / "diloco" / "stopped", "run")
    assert summary("run")["fingerprint"][:16] in Path(page.write(["run"])).read_text()


def test_a_released_checkpoint_can_be_listed_exported_forked_and_gone_back_to():
    shutil.copytree(FIXTURES / "exact" / "stopped", "run")
    run, unbroken = instep.SavedRun("run"), torch.load(FIXTURES / "exact/unbroken/model.pt")
    assert [(each.steps, each.workers) for each in run.checkpoints()] == [(4, 2)]
    run.export("exported.pt")
    assert_close([torch.load("exported.pt")], torch.load("run/model.pt"), tolerance=0)
    run.fork("forked")
    instep.launch(program.train, "exact", "run", 6)
    run.rewind(4)
    for folder in ("run", "forked"):
        instep.launch(program.train, "exact", folder, 11)
        assert_close([torch.load(f"{folder}/model.pt")], unbroken)
