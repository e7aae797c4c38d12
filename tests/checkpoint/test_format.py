"""Run folders that earlier releases wrote still resume. Never regenerate one that is committed.

To add one for a new format:  python -m tests.checkpoint.test_format
"""

import shutil
from pathlib import Path

import pytest
import torch

import instep
from instep.checkpoint.manifest import FORMAT
from tests.processes import on_all, rows
from tests.reference import adamw, assert_close, cross_entropy, mlp, points

FIXTURES = Path(__file__).parents[1] / "fixtures"
STRATEGIES = {"allreduce": instep.AllReduce(), "diloco": instep.DiLoCo(3)}


def training(world, folder, strategy, steps):
    model, tally = mlp(), {"steps": 0}
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := adamw(model), 2, 0.8)
    loader = instep.Loader(points(18), 6, micro_batch=2, shuffle=True)
    state = {"scheduler": scheduler, "tally": tally}
    trainer = instep.Trainer(
        world,
        model,
        optimizer,
        cross_entropy,
        loader,
        sync=STRATEGIES[strategy],
        state=state,
        run_dir=folder,
    )
    for epoch in trainer.epochs(3, steps=steps):
        for batch in epoch:
            trainer.step(batch)
            scheduler.step()
            tally["steps"] += 1
    assert tally["steps"] == steps
    return model.state_dict()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.slow
def test_a_stored_run_resumes(version, strategy, capfd):
    shutil.copytree(FIXTURES / f"format-{version}-{strategy}", "run")
    resumed = on_all(2, training, "run", strategy, 9)
    assert "resuming at step 4" in capfd.readouterr().err
    assert_close(resumed, on_all(2, training, "whole", strategy, 9)[0])
    assert rows("run") == [pytest.approx(row) for row in rows("whole")]


if __name__ == "__main__":
    for name in STRATEGIES:
        on_all(2, training, FIXTURES / f"format-{FORMAT}-{name}", name, 4)
