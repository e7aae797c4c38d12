"""Dicts that number labels or words. One that is made from a set differs between processes."""

import zlib
from typing import Any

from instep.base.generators import objects_in
from instep.base.state import Restored, Snapshot
from instep.errors import CheckpointError, MismatchError
from instep.world import World

#: For the checksum of some names, that of their numbers, and the first name.
_Found = dict[int, tuple[int, str]]


class Numberings:
    """It sees what no sample shows, as in a stream or a `collate_fn`. Every worker must make it."""

    def __init__(self, world: World, holders: list[Any], may_change: bool) -> None:
        self._found, self._may_change = _numberings(holders), may_change
        mine = self._difference(world.group.broadcast("the data set", self._found))
        if message := world.group.combine("the data set", mine, lambda a, b: a or b):
            raise MismatchError(f"The workers' data sets differ: {message}")

    def _difference(self, other: _Found) -> str | None:
        for names, (numbers, first) in self._found.items():
            if names in other and other[names][0] != numbers:
                return (
                    f"the dict that has {first!r} gives the same names other numbers. Sort what "
                    "comes from a set or from a folder's listing."
                )
        return None

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared["numberings"] = self._found

    def select(self, restored: Restored) -> None:
        message = self._difference(restored.shared.get("numberings", {}))
        if message and not self._may_change:
            raise CheckpointError(
                f"{restored.run} holds a run on other data: {message} If the change is on purpose, "
                'pass override=["data"] to Trainer.'
            )

    def load(self, restored: Restored) -> None:
        pass


def _numberings(holders: list[Any]) -> _Found:
    found: _Found = {}
    for each in objects_in(*holders):
        first = next(iter(dict.items(each)), ()) if isinstance(each, dict) else ()
        if tuple(map(type, first)) == (str, int) and {*map(type, each.values())} == {int}:
            names = sorted(each, key=str)
            numbers, count = [each[name] for name in names], len(names)
            if count > 1 and set(numbers) in ({*range(count)}, {*range(1, count + 1)}):
                found.setdefault(_checksum(names), (_checksum(numbers), names[0]))
    return found


def _checksum(items: list[Any]) -> int:
    return zlib.crc32(ascii(items).encode())
