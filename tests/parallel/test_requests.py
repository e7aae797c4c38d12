from datetime import timedelta

from instep.trainer.requests import SaveSchedule


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def seconds_until_due(schedule, clock):
    began = clock.now
    while not schedule.is_due_by_time():
        clock.now += 1
    return clock.now - began


def test_by_default_a_minute_or_as_long_as_keeps_saving_under_two_percent():
    schedule = SaveSchedule(None, clock := Clock())
    assert seconds_until_due(schedule, clock) == 60
    schedule.saved(7, seconds_taken=10)
    assert seconds_until_due(schedule, clock) == 600
    schedule.saved(9, seconds_taken=0.1)
    assert seconds_until_due(schedule, clock) == 60


def test_a_time_that_was_given_does_not_adapt():
    schedule = SaveSchedule(timedelta(seconds=5), clock := Clock())
    schedule.saved(7, seconds_taken=10)
    assert seconds_until_due(schedule, clock) == 5 and not schedule.is_due_at(14)


def test_steps_ignore_the_clock_and_save_no_step_twice():
    schedule = SaveSchedule(3, clock := Clock())
    clock.now += 10**6
    schedule.saved(6, seconds_taken=0)
    assert [step for step in range(6, 13) if schedule.is_due_at(step)] == [9, 12]
    assert not schedule.is_due_by_time()
