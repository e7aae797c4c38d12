import ctypes
import os
from types import SimpleNamespace

import pytest
import torch

from instep.comm.network import choose_address
from tests.processes import on_all


@pytest.mark.parametrize("workers", [2, 3])
def test_sums_and_reductions_of_any_length(workers, transport):
    counts = [2, 1, 3][:workers]

    def weighted(parts, out):
        out.copy_(sum(part * (place + 1) for place, part in enumerate(parts)))

    def work(world):
        channel = world.group.channel("test")
        for length in (1, 2, 1000, 70_001, 700_001):
            ramp = torch.arange(length, dtype=torch.float64)
            for _ in range(3):
                channel.start_sum(tensor := ramp * (world.rank + 1))
                channel.wait()
                assert torch.equal(tensor, ramp * sum(range(1, workers + 1)))
            first = sum(counts[: world.rank])
            tensors = [ramp + first + index for index in range(counts[world.rank])]
            channel.reduce_with(tensors, counts, weighted)
            assert torch.equal(tensors[0], sum((ramp + i) * (i + 1) for i in range(sum(counts))))
        return True

    assert on_all(workers, work) == [True] * workers


def refuse(*_):
    raise PermissionError


def c_library(**functions):
    return lambda: setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**functions))


@pytest.mark.parametrize(
    ("hamper", "expected"),
    [
        (lambda: vars(os).pop("memfd_create", None), "shared memory"),
        (lambda: setattr(os, "posix_fallocate", refuse), "gloo"),
        (c_library(memfd_create=lambda *_: -1, fflush=bool), "gloo"),
        (c_library(fflush=bool), "gloo"),
    ],
    ids=["conda's Python", "no room", "a sandbox", "an old C library"],
)
def test_gloo_serves_only_where_shared_memory_cannot_be_had(hamper, expected):
    def work(world):
        hamper()
        channel = world.group.channel("test")
        channel.start_sum(tensor := torch.ones(3))
        channel.wait()
        return channel.name, tensor.tolist()

    assert on_all(2, work) == [(expected, [2, 2, 2])] * 2


def test_another_hosts_address_is_one_on_our_network_and_not_our_own():
    bridge = "172.17.0.1/255.255.0.0"
    theirs = [bridge, "192.0.2.9/255.255.255.0", "198.51.100.1/255.255.255.0"]
    assert choose_address(theirs, [bridge, "198.51.100.2/255.255.255.0"]) == "198.51.100.1"
    assert choose_address(theirs, [bridge]) == "192.0.2.9"
    assert choose_address(theirs, theirs) == "127.0.0.1"
