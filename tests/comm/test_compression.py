import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep.comm.collectives.compression import Compressor, decode, encode
from tests.processes import on_all

pytestmark = pytest.mark.warm


@given(st.integers(0, 1000), st.sampled_from([0.0, 1e-20, 1.0, 1e20]))
def test_int8_is_off_by_at_most_half_a_level(length, scale):
    values = torch.randn(length, generator=torch.Generator().manual_seed(length)) * scale
    error = decode(encode(values, "int8"), "int8", length) - values
    assert (error.abs() <= 1.001 * max(values.abs().tolist(), default=0) / 254).all()


@pytest.mark.parametrize("kind", ["bf16", "int8"])
def test_what_rounding_drops_is_owed_and_not_lost(kind):
    def values(rank):
        return torch.logspace(-4, 0, 301) * (rank + 1)

    def work(world):
        compressor = Compressor(kind, world.group.network_channel(), values(0))
        total = torch.zeros(301, dtype=torch.float64)
        for _ in range(50):
            compressor.sum(tensor := values(world.rank))
            total += tensor
        return total, compressor.residual

    results = on_all(3, work)
    assert all(torch.equal(total, results[0][0]) for total, _ in results)
    owed = sum(residual for _, residual in results)
    assert owed.abs().max() > 1e-4
    torch.testing.assert_close(results[0][0] + owed, 50 * 6 * values(0).double(), atol=3e-5, rtol=0)
