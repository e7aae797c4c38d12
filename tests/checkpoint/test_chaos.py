from tests.chaos import chaos


def test_a_run_survives_random_kills():
    tally = chaos(kills=4, seed=0)
    assert tally["the launcher"] and tally["a worker"] and tally["worker 0 in mid-save"]
