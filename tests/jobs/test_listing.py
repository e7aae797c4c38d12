import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from instep import DataError
from instep.jobs.images import decoding
from instep.jobs.images.listing import list_folder, shared_listing
from tests.jobs.albums import COLOURS, picture, sideways, write_clean, write_untidy
from tests.processes import on_all


def counts(listing):
    return listing.classes, *(
        Counter(s.labels.tolist()) for s in (listing.train, listing.validation)
    )


def paths(split):
    return {split.path(index) for index in range(len(split))}


@pytest.mark.parametrize(
    ("splits", "held"),
    [(("",), 1), (("train", "val"), 12), (("Train", "TEST"), 12), (("train",), 1)],
)
def test_an_untidy_folder_has_the_classes_and_counts_of_its_clean_twin(splits, held):
    clean = list_folder(write_clean("clean", splits=splits))
    untidy = list_folder(write_untidy("untidy", splits))
    trained = 12 if len(splits) == 2 else 11
    expected = list(COLOURS), *(Counter(dict.fromkeys(range(3), n)) for n in (trained, held))
    assert counts(untidy) == counts(clean) == expected
    assert not paths(untidy.train) & paths(untidy.validation)
    assert "notes.txt" in untidy.notes[0]


def test_the_held_out_images_do_not_depend_on_where_the_folder_is():
    shutil.copytree(write_clean("one", 30), "other")
    one, other = (list_folder(Path(name).absolute()) for name in ("one", "other"))
    assert len(one.validation) == 9 and one.digest() == other.digest()


def test_a_class_may_be_called_train():
    os.rename(write_clean("data") / "café", "data/train")
    assert "train" in list_folder(Path("data")).classes


def test_a_photo_is_turned_upright_and_deep_or_clear_pixels_keep_their_look():
    image = picture((200, 200, 200), 0)
    sideways(image, "phone.jpg")
    grey = np.asarray(image.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save("clear.png")
    assert np.abs(np.asarray(decoding.read("phone.jpg", 64), int) - image).mean() < 12
    assert np.array_equal(np.asarray(decoding.read("deep.png", 64))[..., 0], grey)
    assert decoding.read("clear.png", 64).getpixel((0, 0)) == (255, 255, 255)


def test_unreadable_images_are_named_or_skipped():
    folder = write_clean("data") / "café"
    whole = list_folder(Path("data"))
    (folder / "cut.png").write_bytes((folder / "00.png").read_bytes()[:2000])
    (folder / "empty.jpg").touch()
    (folder / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (folder / "gone.png").symlink_to("nowhere.png")
    Image.new("1", (11_000, 11_000)).save(folder / "huge.png")
    with pytest.raises(DataError, match="5 unreadable images") as caught:
        list_folder(Path("data"))
    for words in ("cut.png", "empty.jpg", "phone.HEIC", "gone.png", "--skip-unreadable"):
        assert words in str(caught.value)
    assert "huge.png has more than 120,000,000 pixels" in str(caught.value)
    skipping = list_folder(Path("data"), skip_unreadable=True)
    assert skipping.digest() == whole.digest() and "skipping 5" in skipping.notes[0]


@pytest.mark.parametrize(
    ("remove", "add", "words"),
    [
        ([], ["train/new", "val/new"], "train/new has no image"),
        (["train/café", "train/猫"], [], "has one class"),
        (["val/猫"], [], "The class 猫 is in data/train but not in data/val"),
        (["train/猫"], [], "The class 猫 is in data/val but not in data/train"),
        (["train", "val"], [], "data has no sub-folders"),
        ([""], [], "data is not a folder"),
    ],
)
def test_a_folder_that_cannot_train_a_classifier_is_explained(remove, add, words):
    root = write_clean("data", 2, ("train", "val"))
    for name in remove:
        shutil.rmtree(root / name)
    for name in add:
        (root / name).mkdir()
    with pytest.raises(DataError, match=words):
        list_folder(root)


def test_one_worker_of_a_host_reads_the_files():
    def listed(world):
        read, opened = decoding.read, []
        decoding.read = lambda path, least: opened.append(path) or read(path, least)
        return len(shared_listing(world, Path("data"), False).train), len(opened)

    write_clean("data")
    assert on_all(3, listed) == [(33, 36), (33, 0), (33, 0)]
