"""Parts of a batch, for comparing its loss with theirs."""

from typing import Any

import torch

from instep import checksums, rng
from instep.data import nested
from instep.data.collation import collated
from instep.data.fetching import Fetcher
from instep.data.loader import Loader
from instep.data.plan import MicroBatch
from instep.device import to_device
from instep.trainer.handles import Batch
from instep.verify.splitting import Cut, sliced

_FEWEST, _MOST = 5, 48


def cut_of(batch: Batch, loader: Loader, device: torch.device, probe: int) -> tuple[Cut, int]:
    """A way to take parts of about a micro-batch of samples, and how many samples there are."""
    if (indices := batch.indices) is None:
        data = batch.micro_batches[probe % len(batch.micro_batches)]
        samples = next(len(tensor) for tensor in nested.tensors(data) if tensor.ndim)
        return lambda start, stop: (sliced(data, samples, start, stop), stop - start), samples
    wanted = min(_MOST, max(_FEWEST, loader.micro_batch or _MOST))
    indices = indices[:wanted] if probe % 2 == 0 else indices[-wanted:]
    with rng.ForkedRng(device):
        rows = Fetcher().fetch(loader.dataset, indices, ("verify", probe), range(len(indices)))

    def loaded(start: int, stop: int, seed: int = 0) -> tuple[Any, int]:
        with (forked := rng.ForkedRng(device)):
            forked.seed("verify", seed)
            planned = MicroBatch(0, 0, stop - start, None)
            _, _, held, data = collated(planned, list(rows[start:stop]), loader.collate_fn)
            if device.type != "cpu":
                data = nested.map_tensors(data, lambda value: to_device(value, device))
            return loader.batch_transform(data) if loader.batch_transform else data, held

    whole, held = loaded(0, len(rows))
    # Collating a part by itself also shows what its padding does. One that draws cannot be redone.
    again = [checksums.of_value(loaded(0, len(rows), seed)[0]) for seed in (0, 1, 2, 3)]
    if len(set(again)) == 1:
        return loaded, len(rows)
    return lambda start, stop: (sliced(whole, held, start, stop), stop - start), held


def first_samples(loader: Loader, device: torch.device) -> int:
    """A checksum of some samples, drawn under fixed seeds. 0 where they cannot be repeated."""
    if loader.is_stream:
        return 0
    indices, sums = range(min(4, len(loader.dataset))), set()
    for _ in range(2):
        with rng.ForkedRng(device):
            sums.add(
                checksums.of_value(Fetcher().fetch(loader.dataset, indices, ("verify",), indices))
            )
    return sums.pop() if len(sums) == 1 else 0
