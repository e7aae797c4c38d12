"""`Keep`: which checkpoints a run holds on to."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from instep.errors import UsageError, whole_number


@dataclass(frozen=True)
class Keep:
    """Which checkpoints stay. A number given to `Trainer` as `keep` stands for `Keep(number)`.

        instep.Trainer(..., keep=instep.Keep(5, every=1000, lowest="loss"))

    Args:
        last: This many of the newest, or with None all.
        every: Also save at every step that this divides, and keep those for good.
        lowest: Also keep the checkpoint whose `trainer.evaluate` gave the lowest value under this
            name, with the weights that were evaluated. "eval2/loss" is a step's second evaluation.
        highest: The same for a metric that should rise.
    """

    last: int | None = 3
    _: KW_ONLY
    every: int | None = None
    lowest: str | None = None
    highest: str | None = None

    def __post_init__(self) -> None:
        for name in ("last", "every"):
            if getattr(self, name) is not None:
                whole_number(f"Keep's {name}", getattr(self, name))
        if self.lowest is not None and self.highest is not None:
            raise UsageError("Keep takes one metric: give lowest or highest, not both.")
        if not isinstance(self.lowest or self.highest, str | None):
            raise UsageError('Keep takes a metric by its name, as in lowest="loss".')

    @classmethod
    def of(cls, keep: Any) -> "Keep":
        return keep if isinstance(keep, Keep) else cls(whole_number("keep (unless a Keep)", keep))

    def pins(self, steps: int) -> bool:
        return self.every is not None and steps % self.every == 0


def contest(record: dict[str, Any]) -> tuple[str, str]:
    """What a checkpoint is the best at. "loss" and "eval/loss" are one metric."""
    return record["metric"].removeprefix("eval/"), record["goal"]
