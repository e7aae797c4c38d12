"""A global batch that changes at given steps."""

from bisect import bisect_right
from collections.abc import Mapping

from instep.errors import UsageError, whole_number


class Schedule:
    def __init__(self, sizes: Mapping[int, int]) -> None:
        steps = sorted(whole_number("A schedule's step", step, least=0) for step in sizes)
        if steps[:1] != [0]:
            raise UsageError("A schedule must begin at step 0, as {0: 64, 1000: 256} does.")
        self._steps, self.sizes = steps, [whole_number("global_batch", sizes[n]) for n in steps]

    def __str__(self) -> str:
        return str(dict(zip(self._steps, self.sizes, strict=True)))

    def at(self, step: int) -> int:
        """The batch after so many steps."""
        return self.sizes[bisect_right(self._steps, step) - 1]

    def bounds(self, first_step: int, samples: int, drop_last: bool) -> "Bounds":
        return Bounds(self._steps, self.sizes, first_step, samples, drop_last)


class Bounds:
    """Where each of an epoch's batches starts, and the last ends. An epoch may be huge."""

    def __init__(
        self, steps: list[int], sizes: list[int], first_step: int, samples: int, drop_last: bool
    ) -> None:
        #: For each size, the number of its first batch and the positions of its batches.
        self._runs: list[tuple[int, range]] = []
        number = start = 0
        for size, until in zip(sizes, [*steps[1:], None], strict=True):
            left = samples - start
            fitting = max(0, left // size if drop_last else -(-left // size))
            due = fitting + 1 if until is None else max(0, until - first_step - number)
            count = min(fitting, due)
            self._runs.append((number, range(start, start + count * size + 1, size)))
            number, start = number + count, start + count * size
            if fitting < due:
                break
        self._length = number + 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> int:
        first, positions = next(run for run in reversed(self._runs) if run[0] <= number)
        return positions[number - first]
