"""The gathers and reductions of sharded passes, for workers that need not do the same work.

Every worker must join each of them, yet one may have fewer micro-batches, skip a layer, generate
fewer tokens or fail. So before each, all say what they need next. The earliest need is met, with
the shards of all, and the others ask again. A worker with nothing left keeps serving until none has
a need. No pass is run for nothing, and the user's function is never called an extra time.

Each worker also says which gathers followed that need the last time. Where all say the same, they
make those without asking, and one that turns out not to need them serves them.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import nn

from instep import device
from instep.comm.collectives.group import Group
from instep.errors import MismatchError
from instep.tensors import shards

_GATHER, _REDUCE, _NOTHING = range(3)
_LAST = 2**62


class Unit(Protocol):
    """What the exchange needs of a module that is gathered as a whole."""

    name: str
    number: int
    module: Any

    def all_gather(
        self, mine: torch.Tensor | None = None, out: torch.Tensor | None = None
    ) -> None: ...

    def release(self, failed: bool) -> None: ...


class _Need(NamedTuple):
    """The least is met first, so a worker that is ahead waits, and later needs are shared again."""

    wave: int
    place: int
    kind: int
    unit: int
    micro_batch: int = 0
    #: A hash of the gathers that the worker expects to need next.
    expects: int = 0


_DONE = _Need(_LAST, 0, _NOTHING, 0)

#: Takes a unit, each sending worker's micro-batch by rank, the earliest wave that any worker is
#: still in, and this worker's gradients if it sends.
Reduce = Callable[[Any, Mapping[int, int], int, Any], None]


class Exchange:
    """A job has one, for all its sharded models, since a pass may run several of them."""

    def __init__(self, group: Group) -> None:
        self._group, self._needs = group, group.host_channel()
        self._units: WeakValueDictionary[int, Unit] = WeakValueDictionary()
        self._numbers = count()
        self.is_open = self.gathers_in_bf16 = self.may_expect = False
        #: By a need's place and kind, the gather that followed it the last time, if one did.
        self._follows: dict[tuple[int, int], _Need] = {}
        self._last = _DONE
        #: The units that all workers have agreed to gather next.
        self._agreed: deque[Unit] = deque()
        #: How many micro-batches this worker has finished, and whether it is in a backward pass.
        self.wave, self.is_backward = 0, False

    def add(self, unit: Unit) -> int:
        self._units[number := next(self._numbers)] = unit
        return number

    def open(
        self, roots: Sequence[Unit], reduce: Reduce | None = None, in_bf16: bool = False
    ) -> None:
        """Every worker must call it. Until `close`, what is in no other unit stays gathered."""
        if self.is_open:  # The last passes were interrupted.
            self.reset(failed=True)
        # A worker that has called the model on its own is in another call, and is named here.
        self._group.gather("the passes of a sharded model")
        self.is_open, self.wave, self.is_backward, self._reduce = True, 0, False, reduce
        self.gathers_in_bf16 = in_bf16
        # A worker serves reductions from within its gathers, which FSDP2 puts on another stream.
        self._on_compute_stream = device.on_current_stream(self._group.transport.device)
        self._group.transport.before_call = self.serve_until_all_are_done
        for root in roots:
            root.module.unshard()

    def close(self, failed: bool = False) -> None:
        """Every worker must call it."""
        self.serve_until_all_are_done()
        self.reset(failed)

    def reset(self, failed: bool) -> None:
        """Local, so it also serves for an exception that the other workers are not told of."""
        self.is_open, self._reduce, self._group.transport.before_call = False, None, None
        self.gathers_in_bf16, self._last = False, _DONE
        self._agreed.clear()
        for unit in list(self._units.values()):
            unit.release(failed)

    def gather(self, unit: Unit, mine: torch.Tensor, out: torch.Tensor) -> None:
        if self.is_open:
            self._until_met(self._need(_GATHER, unit), (mine, out))
            return
        # The script has called the model itself, which works if every worker does so alike.
        call = "a call of the sharded model"
        with self._group.call(call):
            if len(self._group.first_two(call, unit.number)) > 1:
                raise MismatchError(
                    "The workers run different parts of a sharded model. Outside trainer.step, "
                    "evaluate and predict, every worker must call it with the same input."
                )
            unit.all_gather(mine, out)

    def reduce(self, unit: Unit, micro_batch: int, gradients: Any) -> None:
        self._until_met(self._need(_REDUCE, unit)._replace(micro_batch=micro_batch), gradients)

    def serve_until_all_are_done(self) -> None:
        self._until_met(_DONE, None)

    def _need(self, kind: int, unit: Unit) -> _Need:
        place = _LAST - unit.number if self.is_backward else unit.number
        return _Need(self.wave, place, kind, unit.number)

    def _expected_after(self, need: _Need) -> list[Unit]:
        """Places only rise within it, so a wrong guess wastes at most one pass's gathers."""
        last, self._last = self._last, need
        self._follows.pop((last.place, last.kind), None)
        if need.kind == _GATHER and need.wave == last.wave and need.place > last.place:
            self._follows[last.place, last.kind] = need
        expected = []
        while self.may_expect and not self._agreed:
            need = self._follows.get((need.place, need.kind), _DONE)
            if need is _DONE or (unit := self._units.get(need.unit)) is None:
                break
            expected.append(unit)
        return expected

    def _until_met(self, mine: _Need, payload: Any) -> None:
        expected, is_met = self._expected_after(mine), False
        mine = mine._replace(expects=hash(tuple(each.number for each in expected)))
        while not is_met:
            with self._group.calls("a sharded pass", shared=False), torch.no_grad():
                if self._agreed:
                    unit = self._agreed.popleft()
                    is_met = (mine.kind, mine.unit) == (_GATHER, unit.number)
                    unit.all_gather(*(payload if is_met else ()))
                else:
                    is_met = self._meet_the_first(mine, payload, expected)

    def _meet_the_first(self, mine: _Need, payload: Any, expected: list[Unit]) -> bool:
        """True if that was this worker's need, or if no worker has any."""
        told = torch.tensor(mine, device="cpu")
        heard = told.new_empty(self._group.size, len(mine))
        self._needs.all_gather(told, heard.view(-1))
        needs = list(map(_Need._make, heard.tolist()))
        if (first := min(needs)).kind == _NOTHING:
            return True
        asking = {
            rank: each.micro_batch
            for rank, each in enumerate(needs)
            if (each.kind, each.unit) == (first.kind, first.unit)
        }
        if len(asking) == len(needs) and all(each.expects == mine.expects for each in needs):
            self._agreed.extend(expected)
        unit, is_mine = self._units[first.unit], self._group.index in asking
        if first.kind == _GATHER:
            unit.all_gather(*(payload if is_mine else ()))
        else:
            assert self._reduce is not None
            with self._on_compute_stream():
                self._reduce(unit, asking, first.wave, payload if is_mine else None)
        return is_mine


#: The job's, once a model has been sharded.
exchanges: list[Exchange] = []


@contextmanager
def forward_passes(model: nn.Module) -> Iterator[None]:
    """Every worker must enter the block, and may run the model as often as it likes there."""
    if not exchanges or exchanges[0].is_open:
        yield
        return
    exchanges[0].open(shards.roots_in(model))
    try:
        yield
    except BaseException:
        exchanges[0].reset(failed=True)
        raise
    # Not `failed`, but an exception that was caught inside leaves the same traces.
    exchanges[0].close(failed=True)
