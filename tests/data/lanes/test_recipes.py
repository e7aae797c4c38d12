"""Lanes without any training: dealing files, packing, mixing, and going on from a position."""

from collections import Counter
from itertools import count, repeat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import instep
from instep.base import rng
from instep.data.lanes import dealing
from instep.data.lanes.lane import Opening

FORKED = rng.ForkedRng(torch.device("cpu"))


@pytest.fixture(autouse=True, scope="module")
def within_forked_generators():
    with FORKED:
        yield


def opened(stream, lane=0, lanes=1, position=None):
    opening = Opening(lane, [1] * lanes, True, (0,), FORKED)
    return stream.recipe.open(opening, stream.recipe.survey(lanes), position)


def plain(rows):
    return [row.tolist() if isinstance(row, torch.Tensor) else row for row in rows]


@given(st.lists(st.integers(0, 1000), max_size=30), st.integers(1, 8))
def test_every_row_of_every_file_goes_to_one_lane_and_no_lane_has_thrice_its_share(sizes, lanes):
    dealt = dealing.deal(sizes, [1] * lanes)
    rows = [
        (s.file, row)
        for lane in dealt
        for s in lane
        for row in range(s.first, sizes[s.file], s.step)
    ]
    assert sorted(rows) == [(file, row) for file, size in enumerate(sizes) for row in range(size)]
    loads = [sum(sizes[share.file] / share.step for share in lane) for lane in dealt]
    assert max(loads) <= 3 * sum(sizes) / lanes and (all(dealt) or not any(sizes))


@given(st.lists(st.integers(50, 100), min_size=8, max_size=30), st.integers(1, 8))
def test_files_of_similar_size_are_read_once(sizes, lanes):
    assert {share.step for lane in dealing.deal(sizes, [1] * lanes) for share in lane} == {1}


documents = st.lists(st.lists(st.integers(1, 9), max_size=12), max_size=40)


@given(documents, st.integers(1, 7))
def test_packing_cuts_the_joined_documents(texts, length):
    stream = instep.Stream(lambda *_: [{"input_ids": text} for text in texts])
    rows = opened(stream.packed(length, separator=0)).take(1000)
    joined = [token for text in texts if text for token in [*text, 0]]
    assert [t for row in rows for t in row["input_ids"].tolist()] == joined[
        : len(joined) // length * length
    ]
    assert all(row["input_ids"].shape == (length,) for row in rows)


@given(st.lists(documents, min_size=1, max_size=3), st.lists(st.integers(1, 40), max_size=6))
@pytest.mark.slow
def test_a_lane_goes_on_from_any_position(files, counts):
    def make():
        names = list(map(str, range(len(files))))
        texts = instep.Stream(lambda name: [[1, *text] for text in files[int(name)]], files=names)
        numbers = instep.Stream(lambda *_: ([n, int(torch.randint(9, ()))] for n in range(50)))
        return instep.Stream.mix([texts.repeated(), numbers], [2, 1], until="all").packed(3)

    unbroken, position, resumed = opened(make(), 1, 2), None, []
    for wanted in counts:
        lane = opened(make(), 1, 2, position)
        resumed += lane.take(wanted)
        position = lane.position()
        lane.take(5)
    assert plain(resumed) == plain(unbroken.take(sum(counts)))


def named(name, rows=None):
    return instep.Stream(lambda *_: (name for _ in (range(rows) if rows else count())))


def test_a_mix_keeps_its_proportions_and_ends_as_it_is_told():
    mixed = instep.Stream.mix([named("a"), named("b"), named("c")], [0.7, 0.29, 0.01])
    counts = Counter(opened(mixed).take(1000))
    assert all(
        abs(counts[name] - share) <= 1 for name, share in {"a": 700, "b": 290, "c": 10}.items()
    )
    parts = [named("a", 30), named("b", 30)]
    first = Counter(opened(instep.Stream.mix(parts, [3, 1])).take(99))
    assert first["a"] == 30 and 9 <= first["b"] <= 11
    assert Counter(opened(instep.Stream.mix(parts, [3, 1], until="all")).take(99)) == {
        "a": 30,
        "b": 30,
    }


def test_text_that_is_not_tokenised_is_named():
    for rows, message in (
        ([{"text": "a"}], "no 'input_ids'"),
        (["words"], "as integers"),
        (repeat([]), "in a row have no tokens"),
    ):
        with pytest.raises(instep.DataError, match=message):
            opened(instep.Stream(lambda *_, rows=rows: rows).packed(2)).take(1)
