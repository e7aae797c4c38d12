import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.jobs.test_jobs import job
from tests.processes import rows


def test_tensorboard_has_each_steps_loss_once_over_a_resume():
    job("toy", 2, steps=5, tensorboard=True)
    job("toy", 1, steps=12, tensorboard=True)
    events = EventAccumulator("run/tensorboard").Reload()
    log = rows("run")
    assert [each.step for each in events.Scalars("loss")] == list(range(1, 13))
    assert [each.value for each in events.Scalars("loss")] == pytest.approx(
        [r["loss"] for r in log]
    )
    assert events.Scalars("eval/loss")[-1].value == pytest.approx(log[-1]["eval/loss"])
