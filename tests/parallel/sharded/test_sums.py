import torch
from hypothesis import given
from hypothesis import strategies as st

from instep.parallel.sharded.sums import TreeSum
from tests.reference import tree_sum


@given(st.integers(1, 40), st.integers(1, 7), st.randoms(use_true_random=False))
def test_the_sum_has_the_trees_bits_however_the_micro_batches_arrive(count, workers, choose):
    generator = torch.Generator().manual_seed(count)
    gradients = torch.randn(count, 8, generator=generator) * 10 ** torch.arange(count)[
        :, None
    ].remainder(5)
    gradients[:, 0] = -0.0
    absent = {number for number in range(count) if choose.random() < 0.2}
    gradients[list(absent)] = 0
    summed, most_held = TreeSum(torch.full([8], torch.nan)), 0
    summed.begin(count)
    for first in range(0, count, workers):
        wave = [n for n in range(first, min(count, first + workers)) if n not in absent]
        choose.shuffle(wave)
        cut = choose.randint(0, len(wave))
        for arriving in filter(None, (wave[:cut], wave[cut:])):
            take = summed.expect(arriving, first)
            for start in (0, 4):
                take([gradients[number, start : start + 4] for number in arriving], start)
            most_held = max(most_held, len(summed._held))
    summed.end()
    expected = tree_sum(gradients)
    assert torch.equal(summed.total.view(torch.int32), expected.view(torch.int32))
    assert most_held <= count.bit_length() + workers
