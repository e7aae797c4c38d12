"""A lane feeds one micro-batch of every step. A recipe says how to open one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from instep.base import rng


class Opening(NamedTuple):
    lane: int
    #: For every lane, the rows that it gives in a step.
    sizes: Sequence[int]
    shuffles: bool
    #: It differs between epochs, and between the parts of a mix.
    key: rng.Key
    #: Reading happens within it.
    rng: rng.ForkedRng


class Lane(Protocol):
    def take(self, count: int) -> list[Any]:
        """The next rows. They are fewer only at the lane's end."""

    def position(self) -> Any:
        """Plain values from which `Recipe.open` goes on. Later reading does not change them."""


class Recipe(Protocol):
    def survey(self, lanes: int) -> list[dict[str, Any]]:
        """A description of each source's files, as JSON values. Only worker 0 calls it."""

    def open(self, opening: Opening, survey: list[dict[str, Any]], position: Any) -> Lane:
        """From the start if `position` is None."""

    #: The sources that `survey` describes.
    sources: int
    #: What a resume must match, besides the files.
    description: str
