"""The arithmetic of format 2, and what it means for the files that are written and read."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn

import instep
from instep.checkpoint import pieces
from instep.checkpoint.catalog import Rewind, is_current
from instep.checkpoint.pieces import Piece
from instep.storage.local import LocalFolder
from tests import transformer
from tests.processes import files_of, on_all
from tests.reference import adamw, cross_entropy, mlp, points, train

pytestmark = pytest.mark.warm


@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 9))
def test_workers_get_neighbouring_pieces_and_about_equal_shares(sizes, workers):
    owners = pieces.owners(sizes, workers)
    assert owners == sorted(owners) and 0 <= owners[0] <= owners[-1] < workers
    for worker in range(workers):
        share = sum(size for size, owner in zip(sizes, owners, strict=True) if owner == worker)
        assert share <= sum(sizes) / workers + max(sizes)


@given(
    st.lists(st.lists(st.lists(st.integers(0, 11), max_size=8), min_size=2, max_size=2), max_size=5)
)
def test_each_piece_is_stored_once_and_no_file_is_kept_for_less_than_half_of_it(saves):
    places, sizes, holds = {}, {}, {}
    for stem, save in enumerate(saves):
        by_rank = {
            rank: [
                Piece(str(n), f"{rank} {i}", "model", (n + 1) << 22) for i, n in enumerate(theirs)
            ]
            for rank, theirs in enumerate(save)
        }
        places, new = pieces.lay_out(by_rank, places, sizes, str(stem))
        written = [
            piece.identity for files in new.values() for each in files.values() for piece in each
        ]
        assert len(written) == len(set(written))
        for rank, files in new.items():
            for file, listed in files.items():
                assert set(listed) <= set(by_rank[rank])
                sizes[file] = sum(piece.nbytes for piece in listed)
                holds |= {(file, piece.key): piece.identity for piece in listed}
        wanted = {piece.identity: piece.nbytes for theirs in by_rank.values() for piece in theirs}
        assert all(holds[places[identity]] == identity for identity in wanted)
        for file in {place.file for place in places.values()}:
            used = sum(size for identity, size in wanted.items() if places[identity].file == file)
            assert sizes[file] / 2 <= used and sizes[file] <= pieces.FILE_BYTES


@given(st.lists(st.none() | st.integers(0, 99), max_size=25))
def test_the_current_checkpoints_are_the_ancestors_of_the_newest(events):
    parents, head, rewinds = {}, 0, []
    for choice in events:
        if choice is None:
            parents[len(parents) + 1], head = head, len(parents) + 1
        elif parents:
            head = choice % len(parents) + 1
            rewinds.append(Rewind(head, len(parents), ""))
    ancestors = set()
    while head:
        ancestors.add(head)
        head = parents[head]
    assert {serial for serial in parents if is_current(serial, rewinds)} == ancestors


@pytest.mark.slow
def test_the_manual_is_enough_to_read_a_checkpoint():
    manual = (Path(__file__).parents[2] / "docs/format.md").read_text()
    code = manual.partition("### Reading one without instep")[2].split("```")[1]
    exec(code.removeprefix("python"), names := {})
    on_all(3, transformer.train, "run", exact=True)
    found = names["read_weights"](newest := max(Path("run/checkpoints").glob("*-step-*")))
    torch.testing.assert_close(found, torch.load("run/model.pt"), rtol=0, atol=0)

    described = json.loads(text := (newest / "manifest.json").read_text())
    assert (
        xxhash.xxh3_128_hexdigest(text.replace(described["xxh128"], "0" * 32).encode())
        == described["xxh128"]
    )
    for path in files_of(newest):
        assert (
            json.loads(path.read_text()) if path.suffix == ".json" else safe_open(path, "pt").keys()
        )


def large():
    return mlp(hidden=600).insert(1, nn.Linear(600, 600).double())


def trainer_for(world, model, **options):
    loader = instep.Loader(points(24), 6)
    return instep.Trainer(
        world, model, adamw(model), cross_entropy, loader, run_dir="run", **options
    )


def stored_bytes():
    return sum(path.stat().st_size for path in Path("run/checkpoints").rglob("*") if path.is_file())


@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.slow
def test_a_frozen_model_is_stored_once(shards):
    def work(world, epochs):
        model = mlp(hidden=900).insert(1, nn.Linear(900, 900).double())
        model[:-1].requires_grad_(False)
        model = instep.shard(world, model, nn.Linear) if shards else model
        train(trainer_for(world, model, checkpoint_every=1), epochs)
        return sum(parameter.numel() * 8 for parameter in model.parameters())

    for workers, epochs in ((2, 1), (2 if shards else 3, 2)):
        size, *_ = on_all(workers, work, epochs)
        assert len(instep.SavedRun("run").checkpoints()) == 3 and size < stored_bytes() < 1.2 * size
        first = min(Path("run/checkpoints/data").iterdir())
        assert first.name.startswith("000001-")


@pytest.mark.parametrize(
    ("kind", "most"), [("sharded", 1.1), ("whole", 3.1), ("compressed", 4.1), ("DiLoCo", 5.1)]
)
@pytest.mark.slow
def test_a_resume_reads_only_what_that_worker_needs(kind, most):
    sync = {"compressed": instep.AllReduce("bf16"), "DiLoCo": instep.DiLoCo(3)}

    def work(world):
        model, read, plain = large(), [], LocalFolder.read_into
        size = sum(parameter.nbytes for parameter in model.parameters())
        model = instep.shard(world, model, nn.Linear) if kind == "sharded" else model

        def counted(folder, name, spans):
            read.extend(len(into) for _, into in spans)
            return plain(folder, name, spans)

        with mock.patch.multiple(LocalFolder, read_into=counted, mapped=lambda *_: None):
            trainer = trainer_for(world, model, sync=sync.get(kind, instep.AllReduce()))
        train(trainer)
        return sum(read) / size

    on_all(3, work)
    assert all(most - 0.2 < share < most for share in on_all(3, work))


def test_a_large_snapshot_is_of_its_own_step_when_its_memory_is_used_again():
    def work(world):
        model, fingerprints = mlp(hidden=1300).insert(1, nn.Linear(1300, 1300).double()), {}
        trainer = trainer_for(world, model, checkpoint_every=1, keep=4)
        for batch in trainer.batches(4):
            trainer.step(batch)
            fingerprints[trainer.steps] = instep.fingerprint(model)
        for steps, expected in fingerprints.items():
            model.load_state_dict(instep.SavedRun("run").weights(steps))
            assert instep.fingerprint(model) == expected

    on_all(2, work)
