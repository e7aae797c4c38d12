"""A large job on threads of one process: the real rendezvous, watchdogs, groups and sums.

Only the store and the links between workers are replaced, by ones that count. The watchdogs talk
over real loopback connections. A worker's memory and the time on a real network are not simulated.
"""

import os
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import asdict
from queue import SimpleQueue
from unittest import mock

import torch

from instep.comm import network
from instep.comm.collectives.group import Group
from instep.comm.collectives.network_channel import NetworkChannel
from instep.comm.collectives.queues import Postponed
from instep.comm.collectives.transport import Transport
from instep.comm.joining.job import host_names
from instep.comm.joining.master import Retry
from instep.comm.joining.placement import place
from instep.comm.joining.rendezvous import meet
from instep.comm.secret import Secret
from instep.comm.watchdog import relay
from instep.comm.watchdog.calls import Calls
from instep.parallel import tree
from instep.topology import hardware
from tests.reference import tree_sum

PER_HOST = 8


@contextmanager
def switching_only_at_waits():
    """A thread that waits for the GIL wakes at each switch interval to ask for it. With a thousand
    such threads and the usual 5 ms, the kernel can leave almost no time to the one that has it."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(10)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


class Store:
    """One worker's client of a dict."""

    def __init__(self, values, changed, tally):
        self._values, self._changed, self._tally = values, changed, tally

    def _count(self, values, kind="requests"):
        self._tally[kind] += 1
        self._tally["bytes"] += sum(map(len, values))

    def multi_set(self, keys, values):
        self._count([*keys, *values])
        with self._changed:
            self._values.update(zip(keys, map(os.fsencode, values), strict=True))
            self._changed.notify_all() if keys[0].startswith("watchdog") else None

    def set(self, key, value):
        self.multi_set([key], [value])

    def multi_get(self, keys):
        with self._changed:
            assert self._changed.wait_for(lambda: all(key in self._values for key in keys), 120)
        self._count([*keys, *(values := [self._values[key] for key in keys])])
        return values

    def get(self, key):
        return self.multi_get([key])[0]

    def check(self, keys):
        """A poll that finds nothing follows the time that the others take, and is counted apart."""
        found = all(key in self._values for key in keys)
        self._count(keys * found, "requests" if found else "polls")
        return found

    def append(self, key, value):
        self._count([key, value])
        with self._changed:
            self._values[key] = self._values.get(key, b"") + value.encode()

    def add(self, key, amount):
        self._count([key])
        with self._changed:
            self._values[key] = self._values.get(key, 0) + amount
            return self._values[key]


class Links:
    name = "threads"

    def __init__(self, rank, queues, tally):
        self._rank, self._queues, self._tally = rank, queues, tally

    def exchange(self, sends, receives, tag):
        tally = self._tally()
        for peer, tensor in sends:
            self._queues.setdefault((self._rank, peer, tag), SimpleQueue()).put(tensor.clone())
            tally.update({"messages": 1, "bytes": tensor.nbytes, peer: 1})
        for peer, tensor in receives:
            queue = self._queues.setdefault((peer, self._rank, tag), SimpleQueue())
            tensor.copy_(queue.get(timeout=120))
            tally.update({"received": tensor.nbytes, peer: 1})


class Worker:
    """It is also what its relay watches."""

    pace = None

    def __init__(self, rank, job):
        self.rank, self.job, self.calls, self.line = rank, job, Calls(), "train.py:20"
        #: For each stage, what this worker has asked of the store or sent.
        self.tallies = defaultdict(Counter)
        self.stage, self.warnings, self.ended = "joining", [], threading.Event()
        self.links = Links(rank, job.queues, lambda: self.tallies[self.stage])
        self.held, self.released = 0, None

    def join(self):
        store = self.store = Store(self.job.values, self.job.changed, self.tallies["joining"])
        host = f"node{self.rank // PER_HOST}"
        resources = hardware.Resources(host, host, host, list(range(64)), 32, [])
        info = {"resources": asdict(resources), "device": "cpu", "index": None}
        info |= {"address": network.LOOPBACK, "addresses": []}
        self.met = meet(
            store, self.rank, self.job.size, info, place, Retry(120, prints=False), Secret(b"a")
        )
        transport = Transport(self.rank, self.met.shared["hosts"], {"main": self.links})
        self.group = Group(transport, [range(self.job.size)])

    def watch(self, timeout):
        self.relay = relay.Relay(self.rank, host_names(self.met.shared), timeout, self)
        self.relay.start(self.store, network.LOOPBACK)

    def add(self, ranks, tensors, brackets=None):
        channel = NetworkChannel(ranks, self.rank, self.links, self.links, Postponed())
        channel.sum(*tensors, brackets=brackets)
        return tensors[0]

    def look(self):
        return self.calls.current, self.line, False

    def hold(self):
        return self.held

    def release(self, boundary, requests):
        self.released = boundary, requests

    def warn(self, text):
        self.warnings.append(text)

    def end(self, verdict, printer):
        self.verdict, self.printer = verdict, printer
        self.ended.set()


