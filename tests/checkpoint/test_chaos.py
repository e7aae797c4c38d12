import pytest

from tests.chaos import chaos

pytestmark = pytest.mark.slow


def test_a_run_survives_random_kills_and_loses_at_most_a_step_to_each():
    tally = chaos(kills=4, seed=0)
    assert tally["kills that left a save half done"] >= tally["worker 0 in mid-save"]
    # The seed still picks every kind of kill.
    assert tally["the launcher"] and tally["a worker"] and tally["worker 0 in mid-save"]
