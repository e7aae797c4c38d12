from instep.comm.watchdog.diagnosis import Call, WorkerStatus, diagnose


def worker(rank, ordinal, name="", unchanged=0, unheard=0, **more):
    return WorkerStatus(rank, "h", Call(ordinal, name, **more), f"t.py:{rank}", unchanged, unheard)


def test_the_warning_comes_after_30_s_and_the_end_at_the_timeout():
    def after(seconds):
        return diagnose([worker(0, 5, "step", seconds), worker(1, 4, "", seconds)], timeout=600)

    assert after(29) is None
    assert not after(30).fatal and not after(599).fatal and after(600).fatal
    assert after(30).text.startswith("worker 1 on h is stuck or slow at t.py:1.")


def test_a_wait_with_no_time_limit_says_so():
    def warning(unlimited):
        return diagnose(
            [worker(0, 4, "", 30), worker(1, 5, "x", 30, unlimited=unlimited)], 600
        ).text

    assert "no time limit" in warning(True) and "no time limit" not in warning(False)


def test_a_stale_report_of_an_earlier_call_is_no_mismatch():
    assert diagnose([worker(0, 5, "evaluate", 2), worker(1, 4, "step", 2)], 600) is None
    assert (
        diagnose([worker(0, 5, "evaluate", 2), worker(1, 5, "agreeing", 2, shared=False)], 600)
        is None
    )
    assert diagnose([worker(0, 5, "evaluate", 2), worker(1, 5, "step", 2)], 600).fatal


def test_workers_that_are_all_busy_are_left_alone():
    assert diagnose([worker(0, 5, "", 9999), worker(1, 5, "", 9999)], 600) is None


def test_an_exchange_that_never_ends_blames_the_link():
    assert "check the link" in diagnose([worker(r, 5, "step", 600) for r in (0, 1)], 600).text


def test_a_job_that_was_suspended_as_a_whole_does_not_time_out():
    workers = [worker(0, 5, "step"), worker(1, 4)]
    for each in workers:
        each.age(86_400)
    assert diagnose(workers, 600) is None
