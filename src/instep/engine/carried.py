"""State that rows carry from one step to the next, such as an LSTM's hidden state."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from instep.base.batches import Deal, MicroBatch
from instep.base.state import Restored, Snapshot
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError
from instep.tensors import nested
from instep.world import World

#: The epoch, the global batch's samples and the micro-batch's number.
Key = tuple[int, int, int]


#: The last gives the running micro-batch's dict.
_sources: list[Callable[[], dict[str, Any]]] = []


def carried() -> dict[str, Any]:
    """Within `loss_fn`, a dict that holds what this micro-batch left in it at the last step.

        state = instep.carried()
        outputs, state["hidden"] = model(inputs, state.get("hidden"))

    It follows the micro-batch to whichever worker runs it, and is kept in checkpoints. Its tensors
    are detached after each step. It is empty at an epoch's start, and when the batch's size
    changes. In an evaluation it is always empty. Local.
    """
    if not _sources:
        raise UsageError("instep.carried() belongs to a micro-batch. Call it within loss_fn.")
    return _sources[-1]()


@contextmanager
def nothing_carried() -> Iterator[None]:
    """Within the block, `carried()` gives an empty dict that is not kept."""
    _sources.append(dict)
    try:
        yield
    finally:
        _sources.pop()


class CarriedState(Hook):
    def __init__(self, world: World) -> None:
        #: Whether any worker's pass has called `carried()`.
        self._world, self.is_used = world, False
        self._kept: dict[Key, dict[str, Any]] = {}
        self._deal: Deal | None = None

    def begin(self, this: Pass) -> bool:
        self._pass, self._epoch, self._batch = this, this.id.epoch, this.batch
        this.carries = self.is_used
        has_moved, self._deal = self._deal != this.batch.deal, this.batch.deal
        if has_moved and self.is_used:  # After this pass each worker keeps only its own again.
            for theirs in self._world.group.gather("step", self._kept):
                self._kept = theirs | self._kept
        self._written: dict[Key, dict[str, Any]] = {}
        self._micro_batch: MicroBatch | None = None
        _sources.append(self._current)
        return True

    def before_forward(self, micro_batch: MicroBatch) -> None:
        self._micro_batch, self._is_fresh = micro_batch, True

    def _current(self) -> dict[str, Any]:
        if self._batch.cut not in ("micro_batch", "script"):
            raise UsageError(
                "instep.carried() needs micro-batches that do not depend on the number of "
                "workers. Give the Loader a micro_batch."
            )
        assert self._micro_batch is not None
        key = self._key(self._micro_batch)
        self.is_used = self._pass.carries = True
        if self._is_fresh:  # A copy, so that a pass that fails or is run again leaves no trace.
            self._written[key], self._is_fresh = self._copy(self._kept.get(key, {})), False
        return self._written[key]

    def end_micro_batches(self) -> Sequence[int]:
        _sources.pop()
        return ()

    def commit(self, applied: bool | torch.Tensor) -> None:
        if self._kept:
            mine = map(self._key, self._batch.micro_batches)
            self._kept = {key: self._kept[key] for key in mine if key in self._kept}
        for key, state in self._written.items():
            self._keep(key, self._copy(state), applied)
        self._written = {}

    def _keep(self, key: Key, state: dict[str, Any], applied: bool | torch.Tensor) -> None:
        if isinstance(applied, torch.Tensor):
            (new, shape), (old, before) = map(nested.flatten, (state, self._kept.get(key)))
            if shape == before and all(map(_are_alike, new, old)):  # The device can choose.
                for mine, earlier in zip(new, old, strict=True):
                    torch.where(applied, mine, earlier, out=mine)
                applied = True
        if applied:
            self._kept[key] = state

    def _key(self, micro_batch: MicroBatch) -> Key:
        return self._epoch, self._batch.global_samples, micro_batch.number

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        with _Detaching(self._world.device):
            return copy.deepcopy(state)

    def save(self, snapshot: Snapshot) -> None:
        if self.is_used:
            snapshot.shared["carries"] = True
        if self._kept:
            snapshot.own["carried"] = self._kept

    def select(self, restored: Restored) -> None:
        # Which micro-batches a worker gets follows the size and the layout.
        if "carries" in restored.shared or "carried" in restored.workers[0]:
            by_worker = (theirs.get("carried", {}) for theirs in restored.workers)
            restored.own["carried"] = {k: v for theirs in by_worker for k, v in theirs.items()}

    def load(self, restored: Restored) -> None:
        self._kept = restored.own.get("carried", {})
        self.is_used = "carried" in restored.own


class _Detaching(TorchFunctionMode):
    """Within it, a deep copy detaches the tensors that it meets, in whatever object they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return args[0].detach().to(self._device, copy=True)
        return function(*args, **kwargs or {})


def _are_alike(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_tensors and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
