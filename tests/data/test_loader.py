import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import instep
from instep.tensors.nested import collate
from tests.reference import points

DATA = points(10)


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


def test_the_length_is_the_steps_in_an_epoch():
    assert len(instep.Loader(DATA, 4)) == 3
    assert len(instep.Loader(DATA, 4, drop_last=True)) == 2
    assert len(instep.Loader(DATA, 4, sampler=[0] * 17)) == 5
    assert len(instep.Loader(DATA, batch_sampler=[[0], [1, 2]])) == 2
    with pytest.raises(TypeError, match="no length"):
        len(instep.Loader(Endless(), 4))


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (DATA, {"global_batch": 0}, "global_batch must be a whole number of at least 1, not 0"),
        (DATA, {"global_batch": 2.5}, "global_batch must be"),
        (DATA, {"global_batch": None}, "a global_batch .* or a batch_sampler"),
        (DATA, {"micro_batch": 0}, "micro_batch must be"),
        (DATA, {"num_workers": -1}, "num_workers must be"),
        (DATA, {"batch_sampler": [[0]]}, "leave out global_batch"),
        (DATA, {"sampler": [0], "shuffle": True}, "leave out shuffle"),
        (DATA, {"sampler": iter([0])}, "lasts one epoch"),
        (DATA, {"sampler": DistributedSampler(DATA, 2, 0)}, "split the data a second time"),
        (DATA, {"sharded": True}, "IterableDataset"),
        (Endless(), {"shuffle": True}, "Shuffle inside the stream"),
        (DataLoader(DATA), {}, r"instep.Loader\(dataset, global_batch="),
        (iter([1]), {}, "__len__ and __getitem__"),
        (TensorDataset(torch.zeros(0)), {}, "empty"),
    ],
)
def test_a_loader_that_cannot_work_says_why(dataset, options, words):
    with pytest.raises(instep.InstepError, match=words):
        instep.Loader(dataset, **{"global_batch": 4} | options)


def test_a_batchs_structure_does_not_depend_on_its_lists_lengths():
    assert collate([{"ids": [1, 2]}, {"ids": [3, 4]}]) == {"ids": [[1, 2], [3, 4]]}
    assert collate([[1, 2], [3]]) == [[1, 2], [3]]
    images, labels = collate([[torch.zeros(2), 0], [torch.ones(2), 1]])
    assert images.shape == (2, 2) and labels.tolist() == [0, 1]


def test_tensors_that_do_not_stack_name_their_field():
    with pytest.raises(instep.DataError, match=r"sample\['ids'\].*collate_fn"):
        collate([{"ids": torch.zeros(2)}, {"ids": torch.zeros(3)}])
