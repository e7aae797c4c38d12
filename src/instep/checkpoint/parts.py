"""The checkpoint seam. Each part saves and loads its own state, and a store keeps the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass
class Snapshot:
    """One worker's contribution to a checkpoint. Each part adds its own keys.

    The tensors may be the live ones: the store copies what it needs once all parts have run.
    """

    #: Whether this worker's `shared` is the one that counts. If not, a part may leave out what is
    #: costly to make, but not shards and not what is `alike`.
    keeps_shared: bool
    #: JSON values that describe the checkpoint.
    manifest: dict[str, Any] = field(default_factory=dict)
    #: State that every worker gets back.
    shared: dict[str, Any] = field(default_factory=dict)
    #: The keys of `shared` whose tensors are equal on all workers, so each can write a part.
    alike: set[str] = field(default_factory=set)
    #: State that only this worker has.
    own: dict[str, Any] = field(default_factory=dict)
    #: For the timeline.
    report: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Restored:
    """A checkpoint, as one worker gets it back."""

    #: Where the run and the checkpoint are, for messages.
    run: str
    path: str
    manifest: dict[str, Any]
    shared: dict[str, Any]
    #: This worker's own state, or worker 0's if the number of workers has changed.
    own: dict[str, Any]
    resized: bool
    #: The own state of every worker that saved, by rank. Only a `Selector` may look at it.
    workers: Sequence[dict[str, Any]]
    #: The record of the best checkpoint that the run has.
    best: dict[str, Any] | None


class Part(Protocol):
    """Every worker calls the parts in one order, so they may exchange values."""

    def save(self, snapshot: Snapshot) -> None: ...

    def load(self, restored: Restored) -> None: ...


class Selector(Protocol):
    def select(self, restored: Restored) -> None:
        """Leave in `shared` and `own` what this worker needs. Their tensors are not read yet.

        It is local and changes nothing else, since the checkpoint may turn out to be damaged.
        """


class CheckpointStore(Protocol):
    """Every worker must call `save`, `load` and `lock_if_unchanged`. Their errors are on all."""

    def expect(self, tensors: Iterable[torch.Tensor]) -> None:
        """Local. Most of a checkpoint will be those tensors, so it may get ready for them."""

    def save(self, parts: Sequence[Part], wait: bool) -> None:
        """Add a checkpoint, which counts only once it is whole.

        Without `wait` it is written in the background. First it waits for the one before.
        """

    def wait(self) -> None:
        """Wait for the background, and raise its failure once. All workers have the same one."""

    @property
    def is_writing(self) -> bool: ...

    @property
    def has_failed(self) -> bool:
        """The next `wait` or `save` will raise."""

    @property
    def seconds_writing(self) -> float:
        """How long the last write in the background took."""

    def load(self, parts: Sequence[Part], selectors: Sequence[Selector]) -> bool:
        """Give the parts the newest whole checkpoint. False if the run is new."""

    def lock_if_unchanged(self) -> bool:
        """Take the store again. False if it is gone, or another job has used it since."""
