"""Which worker writes which rows of a tensor, and to which file. It is pure arithmetic."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from instep.storage.tensor_files import TensorType

# A piece is checked as a whole, so this bounds what a resume at another size reads in vain.
PIECE_BYTES = 8 << 20
# A file goes to an object store in one request, which a failure repeats.
FILE_BYTES = 64 << 20
# Less than this is written again, so that one small damaged file cannot spoil every checkpoint.
_LEAST_TO_SHARE = 256 << 10


class Piece(NamedTuple):
    """Some rows of a tensor, as the other workers know of them."""

    #: Equal for pieces of the same type and bytes.
    identity: str
    key: str
    #: Pieces of different sections go to different files, as some change and some never do.
    section: str
    nbytes: int


class Place(NamedTuple):
    file: str
    key: str


def all_rows(shape: Sequence[int]) -> range:
    """A scalar counts as one row."""
    return range(shape[0] if shape else 1)


def type_of(whole: TensorType, rows: range) -> TensorType:
    return TensorType(whole.dtype, (len(rows), *whole.shape[1:]) if whole.shape else ())


def identity(checksum: str, type_: TensorType) -> str:
    return f"{checksum} {type_.dtype} {type_.shape}"


def cut(whole: TensorType, rows: range) -> list[range]:
    if not whole.nbytes:
        return []
    each = max(1, PIECE_BYTES // type_of(whole, range(1)).nbytes)
    return [rows[start : start + each] for start in range(0, len(rows), each)]


def owners(sizes: Sequence[int], workers: int) -> list[int]:
    """For each piece a worker, so that all get neighbours of about the same size in all."""
    total, before, found = sum(sizes), 0, []
    for size in sizes:
        found.append((2 * before + size) * workers // (2 * total))
        before += size
    return found


def lay_out(
    by_rank: Mapping[int, Sequence[Piece]],
    earlier: Mapping[str, Place],
    sizes: Mapping[str, int],
    stem: str,
) -> tuple[dict[str, Place], dict[int, dict[str, list[Piece]]]]:
    """A place for each identity on one disk, and the new files that each of its workers writes.

    `earlier` has the last checkpoint's places, and `sizes` those of its files that are still there.
    Such a file serves again if half of it is needed, so no file is kept for a small part of it.
    """
    needed: Counter[str] = Counter()
    for piece in {each.identity: each for theirs in by_rank.values() for each in theirs}.values():
        if piece.identity in earlier and earlier[piece.identity].file in sizes:
            needed[earlier[piece.identity].file] += piece.nbytes
    shared = {file for file in needed if needed[file] >= max(_LEAST_TO_SHARE, sizes[file] / 2)}
    places = {each: place for each, place in earlier.items() if place.file in shared}
    new: dict[int, dict[str, list[Piece]]] = {}
    for rank, theirs in by_rank.items():
        files = new[rank] = defaultdict(list)
        filling: dict[tuple[str, bool], tuple[str, int]] = {}
        for piece in theirs:
            if piece.identity in places:
                continue
            kind = piece.section, piece.identity in earlier
            file, filled = filling.get(kind, ("", FILE_BYTES))
            if filled + piece.nbytes > FILE_BYTES:
                file, filled = f"{stem}-worker-{rank}-{len(files)}.safetensors", 0
            filling[kind] = file, filled + piece.nbytes
            files[file].append(piece)
            places[piece.identity] = Place(file, piece.key)
    used = {piece.identity for theirs in by_rank.values() for piece in theirs}
    return {each: places[each] for each in used}, new


def covering(spans: Sequence[range], wanted: range) -> list[int] | None:
    """Some of `spans` that together hold `wanted`, earlier ones first where there is a choice."""
    starts: dict[int, int] = {}
    for index, span in enumerate(spans):
        starts.setdefault(span.start, index)
    chosen, row = [], wanted.start
    while row < wanted.stop:
        found = starts.get(row)
        if found is None:
            found = next((index for index, span in enumerate(spans) if row in span), None)
        if found is None:
            return None
        chosen.append(found)
        row = spans[found].stop
    return chosen