class Job:
    def __init__(self, size):
        assert hardware.allow_descriptors(3 * size + 256)
        self.size, self.values, self.changed, self.queues = size, {}, threading.Condition(), {}
        self.workers = [Worker(rank, self) for rank in range(size)]
        self.run("joining", Worker.join)

    @contextmanager
    def watched(self, timeout):
        """The watchdogs run within this block."""
        with switching_only_at_waits():
            try:
                self.run("", lambda worker: worker.watch(timeout))
                yield self
            finally:
                relays = [worker.relay for worker in self.workers if hasattr(worker, "relay")]
                for each in relays:
                    each._is_over = True
                for thread in threading.enumerate():
                    if thread.name == "instep-watchdog":
                        thread.join()
                for each in relays:
                    each.close_sockets()

    @switching_only_at_waits()
    def run(self, stage, work, workers=None):
        """Each worker's result of `work(worker)`."""
        results, errors, workers = {}, [], workers or self.workers

        go = threading.Event()

        def run_one(worker):
            worker.stage = stage
            go.wait()  # Or those that poll would hold up the start of the others.
            try:
                results[worker.rank] = work(worker)
            except Exception as error:
                errors.append(error)

        threads = [threading.Thread(target=run_one, args=[each], daemon=True) for each in workers]
        for thread in threads:
            thread.start()
        go.set()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        return [results[worker.rank] for worker in workers]

    def counts(self, stage):
        """Worker 0's, and the most of any other worker."""
        tallies = [
            {k: v for k, v in tally.items() if isinstance(k, str)}
            | {"peers": sum(isinstance(key, int) for key in tally)}
            for tally in (worker.tallies[stage] for worker in self.workers)
        ]
        names = {name for tally in tallies for name in tally}
        return Counter(tallies[0]), Counter(
            {n: max(t.get(n, 0) for t in tallies[1:]) for n in names}
        )

    def count_reports(self, seconds):
        """What the watchdogs send in that time, while the workers step."""
        owners = {}
        for worker in self.workers:
            node = worker.relay
            owners |= dict.fromkeys(filter(None, (node._above, *node._below)), worker)
        send = relay.Connection.send

        def counted(connection, **message):
            size = len(relay.json.dumps(message))
            owners[connection].tallies["watchdog"].update(
                {"messages": 1, "bytes": size, id(connection): 1}
            )
            send(connection, **message)

        with mock.patch.object(relay.Connection, "send", counted):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                for worker in self.workers:
                    with worker.calls("step"):
                        pass
                time.sleep(0.05)

    def stall(self, stuck):
        """All workers enter a step but that one."""
        for worker in self.workers:
            worker.line = "train.py:31" if worker.rank == stuck else "train.py:20"
            if worker.rank != stuck:
                worker.calls("step").__enter__()

    def exact_sum(self, stage, workers, leaves, length):
        """Whether the first `workers` get the tree's bits for that many micro-batches."""
        values = torch.randn(leaves, length, generator=torch.Generator().manual_seed(0))

        owned, brackets = tree.subtrees_by_worker(leaves, workers), tree.brackets(leaves, workers)

        def work(worker):
            mine = [tree_sum(values[node.start : node.stop]) for node in owned[worker.rank]]
            return worker.add(range(workers), mine or [torch.zeros(length)], brackets)

        expected = tree_sum(values)
        return all(torch.equal(r, expected) for r in self.run(stage, work, self.workers[:workers]))
