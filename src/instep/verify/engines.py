"""For a script with no `instep.Trainer`: an `Engine` that records the weights before each step."""

from typing import Any

from instep.engine.engine import Engine
from instep.parallel.sync import AllReduce
from instep.tensors import checksums
from instep.tracebacks import current_line
from instep.verify.records import Enough, Moment, Orders, Record


class RecordingEngine(Engine):
    orders: Orders
    record = Record(has_a_loop_of_its_own=True)

    def __init__(self, world: Any, *arguments: Any, **options: Any) -> None:
        if (sync := options.get("sync", AllReduce())) == AllReduce():
            world.exact = True
        else:
            self.record.depends_on_workers = f"{sync!r} makes their number part of the algorithm"
        options |= {"compile": False, "capture": False}
        super().__init__(world, *arguments, **options)

    def backward(self, *arguments: Any, **options: Any) -> Any:
        self._note_moment()
        return super().backward(*arguments, **options)

    def open_pass(self, *arguments: Any, **options: Any) -> Any:
        self._note_moment()
        return super().open_pass(*arguments, **options)

    def _note_moment(self) -> None:
        self.record.loss_line = current_line()
        self.record.moments.setdefault(self.steps, Moment(checksums.of_model(self.model), [], {}))
        if len(self.record.moments) > self.orders.steps:
            raise Enough
