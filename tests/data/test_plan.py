from hypothesis import given
from hypothesis import strategies as st

from instep.data import plan

sizes, workers = st.integers(1, 400), st.integers(1, 12)
micro_batches = st.none() | st.integers(1, 70)


@given(
    sizes,
    st.integers(1, 90),
    micro_batches,
    workers,
    st.booleans(),
    st.integers(1, 2),
    st.booleans(),
)
def test_each_sample_goes_to_one_worker_once(samples, batch, micro, size, drop, least, rotates):
    seen = []
    for step in range(plan.steps_in_epoch(samples, batch, drop)):
        rows = range(samples)[step * batch : (step + 1) * batch]
        splitters = [plan.Splitter(micro, size, rank, least, rotates) for rank in range(size)]
        local = [split(step, rows.start, rows) for split in splitters]
        parts = sorted(each for batch in local for each in batch.micro_batches)
        assert [each.number for each in parts] == list(range(local[0].global_micro_batches))
        assert all(0 < each.samples == len(each.data) <= (micro or batch) for each in parts)
        assert all(each.position == each.data[0] for each in parts)
        seen += [row for each in parts for row in each.data]
    assert seen == list(range(samples - samples % batch if drop else samples))


@given(sizes, st.integers(1, 70), workers)
def test_with_a_micro_batch_the_cut_ignores_the_workers(samples, micro, size):
    assert plan.cut(samples, micro, size, min_samples=2) == plan.cut(samples, micro, 1)


@given(sizes, micro_batches, workers)
def test_the_split_is_even_and_any_idle_workers_come_last(samples, micro, size):
    local = [plan.Splitter(micro, size, rank)(0, 0, range(samples)) for rank in range(size)]
    counts = [len(batch.micro_batches) for batch in local]
    assert counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1


@given(st.integers(2, 400), st.none() | st.integers(3, 70), workers)
def test_no_sample_is_left_alone_where_that_can_be_avoided(samples, micro, size):
    assert min(map(len, plan.cut(samples, micro, size, min_samples=2))) >= 2
