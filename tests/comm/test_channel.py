import ctypes
import os
from types import SimpleNamespace

import pytest
import torch

from instep import MismatchError
from instep.comm.network import choose_address
from instep.parallel import tree
from tests.processes import error_on, on_all, on_hosts, slow
from tests.reference import tree_sum


def terms_of(world, leaves, length):
    """This worker's sums of random micro-batches, and the one process's sum of all."""
    values = torch.randn(leaves, length, generator=torch.Generator().manual_seed(length))
    nodes = tree.subtrees_by_worker(leaves, world.size)[world.rank]
    sums = [tree_sum(values[node.start : node.stop]) for node in nodes]
    return sums or [torch.zeros(length)], tree_sum(values)


def check_channel(world):
    channel, size = world.group.channel(), world.size
    for length in (1, 2, 1000, 70_001, 700_001):
        ramp = torch.arange(length, dtype=torch.float64)
        own = channel.zeros(length + 3, ramp.dtype, ramp.device)[3:]
        for _ in range(2):
            channel.start_sum(own.copy_(ramp * world.rank))
            channel.sum(other := ramp * (world.rank + 1))
            assert torch.equal(own, ramp * sum(range(size)))
            assert torch.equal(other, ramp * sum(range(size + 1)))
        for leaves in (1, size, 11):
            (first, *rest), expected = terms_of(world, leaves, length)
            first = channel.zeros(length, first.dtype, first.device).copy_(first)
            channel.sum(first, *rest, brackets=tree.brackets(leaves, size))
            assert torch.equal(first, expected)
        channel.all_gather(ramp + world.rank, gathered := ramp.new_empty(size * length))
        assert torch.equal(gathered, torch.cat([ramp + rank for rank in range(size)]))
    return channel.name


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.slow
def test_sums_and_gathers_of_any_length(workers, transport):
    assert on_all(workers, check_channel) == [transport] * workers


@pytest.mark.parametrize("hosts", ["aabb", "abaab", slow("aab"), slow("aabbcc")])
@pytest.mark.slow
def test_two_levels_keep_the_brackets(hosts):
    assert on_hosts(hosts, check_channel) == ["shared memory and gloo"] * len(hosts)


@pytest.mark.slow
def test_a_hosts_sum_is_in_the_order_of_its_workers_wherever_a_value_lies():
    def work(world):
        rows = torch.randn(5, 300_001, generator=torch.Generator().manual_seed(0))
        world.group.channel().sum(mine := rows[world.rank].clone())
        return torch.equal(mine, rows[0] + rows[1] + rows[2] + rows[3] + rows[4])

    assert on_all(5, work) == [True] * 5


def test_a_host_sends_what_one_worker_would_and_nothing_to_itself():
    def work(world):
        channel = world.group.channel()
        tensor, sent = channel.zeros(1 << 20, torch.float32, world.device), []
        links = world.group.transport.links["sums"]
        exchange = links.exchange
        links.exchange = lambda sends, *rest: (sent.extend(sends), exchange(sends, *rest))
        channel.sum(tensor)
        return {rank for rank, _ in sent}, sum(each.nbytes for _, each in sent)

    half = 2 << 20
    assert on_hosts("aabb", work) == [({2}, half), ({3}, half), ({0}, half), ({1}, half)]


def test_workers_that_add_different_tensors_are_told_so():
    def work(world):
        world.group.channel().sum(torch.ones(3 + world.rank))

    assert "exchanging different tensors" in error_on(2, work, kind=MismatchError)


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
        channel = world.group.channel()
        channel.sum(tensor := torch.ones(3))
        return channel.name, tensor.tolist()

    assert on_all(2, work) == [(expected, [2, 2, 2])] * 2


def test_another_hosts_address_is_one_on_our_network_and_not_our_own():
    bridge = "172.17.0.1/255.255.0.0"
    theirs = [bridge, "192.0.2.9/255.255.255.0", "198.51.100.1/255.255.255.0"]
    assert choose_address(theirs, [bridge, "198.51.100.2/255.255.255.0"]) == "198.51.100.1"
    assert choose_address(theirs, [bridge]) == "192.0.2.9"
    assert choose_address(theirs, theirs) == "127.0.0.1"
