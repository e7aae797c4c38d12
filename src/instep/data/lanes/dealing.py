"""Which lane reads which files. It depends on their sizes, and never on the workers."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

# Sharing a file means reading it twice, so that is for one that would outlast the others by far.
_LARGEST_SHARE = 2


class Share(NamedTuple):
    """Every `step`th row of a file, from the row `first` on."""

    file: int
    first: int = 0
    step: int = 1


def deal(weights: Sequence[float], speeds: Sequence[int]) -> list[list[Share]]:
    """For each lane its shares, in the files' order, so that the lanes end close together.

    `speeds` are the rows that each lane takes in a step. A file of weight 0 is left out.
    """
    parts = {file: 1 for file, weight in enumerate(weights) if weight}
    fair, count = sum(weights) / len(speeds), len(parts)
    largest = [(-weights[file], file) for file in parts]
    heapq.heapify(largest)
    while largest and (count < len(speeds) or -largest[0][0] > _LARGEST_SHARE * fair):
        file, count = largest[0][1], count + 1
        parts[file] += 1
        heapq.heapreplace(largest, (-weights[file] / parts[file], file))
    shares = [Share(file, first, step) for file, step in parts.items() for first in range(step)]
    lanes: list[list[Share]] = [[] for _ in speeds]
    ends = [(0.0, lane) for lane in range(len(speeds))]
    for share in sorted(shares, key=lambda each: -weights[each.file] / each.step):
        end, lane = ends[0]
        lanes[lane].append(share)
        heapq.heapreplace(ends, (end + weights[share.file] / share.step / speeds[lane], lane))
    return [sorted(each) for each in lanes]
