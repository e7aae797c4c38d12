"""The checkpoint seam. Each part saves and loads its own state, and a store keeps the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol


@dataclass
class Snapshot:
    """One worker's contribution to a checkpoint. Each part adds its own keys."""

    #: Whether the store will use this worker's `shared`. If not, parts may leave it out.
    keeps_shared: bool
    #: JSON values that describe the checkpoint.
    manifest: dict[str, Any] = field(default_factory=dict)
    #: State that is equal on all workers.
    shared: dict[str, Any] = field(default_factory=dict)
    #: State that only this worker has.
    own: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Restored:
    """A checkpoint, as one worker gets it back."""

    path: Path
    manifest: dict[str, Any]
    shared: dict[str, Any]
    #: This worker's own state, or worker 0's if the number of workers has changed.
    own: dict[str, Any]
    resized: bool
    #: The own state of every worker that saved, by rank.
    workers: Sequence[dict[str, Any]]


class Part(Protocol):
    """Every worker calls the parts in one order, so they may exchange values."""

    def save(self, snapshot: Snapshot) -> None: ...

    def load(self, restored: Restored) -> None: ...


class CheckpointStore(Protocol):
    """Every worker must call both methods. A failed read or write is raised on all."""

    def save(self, parts: Sequence[Part]) -> None:
        """Add a checkpoint, which counts only once it is whole."""

    def load(self, parts: Sequence[Part]) -> bool:
        """Give the parts the newest whole checkpoint. False if the run is new."""

    def lock_if_unchanged(self) -> bool:
        """Take the store again. False if it is gone, or another job has used it since."""
