import shutil
from contextlib import nullcontext

import pytest

from tests import s3
from tests.chaos import FORMS, chaos

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.thinned(3)
def test_a_run_survives_random_kills_and_loses_at_most_two_steps_to_each(form):
    if form == "s3" and not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not installed")
    with s3.server() if form == "s3" else nullcontext():
        tally = chaos(kills=3, seed=21, form=form)
    assert tally["kills that left a save half done"] >= tally["worker 0 in mid-save"]
    # The seed still picks every kind of kill.
    assert tally["the launcher"] and tally["a worker"] and tally["worker 0 in mid-save"]
