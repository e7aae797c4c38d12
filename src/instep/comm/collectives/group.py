"""Workers that act together: checked exchanges of objects, and channels for tensors."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from operator import add, or_
from typing import Any, TypeVar

import torch

from instep.comm.collectives.channel import Channel, LocalChannel
from instep.comm.collectives.network_channel import NetworkChannel
from instep.comm.collectives.objects import Messenger, pickled
from instep.comm.collectives.transport import Transport
from instep.comm.secret import Secret
from instep.comm.watchdog.calls import Calls
from instep.comm.watchdog.diagnosis import different_calls
from instep.device import CPU
from instep.errors import MismatchError
from instep.tracebacks import user_line

T = TypeVar("T")
#: Joins the values of earlier and of later members. It must not raise.
Merge = Callable[[T, T], T]


class Group:
    """This worker's part of a partition of the job. Every member must make the same calls.

    An exchange of objects goes up a tree and down again, so a member sends a few messages however
    many there are. It raises on all members if they do not all give the same `call`.
    """

    def __init__(self, transport: Transport, partition: Sequence[Sequence[int]]) -> None:
        self.transport, self.calls = transport, transport.calls
        self.partition = tuple(tuple(part) for part in partition)
        self.members = next(part for part in self.partition if transport.rank in part)
        self.size, self.index = len(self.members), self.members.index(transport.rank)
        #: Every worker of the job is a group of one, so there is nobody to wait for.
        self.singleton = all(len(part) == 1 for part in self.partition)
        if not self.singleton:
            links, secret = transport.links["main"], transport.secret or Secret(b"")
            self._messenger = Messenger(links, self.members, self.index, secret)

    def call(self, name: str) -> AbstractContextManager[None]:
        """Mark a block in which this worker waits for the other members."""
        return nullcontext() if self.singleton else self.calls(name)

    def combine(
        self,
        call: str,
        value: T,
        merge: Merge[T],
        unlimited: bool = False,
        finish: Callable[[T], Any] = lambda merged: merged,
    ) -> Any:
        """All members' values, merged. The first applies `finish` before it tells the rest."""
        if self.singleton:
            return finish(value)
        with self._exchanging(call, unlimited):
            return self._combine(call, value, merge, finish)

    def _combine(self, call: str, value: T, merge: Merge[T], finish: Callable[[T], Any]) -> Any:
        merged, _, agree = self._up(call, value, merge)
        data = None if self.index else pickled((agree, agree and finish(merged)))
        return self._checked(call, *self.transport.loads(self._messenger.spread(data, 0)))

    def gather(self, call: str, value: Any = None, unlimited: bool = False) -> list[Any]:
        """Every member's value, in order. A None takes no room."""
        if self.singleton:
            return [value]
        return self._listed(self.combine(call, self._entry(value), or_, unlimited))

    def through_first(
        self, call: str, value: Any, answer: Callable[[list[Any]], Sequence[Any] | None]
    ) -> Any:
        """The first member alone gets all values, and may give each member an answer."""
        if self.singleton:
            return (answer([value]) or [None])[0]
        with self._exchanging(call):
            values, _, agree = self._up(call, self._entry(value), or_)
            answers = answer(self._listed(values)) or () if agree and not self.index else ()

            def of_branch(theirs: list[Any], branch: range) -> list[Any]:
                return theirs[branch.start - self.index : branch.stop - self.index]

            return next(iter(self._down(call, agree, list(answers), of_branch)), None)

    def scan(self, call: str, numbers: Sequence[int]) -> tuple[list[int], list[int]]:
        """The sums of the earlier members' numbers, and of all members'."""

        def added(a: Sequence[int], b: Sequence[int]) -> list[int]:
            return list(map(add, a, b))

        if self.singleton:
            return [0] * len(numbers), list(numbers)
        with self._exchanging(call):
            total, parts, agree = self._up(call, list(numbers), added)

            def of_branch(sums: Any, branch: range) -> Any:
                earlier = parts[: 1 + self._messenger.node.branches.index(branch)]
                return reduce(added, earlier, sums[0]), sums[1]

            return self._down(call, agree, ([0] * len(numbers), total), of_branch)

    def broadcast(self, call: str, value: Any, source: int = 0) -> Any:
        """Member `source`'s value, which may be large."""
        if self.singleton:
            return value
        with self.calls(call):
            data = pickled(value) if self.index == source else None
            self.gather(call)
            data = self._messenger.spread(data, source)
        return value if self.index == source else self.transport.loads(data)

    def first_two(self, call: str, value: Any) -> dict[int, Any]:
        """By rank: the first member's value, and the first other one that is not equal to it."""

        def merge(earlier: dict[int, Any], later: dict[int, Any]) -> dict[int, Any]:
            first = next(iter(earlier.values()))
            others = [(rank, each) for rank, each in later.items() if each != first]
            return earlier | dict(others[: 2 - len(earlier)])

        return self.combine(call, {self.transport.rank: value}, merge)

    def differing(self, call: str, values: Mapping[str, Any]) -> list[str]:
        """The first member's names for which another member has another value."""

        def merge(earlier: Any, later: Any) -> Any:
            names = {k for k, value in earlier[0].items() if later[0].get(k, value) != value}
            return earlier[0], earlier[1] | later[1] | names

        def finish(merged: Any) -> list[str]:
            return [name for name in merged[0] if name in merged[1]]

        return self.combine(call, (dict(values), set()), merge, finish=finish)

    def require_same(self, call: str, facts: Mapping[str, Any]) -> None:
        require_same(self.first_two(call, dict(facts)))

    def combine_within_pass(self, call: str, value: T, merge: Merge[T]) -> T:
        """`combine`, in the middle of a pass that other workers of the job may have left."""
        if self.singleton:
            return value
        with self.calls(call, shared=False):
            return self._combine(call, value, merge, lambda merged: merged)

    @contextmanager
    def _exchanging(self, call: str, unlimited: bool = False) -> Iterator[None]:
        with self.calls(call, unlimited):
            if self.transport.before_call:
                self.transport.before_call()
            yield

    def _up(self, call: str, value: T, merge: Merge[T]) -> tuple[T, list[T], bool]:
        """This member's branch: its merged value, its parts, and whether all made this call."""
        node = self._messenger.node
        below = list(map(self.transport.loads, self._messenger.receive(node.children)))
        agree = all(theirs == call for theirs, _ in below)
        parts = [value, *(each for _, each in below)]
        merged = reduce(merge, parts) if agree else value
        if node.parent is not None:
            self._messenger.send({node.parent: pickled((call if agree else None, merged))})
        return merged, parts, agree

    def _down(self, call: str, agree: bool, value: T, of_branch: Callable[[T, range], T]) -> T:
        """The first member gives `agree` and `value`, and each passes on a part of what it gets."""
        node = self._messenger.node
        if node.parent is not None:
            agree, value = self.transport.loads(self._messenger.receive([node.parent])[0])
        parts = {each.start: (agree, agree and of_branch(value, each)) for each in node.branches}
        self._messenger.send({child: pickled(part) for child, part in parts.items()})
        return self._checked(call, agree, value)

    def _checked(self, call: str, agree: bool, value: T) -> T:
        if not agree:
            mine = self.transport.rank, call, user_line(sys._getframe()), 1
            raise MismatchError(self.combine("", [mine], add, finish=different_calls))
        return value

    def _entry(self, value: Any) -> dict[int, bytes]:
        """Pickled, so that the members that pass it on need not load it."""
        return {} if value is None else {self.index: pickled(value).tobytes()}

    def _listed(self, entries: dict[int, bytes]) -> list[Any]:
        loads = self.transport.loads
        return [loads(entries.pop(i)) if i in entries else None for i in range(self.size)]

    def among(self, ranks: Sequence[int]) -> "Group":
        """For the members with these ranks, while the others do nothing with it."""
        mine = self.transport.rank
        return Group(self.transport, [ranks if mine in ranks else [mine]])

    def for_background(self) -> "Group":
        """The same workers, for the thread that writes checkpoints. The watchdog sees no call."""
        links = {"main": self.transport.links["checkpoints"]} if self.transport.links else {}
        alone = partial(replace, calls=Calls(), channels={}, before_call=None)
        return Group(alone(self.transport, links=links), self.partition)

    def channel(self) -> Channel:
        """The fastest for tensors on this worker's device. Every worker of the job must ask."""
        return self._channel(self.transport.device)

    def host_channel(self) -> Channel:
        """For tensors on the CPU, also where the workers' own are on a GPU."""
        return self._channel(CPU)

    def network_channel(self) -> NetworkChannel:
        channel = self.transport.channel(self, self.transport.device, over_network=True)
        assert isinstance(channel, NetworkChannel)
        return channel

    def _channel(self, device: torch.device) -> Channel:
        return LocalChannel() if self.singleton else self.transport.channel(self, device, False)


def require_same(facts: Mapping[int, Mapping[str, Any]]) -> None:
    """Raise an error that names the first fact in which a worker differs from the lowest rank."""
    lowest = min(facts)
    for rank, theirs in facts.items():
        if found := first_difference(facts[lowest], theirs):
            name, first, other = found
            raise MismatchError(
                f"The workers differ in {name}: {first} on worker {lowest}, but {other} on "
                f"worker {rank}. Give every worker the same; instep does the splitting."
            )


def first_difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    for name in {**a, **b}:
        if a.get(name, "none") != b.get(name, "none"):
            return name, a.get(name, "none"), b.get(name, "none")
    return None
