"""What the command tells a run of the script, and what that run reports back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

#: Epochs are cut to this many batches, so that a few steps cover the code between epochs too.
EPOCH_STEPS = 3


class Enough(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it pass."""


@dataclass(frozen=True)
class Orders:
    #: The one folder whose files outlast a run.
    scratch: Path
    run_dir: Path
    steps: int
    #: A loader without a `micro_batch` is split as this many workers would split it.
    workers: int
    #: The steps after which it saves a checkpoint.
    keeps: tuple[int, ...] = ()
    #: Compare the loss of a batch with that of its parts, which may disturb the training.
    probes: bool = False
    #: The first run's, since a script may work it out from the number of workers.
    micro_batch: int | None = None
    #: The checkpoint that it goes on from.
    start: Path | None = None

    @property
    def errors(self) -> Path:
        """Where the script's standard error goes."""
        return self.run_dir.with_suffix(".stderr")


class Variable(NamedTuple):
    """One of the script's own variables."""

    kind: str
    line: str
    checksum: int
    #: It is a module, a scheduler, a generator or a copy of the weights, and not a mere tally.
    is_training_state: bool


@dataclass
class Moment:
    """The run before a step."""

    weights: dict[str, int]
    rates: list[float]
    variables: dict[str, Variable]


class Finding(NamedTuple):
    #: Findings with one key have one cause.
    key: str
    text: str


@dataclass
class Record:
    #: By the number of steps done.
    moments: dict[int, Moment] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    #: Why one worker cannot be expected to give the bits of several, if there is a reason.
    depends_on_workers: str | None = None
    has_own_collectives: bool = False
    #: It uses an `Engine`, itself or through `prepare`, and no `Trainer`.
    has_a_loop_of_its_own: bool = False
    loss_line: str = ""
    global_batch: int | None = None
    micro_batch: int | None = None
