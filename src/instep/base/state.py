"""Saved state. Each part of a run saves and loads its own keys, and a store keeps the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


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
    #: For each metric, the record of the best checkpoint that the run has.
    best: Sequence[dict[str, Any]]


class Part(Protocol):
    """Every worker calls the parts in one order, so they may exchange values."""

    def save(self, snapshot: Snapshot) -> None: ...

    def load(self, restored: Restored) -> None: ...


class Selector(Protocol):
    def select(self, restored: Restored) -> None:
        """Leave in `shared` and `own` what this worker needs. Their tensors are not read yet.

        It is local and changes nothing else, since the checkpoint may turn out to be damaged.
        """
