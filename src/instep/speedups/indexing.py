"""Giving a data set's `__getitem__` a tensor of indices, where that gives the very same samples."""

from collections.abc import Callable
from typing import Any

import torch

from instep.base import rng
from instep.device import CPU
from instep.internals import TorchDispatchMode
from instep.tensors import nested

_KEEP_ROWS = ("index", "index_select", "_to_copy", "view", "detach")


class _RowByRow(TorchDispatchMode):
    """Equal values prove too little: `x / x.max()` gives them where the rows share a maximum."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.__name__.partition(".")[0]
        if not (torch.Tag.pointwise in operator.tags or name in _KEEP_ROWS):
            raise NotImplementedError(operator)
        return operator(*args, **(kwargs or {}))


class _OnlyAnIndex(torch.Tensor):
    """It raises at any use but indexing a tensor. A dict would not find it, and say nothing."""

    __hash__ = None  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__getitem__ or not isinstance(args[1], cls):
            raise NotImplementedError(function)
        return args[0][vars(args[1])["rows"]]


def indexer(dataset: Any, rows: torch.Tensor) -> Callable[[torch.Tensor], Any] | None:
    """If each of those rows is made apart from the others, is its sample, and draws nothing."""
    try:
        with rng.ForkedRng(CPU):
            rng.seed_for_a_check()
            for part in rows.tensor_split([len(rows) // 2 - 1]):
                vars(index := part.as_subclass(_OnlyAnIndex))["rows"] = part
                with _RowByRow():
                    found = dataset[index]
                expected = nested.collate([dataset[i] for i in part.tolist()])
                for a, b in zip(found, expected, strict=True):
                    if type(found) is not tuple or a.dtype != b.dtype or not torch.equal(a, b):
                        return None
            if rng.has_drawn():
                return None
    except Exception:  # Most data sets take no tensor of indices, and say so in any way.
        return None
    return lambda indices: tuple(each.contiguous() for each in dataset[indices])
